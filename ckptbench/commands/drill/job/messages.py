"""What a drilled job's processes say. `probe/drill.py` is the other end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from ckptbench.jobs.events import Event
from ckptbench.probe.call import WRITING, Role


class State(Struct, frozen=True, kw_only=True):
    """The fingerprints of one optimizer's parameters, and of its state."""

    slot: int
    """The optimizer's number in its process."""
    weights: str
    optimizer: str
    has_moments: bool
    """Its state is more than zeros."""
    weight_bytes: int
    optimizer_bytes: int
    sample: str = ""
    """Some thousands of the weights, as 32-bit floats in Base64."""
    totals: dict[str, tuple[int, int, int, int]] = {}
    """Two sums that add up over the ranks' shards, and two of what each rank holds whole."""

    @property
    def sums(self) -> tuple[str, str]:
        return self.weights, self.optimizer


class UntrainedTensor(Struct, kw_only=True):
    owner: str
    """The class of its outermost module."""
    name: str
    role: Literal["buffer", "frozen", "other"]
    is_used: bool
    """Its module takes part in the forward passes."""
    digest: str


class Drawn(Struct, kw_only=True):
    """A batch that a DataLoader gave."""

    indices: str
    starts_an_epoch: bool
    order: Literal["fixed", "shuffled", "random"]
    """A `shuffled` epoch has each sample once. With `random`, that is not known."""


class StepInputs(Struct, kw_only=True, omit_defaults=True):
    """What went into one step of an optimizer. `probe/inputs.py` collects it."""

    hyperparameters: list[dict[str, list[float] | str]] = []
    forecasts: list[list[float]] = []
    generators: dict[str, str] = {}
    batches: list[tuple[int, str]] = []
    """The size and the digest of each tensor that went into a forward pass."""
    drawn: Drawn | None = None
    scale: float | None = None
    loss: float | None = None
    tensors: list[UntrainedTensor] | None = None
    """They are taken only where a resume may begin."""
    is_after_forward: bool = False
    """No forward pass was seen, so the tensors were taken only after it."""
    follows_a_save: bool = False


class FileCall(Struct, kw_only=True):
    """A system call that changes or syncs something in the trial's folder."""

    kind: str
    names: list[str]
    """A rename or a link has two, with the new one last. A sync of everything has none."""
    flags: int = 0

    @property
    def name(self) -> str:
        return self.names[-1] if self.names else ""


class Message(Struct, kw_only=True, omit_defaults=True, tag=True):
    kind: Literal["lifeline", "step", "stepped", "enter", "leave", "exit", "died", "file"]
    """`step` comes before a step and `stepped` after it. `died` is an end with no `exit`."""
    rank: int = 0
    step: int = 0
    """The steps that this process has done."""
    states: list[State] = []
    file: FileCall | None = None
    inputs: StepInputs | None = None
    events: list[Event] = []
    """All that a recording would hold of this process since its last message."""
    fault: str | None = None
    """Why no fingerprint can be taken."""
    error: str | None = None
    call: int = 0
    number: int = 0
    """That of the outermost call around it, as its event has it."""
    role: Role | None = None
    phase: str = ""
    stack: str = ""
    place: str | None = None
    source: str | None = None
    """Set for a copy, which writes to `place`."""
    is_elsewhere: bool = False
    """Its place lies neither in the trial's folder nor on its host's scratch disk."""
    is_outermost: bool = False
    in_background: bool = False
    has_failed: bool = False
    size_bytes: int = 0
    """That of the largest file which the call wrote."""
    pid: int = 0
    at_s: float = 0.0
    """When it arrived, on the monotonic clock."""

    @property
    def saves(self) -> bool:
        return self.role in (Role.SAVE, Role.EXPORT)

    @property
    def writes(self) -> bool:
        """Whether its call writes a file, or a rank's files under DCP."""
        return self.phase == WRITING and self.place is not None and self.role is not Role.WAIT

    @property
    def call_key(self) -> tuple[int, int]:
        return self.pid, self.call


class Limit(Struct, frozen=True):
    """The offset in a file at which a process is to die."""

    offset_bytes: int
    from_next_open: bool = False
    """It holds only once the process has opened a file in the trial's folder."""


@dataclass
class Waiting:
    """A message whose sender waits for the answer."""

    message: Message
    reply: Callable[[bool, bool], None] | None

    def answer(self, *, is_limited: bool = False, raises: bool = False) -> None:
        reply, self.reply = self.reply, None
        if reply:
            reply(is_limited, raises)
