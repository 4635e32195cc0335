"""A result, and its cases."""

from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct, field

from ckptbench.analysis.schema.bounds import Count, Moment, Seconds
from ckptbench.analysis.schema.diagnosis import Diagnosis
from ckptbench.analysis.schema.drill import Drill, Fault
from ckptbench.analysis.schema.environment import Environment, RankInfo, StorageInfo
from ckptbench.analysis.schema.figures import Ceiling, OneStream, Score, Straggler, Summary
from ckptbench.analysis.schema.job import RecordedJob
from ckptbench.analysis.schema.samples import EndpointUse, Load, Outage, Requests, Save, Slice
from ckptbench.analysis.schema.verification import Verification
from ckptbench.planning.config import Config
from ckptbench.planning.repeat import Options
from ckptbench.workloads.fullsize import FullSize

SCHEMA_VERSION = 1

Status = Literal["ok", "failed", "interrupted"]


class CaseWarning(Struct, kw_only=True, omit_defaults=True):
    code: str
    message: str
    ranks: list[int] = []


class Case(Struct, kw_only=True):
    id: str
    status: Status = "ok"
    exit_code: int = 0
    error: str | None = None
    traceback: str | None = None
    config: Config
    options: Options | None = None
    """What the user chose, from which the rest of `config` followed. Release 1.1 stored none."""
    started_at: Moment | None = None
    location: str = ""
    kept: bool = False
    folder_id: str | None = None
    """Tells a kept folder from its copies, wherever its file system is mounted."""
    payload_bytes: Count
    files: Count = 0
    parameters: Count | None = None
    plan_digest: str = ""
    reading: str | None = None
    """How a workload that the user already had was read, and what was assumed."""
    has_training_state: bool = False
    """Whether the user's files that `restore` loaded hold an optimizer's state or the like."""
    full_size: FullSize | None = None
    """The real job's checkpoint, where the workload is a model or a user's own checkpoint."""
    storage: StorageInfo = field(default_factory=StorageInfo)
    warnings: list[CaseWarning] = []
    saves: list[Save] = []
    exports: list[Save] = []
    """A recorded job's saves that are too small to resume from, or follow its last step."""
    loads: list[Load] = []
    ranks: list[RankInfo] = []
    requests: list[Requests] = []
    endpoints: list[EndpointUse] = []
    series: list[Slice] = []
    outages: list[Outage] = []
    scores: list[Score] = []
    stragglers: list[Straggler] = []
    ceiling: Ceiling | None = None
    one_stream: OneStream | None = None
    """Measured briefly on its target, in a run with several."""
    drill: Drill | None = None
    job: RecordedJob | None = None
    """Set in a recording of a user's own job."""
    verification: Verification | None = None
    """Set by `verify`, which measures nothing."""
    is_of_users_files: bool = False
    """It loaded files that ckptbench did not write."""
    unchecked_files: Count | None = None
    """How many of those have a format that does not show whether they are whole."""
    is_bounded: bool = False
    """Its ranks lacked the memory for those files, and held a part at a time."""
    summary: Summary = field(default_factory=Summary)

    @property
    def elapsed_s(self) -> float:
        """How long ago it began."""
        return (
            max((datetime.now(UTC) - self.started_at).total_seconds(), 0) if self.started_at else 0
        )

    @property
    def measured_saves(self) -> list[Save]:
        return [save for save in self.saves if not save.warmup]

    @property
    def verified_loads(self) -> list[Load]:
        """The loads that count. A recorded job's own cannot be checked, and count as they are."""
        return [load for load in self.loads if load.verified or load.agree or self.job]

    @property
    def retained_saves(self) -> list[Save]:
        """The saves that retention has left."""
        return self.saves[-self.config.keep_last :] if self.config.keep_last else self.saves

    @property
    def unread_steps(self) -> list[int]:
        """The measured checkpoints that retention has left, and that no load has verified."""
        read = {load.step for load in self.verified_loads}
        return [s.step for s in self.retained_saves if not s.warmup and s.step not in read]

    @property
    def steady_saves(self) -> list[Save]:
        """The measured saves from a drop on, or with none all of them."""
        drop = self.summary.drop
        return [save for save in self.measured_saves if not drop or save.step >= drop.from_step]

    @property
    def is_drilled_job(self) -> bool:
        return bool(self.drill and self.drill.of_a_job)

    @property
    def is_of_a_job(self) -> bool:
        """Whether it watched the user's own job, in a recording or a drill."""
        return bool(self.job) or self.is_drilled_job

    @property
    def is_a_benchmark(self) -> bool:
        """Whether ckptbench's own ranks ran it, so that all of its `config` applies."""
        return not (self.is_of_a_job or self.verification)

    @property
    def faults(self) -> list[Fault]:
        return self.drill.faults if self.drill else []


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
    joined: list[str] = []
    """The ids of the restores whose loads were added to its cases."""
    diagnosis: Diagnosis | None = None
    cases: list[Case]
