"""What a drill adds to its case."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ckptbench.analysis.schema.bounds import Count, Offset, Seconds
from ckptbench.specs.drill import DifferenceKind

Outcome = Literal["resumed", "started-over", "cannot-start", "wrong-state", "diverged"]


class RunDifference(Struct, kw_only=True):
    """One way in which a resumed job is not the run that was interrupted."""

    kind: DifferenceKind
    step: Count
    rank: Count
    """The first that shows it."""
    what: str
    is_allowed: bool = False
    fix: str = ""


class ComparedStep(Struct, kw_only=True):
    """Each pair has the interrupted run's value first, and then the resumed run's."""

    step: Count
    learning_rates: tuple[float | None, float | None]
    losses: tuple[float | None, float | None]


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
    saved_in_time: bool | None = None
    """Under `--fault preempt`: whether the save that the notice asked for was committed."""
    margin_s: Offset | None = None
    """From that commit to the deadline. Below zero it is an estimate, from the other saves."""
    agreed_s: Seconds | None = None
    """From the notice until the ranks had ended their step, and agreed to save."""
    waited_s: Seconds | None = None
    """What they then waited for the save in flight."""
    outcome: Outcome | None = None
    """Set in a drill of the user's job, as are the fields below."""
    completed_step: int | None = None
    """That of the newest checkpoint which the job had completed."""
    is_loss: bool = False
    """The job came back with less than that checkpoint, or not at all."""
    why: str | None = None
    cure: str | None = None
    evidence: str | None = None
    """The trial's folder, which is kept after a loss."""
    was_lucky: bool = False
    """A power cut took nothing, although no sync was seen."""
    differences: list[RunDifference] = []
    unchecked: list[DifferenceKind] = []
    """What could not be compared with the interrupted run."""
    matched_steps: Count = 0
    """The steps after which the weights were the same."""
    weights_within: float | None = None
    """The largest difference among the sampled weights then, or null if they were bit for bit."""
    compared: list[ComparedStep] = []
    resized_to: Count | None = None
    """The ranks of a restart that held other shards."""
    is_state_compared: bool = True
    """It is false if those shards could not be joined."""
    host: Count | None = None
    """The one that was lost, with its local disk."""
    crash_point: str | None = None
    where: str | None = None
    """That crash point in words."""
    same_as: str | None = None
    """The crash point whose restart stands for this one's too."""
    left_behind: list[str] = []
    """The older checkpoints that the job no longer deleted after its restart."""

    @property
    def has_failed(self) -> bool:
        return self.is_loss or self.outcome == "diverged"


class SkippedFault(Struct, kw_only=True):
    kind: str
    when: str
    why: str
    crash_point: str | None = None
    where: str | None = None


class Drill(Struct, kw_only=True):
    first_step: int = 0
    final_step: int = 0
    restarts: Count = 0
    goodput: Annotated[float, Meta(ge=0, le=1)] | None = None
    useful_s: Seconds | None = None
    wall_s: Seconds | None = None
    verified: bool = False
    """The final state is that of a run with no fault. Of a job: no fault failed."""
    faults: list[Fault] = []
    largest_fit_bytes: Count | None = None
    """The largest checkpoint that every notice of a preemption would have left time for."""
    corrupt: list[str] = []
    resume_command: str | None = None
    of_a_job: bool = False
    """It struck the user's own command."""
    hosts: Count = 1
    is_unguarded: bool = False
    """The host could not pause the job's system calls, so not every write elsewhere was seen."""
    skipped: list[SkippedFault] = []
    ended_early: str | None = None
    """Why the rest of a job's faults were not tried."""
