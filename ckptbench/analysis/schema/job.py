"""What a recording of a user's job adds to its case, and to each of its saves."""

from msgspec import Struct

from ckptbench.analysis.schema.bounds import Count, Moment, Offset, Seconds


class RecordedSave(Struct, kw_only=True):
    start_s: Offset
    """Since the case's `started_at`."""
    written_s: Seconds | None = None
    """From then until its last call had ended, in the background too."""
    files: Count = 0
    is_inferred: bool = False
    """No known call made it. It is a slow step that wrote many bytes."""
    phases: dict[str, Seconds] = {}
    """The stall of the rank that waited longest, by what that rank did."""
    background_phases: dict[str, Seconds] = {}
    outside_s: Seconds | None = None
    """The part of `lost_s` that lay between the same two steps, but in no call of the save."""
    slowdown_s: Seconds | None = None
    """The part of `lost_s` by which steps during and after it were slower."""
    evaluation_s: Seconds = 0.0
    """The evaluation beside it, which no other figure includes."""
    device_wait_s: Seconds = 0.0
    """How long its calls waited for GPU work that training had queued. No other figure has it."""
    is_past_last_step: bool = False
    """Training went on with steps that were not seen, so `step` is only the last one that was."""
    host_rise_bytes: Count | None = None
    """The most by which a rank's resident memory rose."""
    duplicate_bytes: Count = 0
    unsynced_files: list[str] = []


class StepPoint(Struct, array_like=True):
    """One step, or in a long job several in a row."""

    step: Count
    end_s: Offset
    median_s: Seconds
    longest_s: Seconds


class SavedTensor(Struct, array_like=True, frozen=True):
    name: str
    dtype: str
    shape: tuple[Count, ...]
    is_sharded: bool = False
    """Several ranks each write a part of it."""


class Content(Struct, kw_only=True):
    """The tensors that each of some ranks writes to a file. Under DCP they write them together."""

    file: str
    ranks: list[Count]
    size_bytes: Count
    tensors: list[SavedTensor]


class SchedulerJob(Struct, kw_only=True):
    digest: str
    """A hash of the id that the scheduler gave the job."""
    restarts: Count


class Restart(Struct, kw_only=True):
    """From the start of a rank's process to the end of its first step. The parts add up to it."""

    total_s: Seconds
    startup_s: Seconds
    base_s: Seconds
    """Reading other weights than the checkpoint's."""
    load_s: Seconds
    first_step_s: Seconds
    """All that follows the load: finding the place in the data, compiling, and the step itself."""


class JobStart(Struct, kw_only=True):
    running_s: Seconds
    """From the start of its first rank's process to its last step or save."""
    until_first_step_s: Seconds
    steps: Count
    unsaved_steps: Count
    """Those after its last checkpoint."""
    base_bytes: Count = 0
    """The other weights that a rank read in a restart."""
    restart: Restart | None = None
    """It is set if this start resumed."""


class RecordedJob(Struct, kw_only=True):
    scheduler: SchedulerJob | None = None
    alive_at: Moment | None = None
    """When its recorder last showed that the job was running. Null once the job has ended."""
    stacks: list[str] = []
    """The stack that the job calls, and then those that this one called."""
    traits: dict[str, str] = {}
    """How it has set its stack up, as far as that decides which advice holds."""
    steps: Count = 0
    attempts: Count = 0
    """How often it started to train. A launcher may restart it."""
    starts: list[JobStart] = []
    step_s: Seconds | None = None
    """The median step with no save beside it."""
    step_noise_s: Seconds = 0.0
    """The range of the middle half of those steps."""
    between_s: Seconds | None = None
    """The usual time from one checkpoint to the next, without their cost. With one, all of it."""
    between_steps: Count | None = None
    unfinished_saves: Count = 0
    other_saves: Count = 0
    """Those that are neither a checkpoint nor an export, such as small files."""
    why_no_save: str | None = None
    timeline: list[StepPoint] = []
    contents: list[Content] = []
    events: dict[str, bytes] = {}
    """If some ranks are missing: each process's events, packed by zlib, for `report` to join."""
