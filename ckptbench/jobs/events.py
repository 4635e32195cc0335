"""Read the events that each process of a job has left in the spool, as far as they go."""

import json
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec
from msgspec import Meta, Struct

from ckptbench.analysis.schema.bounds import Count, Offset, Seconds
from ckptbench.probe.call import Role
from ckptbench.probe.spoolfile import CUT_ENDING, EVENTS_ENDING
from ckptbench.probe.stacks import STACKS
from ckptbench.units import MIB, format_size

_MOST_LINE_BYTES = 64 * MIB
_LEFT_OUT = "some events in the spool are damaged, and are left out"
_Count = Annotated[int, Meta(ge=0, le=2**50)]
_Rank = Annotated[int, Meta(ge=0, le=2**20)]


class _Event(Struct, tag_field="kind", kw_only=True):
    """Times are on its process's monotonic clock."""


class Description(_Event, tag="process"):
    pid: _Count
    parent: _Count
    clock: str
    wall_offset: Annotated[float, Meta(ge=-1e10, le=1e10)]
    host: str
    system: str
    cpu: str
    cpus: _Count
    memory_bytes: _Count
    python: str


class Identity(_Event, kw_only=True, tag="identity"):
    rank: _Rank
    world_size: _Rank | None
    born: Offset
    started: Offset | None = None
    """When the kernel started the process. It is `born` once it imports torch."""
    timeout_s: Seconds | None = None
    """That of its default process group."""
    first_step_end: Offset | None
    parameters: Count
    state_bytes: Count = 0
    """The weights and the state of its optimizer, or less where it holds only a part of them."""
    device: str
    versions: dict[str, str]


class Begin(_Event, tag="begin"):
    number: _Count
    step: _Count
    at: Offset | None = None
    """It is set for a save that training waits for."""


class Gone(_Event, tag="gone"):
    """The process has ended in the middle of a call."""

    at: Offset


class Command(Struct):
    """One that copies a checkpoint. `probe.copiers.Copy` explains the fields."""

    number: _Count
    start: Offset
    program: str
    source: str
    destination: str
    has_verdict: bool
    moves: bool


class CommandEnd(_Event, tag="command-end"):
    number: _Count
    at: Offset
    exit_code: Annotated[int, Meta(ge=-255, le=255)] | None


class CallEvent(_Event, tag="call"):
    """An outermost wrapped call. `probe.call.Notes` explains the fields."""

    number: _Count
    name: str
    stack: str
    stacks: list[str]
    role: Role
    step: _Count
    step_end: Offset | None
    job_step: _Count | None
    in_background: bool
    is_pending: bool
    has_failed: bool
    start: Offset
    end: Offset
    data_end: Offset | None
    cpu_s: Seconds
    place: str | None
    phases: dict[str, Offset]
    files: dict[str, _Count]
    layouts: dict[str, _Count]
    signature: int | None
    duplicate_bytes: _Count
    synced_bytes: Count
    changes: list[tuple[Offset, str, str | None]]
    markers: tuple[tuple[Offset, str], ...] = ()
    commands: tuple[Command, ...] = ()
    sent: tuple[str, ...] = ()
    completes: str | None = None
    traits: dict[str, str] = {}
    is_open: bool = False
    """It has only begun. A drill hears of a call then, and again at its end."""
    overwrites: bool = False
    copy_of: str | None = None
    resident_bytes: _Count | None = None
    freed_bytes: _Count = 0
    """What the job had freed at its start, and `malloc` had not returned to the kernel."""
    peak_bytes: _Count | None = None
    gpu_bytes: tuple[_Count, _Count] | None = None
    """What tensors held of its GPU at its start, and that GPU's size."""
    read_bytes: _Count = 0
    fetched_bytes: _Count = 0

    def __post_init__(self) -> None:
        # A call that only syncs, renames or deletes belongs to no stack.
        names = [*self.stacks, *([] if self.role is Role.BESIDE else [self.stack])]
        if not STACKS.keys() >= set(names):
            raise ValueError("it names a stack that this release does not know")

    @property
    def saves(self) -> bool:
        return self.role in (Role.SAVE, Role.EXPORT)


class Look(_Event, tag="look"):
    """What the page cache held of one call's files."""

    call: _Count
    at: Offset
    dirty_at: Offset | None
    """When they were last seen to be still in memory."""
    unsynced_bytes: Count | None
    unsynced_files: list[str]
    is_durable: bool
    found: dict[str, _Count]
    """The files that were written beside them, by calls that are not wrapped."""
    mount: tuple[str, str, str]


class TensorEntry(Struct, array_like=True):
    name: str
    dtype: str
    shape: tuple[_Count, ...]
    own_shape: tuple[_Count, ...] | None = None
    """Under DCP, that of this rank's part."""


class Layout(_Event, tag="layout"):
    number: _Count
    tensors: list[TensorEntry]
    unused_bytes: Count = 0
    frozen_bytes: Count = 0


class StepEnds(_Event, tag="steps"):
    start: Offset
    offsets_us: list[Annotated[int, Meta(ge=0, le=10**14)]]


class DummySteps(_Event, tag="dummy-steps"):
    """The steps so far came before the job's resume, and were no training."""


class Evaluation(_Event, tag="evaluation"):
    start: Offset
    end: Offset
    is_only_a_mode: bool = False
    """The model was in evaluation mode, which a job often leaves on while it saves."""


class ModelRead(_Event, tag="model-read"):
    """A call of `from_pretrained` before the first step."""

    start: Offset
    end: Offset
    size_bytes: Count = 0


class SlowWrite(_Event, tag="write"):
    step: _Count
    start: Offset
    end: Offset
    size_bytes: _Count


class ProbeFault(_Event, tag="fault"):
    message: str


class Closing(_Event, tag="closing"):
    pass


class End(_Event, tag="end"):
    pass


Event = (
    Description
    | Identity
    | Begin
    | Gone
    | CommandEnd
    | CallEvent
    | Look
    | Layout
    | StepEnds
    | DummySteps
    | Evaluation
    | ModelRead
    | SlowWrite
    | ProbeFault
    | Closing
    | End
)


@dataclass(eq=False)
class ProcessLog:
    name: str = ""
    """That of its file, which begins with that of its recorder's probe."""
    description: Description | None = None
    identity: Identity | None = None
    calls: list[CallEvent] = field(default_factory=list)
    open_calls: dict[int, CallEvent] = field(default_factory=dict)
    unfinished: dict[int, Begin] = field(default_factory=dict)
    gone_at: float | None = None
    command_ends: dict[int, CommandEnd] = field(default_factory=dict)
    looks: dict[int, list[Look]] = field(default_factory=dict)
    layouts: dict[int, Layout] = field(default_factory=dict)
    step_ends: "array[float]" = field(default_factory=lambda: array("d"))
    evaluations: list[Evaluation] = field(default_factory=list)
    model_reads: list[ModelRead] = field(default_factory=list)
    writes: list[SlowWrite] = field(default_factory=list)
    faults: set[str] = field(default_factory=set)
    has_ended: bool = False
    read_bytes: int = 0
    read_lines: int = 0

    def drop_open_call(self, number: int) -> None:
        if number in self.open_calls:
            self.calls.remove(self.open_calls.pop(number))

    def add(self, event: Event) -> None:
        match event:
            case Description():
                self.description = event
            case Identity():
                self.identity = event
            case Begin():
                self.unfinished[event.number] = event
            case CallEvent():
                self.unfinished.pop(event.number, None)
                self.drop_open_call(event.number)
                self.calls.append(event)
                if event.is_open:
                    self.open_calls[event.number] = event
            case Gone():
                self.gone_at = event.at
            case CommandEnd():
                self.command_ends[event.number] = event
            case Look():
                self.looks.setdefault(event.call, []).append(event)
            case Layout():
                self.layouts[event.number] = event
            case StepEnds():
                self.step_ends.extend(event.start + each / 1e6 for each in event.offsets_us)
            case DummySteps():
                del self.step_ends[:], self.writes[:], self.evaluations[:]
            case Evaluation():
                self.evaluations.append(event)
            case ModelRead():
                self.model_reads.append(event)
            case SlowWrite():
                self.writes.append(event)
            case ProbeFault():
                self.faults.add(event.message)
            case End():
                self.has_ended = True


class EventReader:
    """Reads only what is new, so that a job of days costs little to follow."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        """It reads the files whose names begin with `prefix`."""
        self._folder, self._prefix = folder, prefix
        self._logs: dict[str, ProcessLog] = {}
        self.refusal: str | None = None
        """The first line that no probe can have written, and why."""

    @classmethod
    def of_files(cls, files: Mapping[str, BinaryIO]) -> "EventReader":
        """Read the events of some processes, by their names, from no spool."""
        reader = cls(Path())
        for name, file in files.items():
            reader._read_on(file, name, reader._logs.setdefault(name, ProcessLog(name)))
        return reader

    @property
    def logs(self) -> list[ProcessLog]:
        return list(self._logs.values())

    def refresh(self) -> bool:
        """Read on. Returns whether there was anything besides steps."""
        has_news = False
        for path in sorted(self._folder.glob(f"{self._prefix}*")):
            if path.suffix not in (EVENTS_ENDING, CUT_ENDING) or not path.is_file():
                continue
            log = self._logs.setdefault(path.stem, ProcessLog(path.stem))
            if path.suffix == CUT_ENDING:
                log.faults.add("the spool filled up or failed, so the recording ends early")
            with path.open("rb") as file:
                has_news |= self._read_on(file, str(path), log)
        return has_news

    def _read_on(self, file: BinaryIO, name: str, log: ProcessLog) -> bool:
        has_news = False
        file.seek(log.read_bytes)
        while line := file.readline(_MOST_LINE_BYTES):
            where = f"line {log.read_lines + 1:,} of {name}"
            if len(line) == _MOST_LINE_BYTES:
                self._refuse(log, f"{where} is longer than {format_size(_MOST_LINE_BYTES)}")
            # NFS may show zeros in place of what another host has yet to send.
            if not line.endswith(b"\n") or b"\0" in line:
                break
            log.read_bytes += len(line)
            log.read_lines += 1
            if event := self._decoded(line, log, where):
                log.add(event)
                has_news |= not isinstance(event, StepEnds)
        return has_news

    def _decoded(self, line: bytes, log: ProcessLog, where: str) -> Event | None:
        try:
            event: Event = msgspec.convert(json.loads(line), Event)
        except RecursionError:
            self._refuse(log, f"{where} is nested too deeply")
        except msgspec.ValidationError as error:
            self._refuse(log, f"{where} is damaged: {error}")
        except ValueError:  # A crash of the host can tear a line.
            log.faults.add(_LEFT_OUT)
        else:
            return event
        return None

    def _refuse(self, log: ProcessLog, why: str) -> None:
        log.faults.add(_LEFT_OUT)
        self.refusal = self.refusal or why
