"""What was measured: each save and load, each rank's part in it, and the requests."""

from typing import Annotated

from msgspec import Meta, Struct

from ckptbench.analysis.schema.bounds import Count, Moment, Offset, Seconds
from ckptbench.analysis.schema.job import RecordedSave


class Requests(Struct, kw_only=True):
    """The successful requests of one operation and size class, with a histogram of latencies."""

    phase: str = ""
    op: str
    size_class: str
    count: Count = 0
    size_bytes: Count = 0
    retries: Count = 0
    buckets: dict[Annotated[int, Meta(ge=0, le=5000)], Count] = {}


class EndpointUse(Struct, kw_only=True):
    """The requests with payload that one of a store's addresses served, in one size class."""

    phase: str = ""
    endpoint: str
    size_class: str
    count: Count = 0
    size_bytes: Count = 0
    busy_s: Seconds = 0.0
    """The sum of their latencies."""


class Span(Struct, array_like=True):
    """One request in a trace."""

    op: str
    start_s: Offset
    duration_s: Seconds
    size_bytes: Count
    thread: Count


class RankSample(Struct, kw_only=True, omit_defaults=True):
    rank: int
    start_s: Offset
    """Since the case's first barrier, on this rank's clock."""
    done_s: Seconds
    """From `start_s` until this rank's files were durable, or its tensors on its device."""
    payload_bytes: Count
    cpu_s: Seconds
    requests: Count
    retries: Count
    throttled_s: Seconds = 0.0
    """How long at least one of its requests waited for a store that said it was too busy."""
    data_s: Seconds = 0.0
    """Under `--stream`, the part of `cpu_s` that made or checked the data."""
    idle_cores: Annotated[float, Meta(ge=0)] | None = None
    """Those of its host that had nothing to do, where the store's server runs on that host."""
    trace: list[Span] = []


class RankSave(RankSample, kw_only=True):
    stall_s: Seconds
    snapshot_s: Seconds
    backpressure_s: Seconds
    stored_bytes: Count
    step_s: Seconds | None = None
    busy_step_s: Seconds | None = None
    slowdown_s: Seconds | None = None
    """What its steps took longer, in all, while this save was in flight."""
    sync_s: Seconds | None = None
    unsynced_bytes: Count | None = None
    files: Count | None = None
    host_rise_bytes: Count | None = None


class RankLoad(RankSample, kw_only=True):
    download_s: Seconds | None = None
    read_bytes: Count
    device_read_bytes: Count | None
    cached_bytes: Count
    """Still in the page cache after eviction."""


class Timed(Struct, kw_only=True):
    """One save or load."""

    step: int
    started_at: Moment | None = None
    """On rank 0's wall clock, in UTC."""
    throttled_s: Seconds = 0.0
    """That of its most throttled rank."""
    round: Count = 1
    """Under `--rounds`, the turn of its case that it belongs to."""


class Save(Timed, kw_only=True):
    warmup: bool = False
    stall_s: Seconds
    save_s: Seconds | None
    """Until it was durable. Only a recording may not have seen that."""
    commit_s: Seconds | None = None
    """The part of `save_s` that wrote the manifest."""
    retention_s: Seconds | None = None
    stored_bytes: Count | None = None
    stage_s: Seconds | None = None
    upload_s: Seconds | None = None
    """The two phases of a `staged` save, each of its slowest rank."""
    step_s: Seconds | None = None
    busy_step_s: Seconds | None = None
    """A training step without and with this save in flight, under `--compute train`."""
    lost_s: Seconds | None = None
    """The stall and the slowdown together, of the rank that lost the most."""
    sync_s: Seconds | None = None
    """The part of `save_s` that found and synced the files of an engine that does its own I/O."""
    unsynced_bytes: Count | None = None
    """What that engine had left in the page cache, where the kernel tells."""
    recorded: RecordedSave | None = None
    ranks: list[RankSave] = []

    @property
    def durable_s(self) -> float:
        """`save_s`, for code that meets only saves which ckptbench has made itself."""
        assert self.save_s is not None
        return self.save_s


class Load(Timed, kw_only=True):
    load_s: Seconds
    verified: bool
    agree: bool | None = None
    """Of a user's own files, which cannot be verified: all ranks and loads got the same bytes."""
    download_s: Seconds | None = None
    read_bytes: Count | None = None
    delivered_bytes: Count | None = None
    """What the storage sent, where that is known. A host's ranks may share it in the page cache."""
    needed_bytes: Count | None = None
    """The tensors of all ranks, so a replicated one counts for each replica."""
    ranks: list[RankLoad] = []


class Outage(Struct, kw_only=True):
    """A stretch of time in which the store kept failing some request, to within about a second."""

    started_at: Moment
    duration_s: Seconds


class Slice(Struct, kw_only=True):
    """What all ranks together moved in a stretch of time."""

    start_s: Seconds
    """Since its case's `started_at`."""
    duration_s: Annotated[float, Meta(gt=0, le=1e9)]
    written_bytes: Count = 0
    read_bytes: Count = 0
    writes: Count = 0
    reads: Count = 0
    """The requests with payload that ended in it."""
    write_s: Seconds = 0.0
    read_s: Seconds = 0.0
    """The sum of their latencies."""
