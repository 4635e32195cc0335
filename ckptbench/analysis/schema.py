"""The result file. Fields may be added, with defaults; none may be removed or change meaning."""

import statistics
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from ckptbench.planning.config import Config
from ckptbench.workloads.fullsize import FullSize

SCHEMA_VERSION = 1

Status = Literal["ok", "failed", "interrupted"]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Offset = Annotated[float, Meta(ge=-1e9, le=1e9)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class CaseWarning(Struct, kw_only=True, omit_defaults=True):
    code: str
    message: str
    ranks: list[int] = []


class Striping(Struct, kw_only=True):
    """How Lustre spreads a file over its storage targets, from some offset on."""

    from_bytes: Count
    count: Count | None
    """`None` means all of them."""
    size_bytes: Count


class StorageInfo(Struct, kw_only=True):
    filesystem: str | None = None
    mount_point: str | None = None
    mount_options: str | None = None
    endpoint: str | None = None
    io_mode: str | None = None
    """`direct` or `buffered`, on a file system."""
    durability: str = "acknowledged"
    """`fsync`, `acknowledged` (by an object store), `none` or `unknown`."""
    cache: str = "none"
    """The client's cache: `bypassed`, `evicted`, `none`, or `uncontrolled`."""
    free_bytes: int | None = None
    adaptations: list[str] = []
    """What was done otherwise than usual, to suit this storage."""
    striping: list[Striping] = []
    storage_targets: Count | None = None


class Requests(Struct, kw_only=True):
    """The successful requests of one operation and size class, with a histogram of latencies."""

    phase: str = ""
    op: str
    size_class: str
    count: Count = 0
    size_bytes: Count = 0
    retries: Count = 0
    buckets: dict[Annotated[int, Meta(ge=0, le=5000)], Count] = {}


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


class RankLoad(RankSample, kw_only=True):
    download_s: Seconds | None = None
    read_bytes: Count
    device_read_bytes: Count
    cached_bytes: Count
    """Still in the page cache after eviction."""


class Save(Struct, kw_only=True):
    step: int
    warmup: bool = False
    stall_s: Seconds
    save_s: Seconds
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
    ranks: list[RankSave] = []


class Load(Struct, kw_only=True):
    step: int
    load_s: Seconds
    verified: bool
    download_s: Seconds | None = None
    read_bytes: Count | None = None
    needed_bytes: Count | None = None
    """The tensors of all ranks, so a replicated one counts for each replica."""
    ranks: list[RankLoad] = []


class RankInfo(Struct, kw_only=True):
    rank: int
    host: str
    pid: int = 0
    cpus: Annotated[float, Meta(ge=0, le=1e6)] = 0
    first_cpu: int = 0
    """Ranks of one host that agree in these two share their cores."""
    numa_nodes: list[int] = []
    """Those of the cores that it may run on."""
    device: str
    gpu_uuid: str | None = None
    """It names one of its host's `gpus`."""
    idle_host_bytes: Count
    """Resident memory before the state was allocated."""
    peak_host_bytes: Count
    peak_device_bytes: Count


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


class Leftovers(Struct, kw_only=True):
    """What a fault left on storage."""

    committed_steps: list[int] = []
    torn_steps: list[int] = []
    torn_files: Count = 0
    torn_bytes: Count = 0
    open_uploads: Count = 0


class Fault(Struct, kw_only=True):
    step: int
    planned: bool = True
    rank: int | None = None
    kind: str | None = None
    when: str | None = None
    error: str = ""
    detect_s: Seconds | None = None
    restart_s: Seconds | None = None
    load_s: Seconds | None = None
    recovery_s: Seconds | None = None
    """From the fault until training goes on, verification included."""
    resumed_from_step: int | None = None
    steps_lost: Count | None = None
    left: Leftovers | None = None


class Drill(Struct, kw_only=True):
    first_step: int = 0
    final_step: int = 0
    restarts: Count = 0
    goodput: Annotated[float, Meta(ge=0, le=1)] | None = None
    useful_s: Seconds | None = None
    wall_s: Seconds | None = None
    verified: bool = False
    """The final state is that of a run with no fault."""
    faults: list[Fault] = []
    corrupt: list[str] = []
    resume_command: str | None = None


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
    read_amplification: float | None = None
    """The bytes read over the bytes needed."""
    save_mb_s: float | None = None
    load_mb_s: float | None = None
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


class Case(Struct, kw_only=True):
    id: str
    status: Status = "ok"
    exit_code: int = 0
    error: str | None = None
    traceback: str | None = None
    config: Config
    location: str = ""
    kept: bool = False
    payload_bytes: Count
    files: Count = 0
    parameters: Count | None = None
    plan_digest: str = ""
    reading: str | None = None
    """How a workload that the user already had was read, and what was assumed."""
    full_size: FullSize | None = None
    """The real job's checkpoint, where the workload is a model or a user's own checkpoint."""
    storage: StorageInfo = field(default_factory=StorageInfo)
    warnings: list[CaseWarning] = []
    saves: list[Save] = []
    loads: list[Load] = []
    ranks: list[RankInfo] = []
    requests: list[Requests] = []
    scores: list[Score] = []
    stragglers: list[Straggler] = []
    ceiling: Ceiling | None = None
    drill: Drill | None = None
    summary: Summary = field(default_factory=Summary)

    @property
    def measured_saves(self) -> list[Save]:
        return [save for save in self.saves if not save.warmup]

    @property
    def verified_loads(self) -> list[Load]:
        return [load for load in self.loads if load.verified]

    @property
    def faults(self) -> list[Fault]:
        return self.drill.faults if self.drill else []


class Gpu(Struct, kw_only=True):
    name: str
    memory_bytes: int
    uuid: str = ""
    free_bytes: int | None = None
    """Before any rank started."""
    driver: str | None = None
    pcie_generation: int | None = None
    pcie_width: int | None = None
    numa_node: int | None = None


class Host(Struct, kw_only=True):
    name: str
    system: str
    cpu: str
    cpus: float
    memory_bytes: int
    gpus: list[Gpu] = []
    gpu_problem: str | None = None
    """Why its GPUs cannot be used."""


class Environment(Struct, kw_only=True):
    launcher: str = "local"
    versions: dict[str, str] = {}
    hosts: list[Host] = []


class HistoryNote(Struct, kw_only=True):
    """Added by the gate that recorded a result."""

    recorded_at: str
    cases: list[str]
    """Those that passed the gate. No other is a baseline."""
    inconclusive: list[str] = []
    """Those of them that may have been slower, and so do not count as a baseline either."""
    accepted: str | None = None
    """The reason for an intended change. Older entries of these cases no longer count."""


class Result(Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    command: str = "run"
    run_id: str
    started_at: str
    duration_s: Seconds = 0.0
    status: Status = "ok"
    exit_code: int = 0
    error: str | None = None
    traceback: str | None = None
    environment: Environment = field(default_factory=Environment)
    labels: dict[str, str] = {}
    history: HistoryNote | None = None
    cases: list[Case]
