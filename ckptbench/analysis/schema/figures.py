"""What is computed from a case's saves and loads."""

import statistics
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from ckptbench.analysis.schema.bounds import Moment, Seconds


class Spread(Struct, kw_only=True):
    median: float
    mean: float
    stdev: float
    min: float
    max: float
    count: int

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Spread | None":
        if not (values := list(samples)):
            return None
        return cls(
            median=statistics.median(values),
            mean=statistics.fmean(values),
            stdev=statistics.stdev(values) if len(values) > 1 else 0.0,
            min=min(values),
            max=max(values),
            count=len(values),
        )


class Latency(Struct, kw_only=True):
    phase: str
    op: str
    size_class: str
    count: int
    retries: int
    p50_s: float
    p95_s: float
    p99_s: float


class HostSummary(Struct, kw_only=True):
    """Times are the medians of its last rank's."""

    name: str
    ranks: int
    save_s: float | None
    load_s: float | None
    save_mb_s: float | None
    load_mb_s: float | None


class Ceiling(Struct, kw_only=True):
    """The rates with no storage, and the shares of them that the case reached."""

    save_mb_s: float | None
    load_mb_s: float | None
    save_share: float | None
    load_share: float | None


class OneStream(Struct, kw_only=True):
    """The store's rates with one request at a time, as most frameworks write and read."""

    save_mb_s: Annotated[float, Meta(gt=0)]
    load_mb_s: Annotated[float, Meta(gt=0)]
    save_spread: Annotated[float, Meta(ge=1)] = 1.0
    """The longest sample, with 10 ms for jitter, over the shortest."""
    load_spread: Annotated[float, Meta(ge=1)] = 1.0


class Score(Struct, kw_only=True, omit_defaults=True):
    """A rank's time over what its peers would take for the same work."""

    rank: int
    save: float | None = None
    load: float | None = None
    step: float | None = None


class Straggler(Struct, kw_only=True):
    phase: str
    ranks: list[int]
    host: str | None = None
    """Set if a whole host lags."""
    score: float
    since_step: int | None = None
    """Set if it lags behind its own earlier saves."""
    cost_s: Seconds
    """How much later than all others it is done."""


class Drop(Struct, kw_only=True):
    """A lasting fall in the rate of the saves, or of the loads where there is no save."""

    phase: str
    from_step: int
    before_mb_s: float
    after_mb_s: float
    at: Moment | None = None
    after_s: float
    """From the first measured save or load."""
    after_bytes: int
    """What had been moved until then, warm-ups included."""


class Summary(Struct, kw_only=True):
    stall_s: Spread | None = None
    save_s: Spread | None = None
    load_s: Spread | None = None
    stage_s: Spread | None = None
    upload_s: Spread | None = None
    download_s: Spread | None = None
    step_s: Spread | None = None
    busy_step_s: Spread | None = None
    lost_s: Spread | None = None
    sync_s: Spread | None = None
    restart_s: float | None = None
    """Of a recorded job that resumed: from its process's start to the end of its first step."""
    read_amplification: float | None = None
    """The bytes read over the bytes needed."""
    save_mb_s: float | None = None
    load_mb_s: float | None = None
    read_mb_s: float | None = None
    """The bytes that storage delivered, over the loads' time."""
    read_times_payload: float | None = None
    """Those of one load, over the checkpoint's size."""
    shares_cache: bool = False
    """Ranks on one host shared their reads through the page cache."""
    drop: Drop | None = None
    steady_save_mb_s: float | None = None
    """The rate after the drop, or with none `save_mb_s`."""
    make_share: float | None = None
    check_share: float | None = None
    """Under `--stream`: of the cores' time in the saves and loads, what went to the data."""
    save_first_rank_s: float | None = None
    save_last_rank_s: float | None = None
    load_first_rank_s: float | None = None
    load_last_rank_s: float | None = None
    min_interval_s: float | None = None
    """The shortest time from one save's start to the next that the storage kept up with."""
    peak_host_bytes: int | None = None
    peak_device_bytes: int | None = None
    retries: int = 0
    throttled_s: float = 0.0
    """The sum over the saves and loads, each with its most throttled rank."""
    latencies: list[Latency] = []
    hosts: list[HostSummary] = []
