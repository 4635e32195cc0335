"""What `diagnose` found, with its evidence."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ckptbench.analysis.schema.bounds import Count, Seconds

Limit = Literal["total-bandwidth", "per-connection", "latency", "client-cpu", "engine", "unclear"]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
Tunables = dict[str, str | int | bool]
"""The settings that the search may change, by their names in a case's `config`."""


class Ratio(Struct, kw_only=True):
    """A ratio of rates within rounds, with its 95% interval."""

    value: Positive
    low: Positive
    high: Positive


class Rung(Struct, kw_only=True):
    """The same bytes through one more layer: `storage`, `client`, `engine` or `strategy`."""

    name: str
    what: str
    mb_s: Positive


class CurvePoint(Struct, kw_only=True):
    connections: Count
    """The requests in flight, for each rank."""
    mb_s: Positive


class Evidence(Struct, kw_only=True):
    request_bytes: Count = 0
    connections: Count = 0
    """What the starting settings keep in flight, for each rank."""
    more_connections: Count = 0
    curve: list[CurvePoint] = []
    scaling: Ratio | None = None
    """The rate with `more_connections` over that with `connections`."""
    ladder: list[Rung] = []
    engine_cost: Ratio | None = None
    """The rate of the client's rung over that of the top rung."""
    engine_cost_at_full_size: Positive | None = None
    """Projected from two sizes, where the data was smaller than the workload."""
    client_cost: Ratio | None = None
    """The rate of a lighter client over that of the user's."""
    rank_cpu: float = 0.0
    """The cores that the slowest rank kept busy on the client's rung."""
    host_cpu: float = 0.0
    """The share of its host's cores that the ranks kept busy there."""
    hosts: Count = 1
    path: Literal["disk", "network"] = "network"
    """What lies between a rank and the storage."""
    hosts_gain: Ratio | None = None
    """The rate of all hosts over that of one."""


class Finding(Struct, kw_only=True):
    """For saves, or for loads."""

    limit: Limit = "unclear"
    doubt: str | None = None
    """Why it is unclear."""
    cap: Literal["host", "store"] | None = None
    """Whose a total cap is, if several hosts have shown that."""
    settings: Tunables = {}
    """The best that were confirmed, or else the starting ones."""
    gain: Positive = 1.0
    """Their rate over that of the starting settings, in fresh rounds."""
    confirmed: Ratio | None = None
    mb_s: Positive | None = None
    """The rate with those settings."""
    other_phase: Positive | None = None
    """What they do to the loads' rate, or to the saves'."""
    in_framework: list[str] = []
    """The changed settings as the user's libraries spell them."""
    evidence: Evidence


class Trialled(Struct, kw_only=True):
    """The medians of one way to save."""

    stall_s: Seconds
    save_s: Seconds
    load_s: Seconds


class Change(Struct, kw_only=True):
    """One thing that a stack offers, tried on top of those that were kept before it."""

    name: str
    lines: list[str]
    """What to paste into the job."""
    price: str = ""
    is_kept: bool = False
    times: Trialled | None = None
    why_not: str | None = None


class JobDiagnosis(Struct, kw_only=True):
    engine: str
    today: Trialled | None = None
    changed: Trialled | None = None
    """With all changes that were kept, in fresh rounds beside `today`."""
    stall_gain: Ratio | None = None
    load_gain: Ratio | None = None
    """Each is set only if it was confirmed."""
    ceiling: Trialled | None = None
    changes: list[Change] = []
    findings: dict[str, str] = {}
    """The messages of the recording's warnings, by their codes."""


class Diagnosis(Struct, kw_only=True):
    save: Finding
    load: Finding
    job: JobDiagnosis | None = None
    """Set for a replayed job, whose changes are tried in place of a search for its limit."""
    start: Tunables = {}
    shares: dict[str, float] = {}
    """Of a save on the top rung: the `snapshot`, the `syncs` and the `commit`."""
    full_bytes: Count = 0
    ladder_bytes: Count = 0
    trials: Count = 0
    settings_tried: Count = 0
    is_search_whole: bool = False
    """False if the time ended the search."""
    time_limit_s: Seconds = 0.0
    notes: list[str] = []
    options: dict[str, str | int | float | bool | list[str]] = {}
    """The user's own options, less the secrets, by their names in a config file."""

    @property
    def findings(self) -> dict[str, Finding]:
        return {"save": self.save, "load": self.load}
