"""How a call of a framework is declared, and what is noted of it."""

from __future__ import annotations

from enum import Enum
from typing import Any, Callable, NamedTuple


class Role(str, Enum):
    """What a call means when no other wrapped call surrounds it."""

    SAVE = "save"
    EXPORT = "export"
    """A save of the weights alone, which after the last step is no checkpoint."""
    BESIDE = "beside"
    """It belongs to a checkpoint only if a save lies between the same two steps."""
    WAIT = "wait"
    """It waits for a background save, or completes one."""
    PART = "part"
    """It means nothing by itself."""
    WORKER = "worker"
    """Nothing inside it is a step or a save of its own, as in a thread that writes for DCP."""
    LOAD = "load"
    APPLY = "apply"
    """It puts what was loaded into the model or the optimizer."""
    STEP = "step"
    ZERO_GRAD = "zero-grad"
    EVALUATE = "evaluate"
    EVAL_MODE = "eval-mode"
    TRAIN_MODE = "train-mode"
    BUILD = "build"
    """It builds an optimizer."""
    READ_MODEL = "read-model"
    """It builds a model from pretrained weights."""
    SCALED_STEP = "scaled-step"
    """It steps an optimizer, unless the gradients have overflowed."""
    BEGIN_CAPTURE = "begin-capture"
    END_CAPTURE = "end-capture"
    REPLAY = "replay"
    """It runs a captured CUDA graph, which calls no hook."""
    FORWARD = "forward"
    BACKWARD = "backward"
    NEW_EPOCH = "new-epoch"
    NEXT_INDICES = "next-indices"
    NEXT_BATCH = "next-batch"
    CAPTURE = "capture"
    """It collects a state, which may be written only later."""
    CONNECT = "connect"
    """It connects to a cluster, whose processes will not inherit the probe."""


TRAINING_ROLES = (
    *(Role.STEP, Role.ZERO_GRAD, Role.EVALUATE, Role.EVAL_MODE, Role.BUILD, Role.SCALED_STEP),
    *(Role.BEGIN_CAPTURE, Role.END_CAPTURE, Role.REPLAY, Role.READ_MODEL),
)


COPYING, SERIALISING, WRITING = "copying", "serialising", "writing"
SYNCING, WAITING, DELETING, OTHER = "syncing", "waiting", "deleting", "other"


class Given(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def get(self, index: int | None, name: str) -> Any:
        if index is not None and index < len(self.args):
            return self.args[index]
        return self.kwargs.get(name)


class Call(NamedTuple):
    module: str
    attribute: str
    role: Role
    phase: str = OTHER
    """Where its time goes, but for that of the wrapped calls inside it."""
    place: Callable[[Given], str | None] | None = None
    """Finds the path or URL that it writes or reads."""
    needs_place: bool = False
    """With no place it works in memory, and by itself is no save or load."""
    after: Callable[[Frame, Any], None] | None = None
    """Notes what its arguments and its result tell."""
    when: Callable[[Given], bool] | None = None
    """It counts only if this holds for its arguments."""
    prepare: Callable[[Given, str], None] | None = None
    """With the role `CONNECT`: hands the path of the probe to the cluster."""
    copies: bool = False
    """It counts only if its place is a file that the job has saved."""
    is_essential: bool = False
    """A release that has none of a module's essential calls cannot be recorded in full."""
    stack: str = ""

    @property
    def name(self) -> str:
        return f"{self.module.partition('.')[0]}.{self.attribute}"


class Notes:
    """What is known of an outermost call, and of all the calls inside it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.place: str | None = None
        self.phases: dict[str, float] = {}
        self.stacks: set[str] = set()
        self.files: dict[str, int] = {}
        """The size of each file that it wrote or read."""
        self.layouts: dict[str, int] = {}
        """For each file, the number of its list of tensors."""
        self.in_memory: tuple[int, int | None] | None = None
        """The size and the layout of what it serialised into memory."""
        self.signatures: dict[int, int] = {}
        """The size of each state that it saved, by a number that equal states share."""
        self.duplicate_bytes = 0
        self.trained_bytes = 0
        """The weights that its process trains, and their optimizer's state."""
        self.changes: list[tuple[float, str, str | None]] = []
        """When it renamed a path to another, or deleted it."""
        self.markers: list[tuple[float, str]] = []
        """When it made a file that tells a resume of a checkpoint, such as `latest`."""
        self.commands: list[dict[str, Any]] = []
        """The commands that it started to copy a checkpoint."""
        self.originals: dict[str, str] = {}
        """For each of its files that is a copy, the file that it copied."""
        self.sent: list[str] = []
        """The files that it has sent on to their final place."""
        self.data_end: float | None = None
        """When it last wrote or synced data."""
        self.synced_bytes = 0
        self.synced: list[tuple[float, int, int, int]] = []
        """When it synced a file, with that file's device, inode and size."""
        self.job_step: int | None = None
        self.traits: dict[str, str] = {}
        """How the job has set its stack up, as far as that decides which advice holds."""
        self.is_pending = False
        """It left the writing to the background."""
        self.future: Any = None
        self.has_loaded = False
        self.event: dict[str, Any] = {}

    def facts(self) -> dict[str, Any]:
        names = (
            *("place", "phases", "files", "layouts", "duplicate_bytes", "changes", "markers"),
            *("commands", "sent", "data_end", "synced_bytes", "synced", "job_step", "is_pending"),
            "traits",
        )
        return {
            **{name: getattr(self, name) for name in names},
            "stacks": sorted(self.stacks),
            "signature": next(iter(self.signatures), None),
        }


class Frame:
    """One wrapped call in progress."""

    def __init__(self, call: Call, given: Given, place: str | None, notes: Notes) -> None:
        self.call, self.given, self.place, self.notes = call, given, place, notes
        self.phase = call.phase
        self.start = 0.0
        self.inner_s = 0.0
