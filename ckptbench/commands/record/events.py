"""Read the events that each process of a job has left in the spool, as far as they go."""

import json
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ckptbench.probe.call import Role
from ckptbench.probe.spoolfile import CUT_ENDING, EVENTS_ENDING


class _Event(Struct, tag_field="kind", kw_only=True):
    """Times are on its process's monotonic clock."""


class Description(_Event, tag="process"):
    pid: int
    parent: int
    clock: str
    wall_offset: float
    host: str
    system: str
    cpu: str
    cpus: int
    memory_bytes: int
    python: str


class Identity(_Event, tag="identity"):
    rank: int
    world_size: int | None
    born: float
    first_step_end: float | None
    parameters: int
    device: str
    versions: dict[str, str]


class Begin(_Event, tag="begin"):
    number: int
    step: int


class CallEvent(_Event, tag="call"):
    """An outermost wrapped call. `probe.call.Notes` explains the fields."""

    number: int
    name: str
    stack: str
    stacks: list[str]
    role: Role
    step: int
    step_end: float | None
    job_step: int | None
    in_background: bool
    is_pending: bool
    has_failed: bool
    start: float
    end: float
    data_end: float | None
    cpu_s: float
    place: str | None
    phases: dict[str, float]
    files: dict[str, int]
    layouts: dict[str, int]
    signature: int | None
    duplicate_bytes: int
    synced_bytes: int
    changes: list[tuple[float, str, str | None]]
    completes: str | None = None
    traits: dict[str, str] = {}
    overwrites: bool = False
    copy_of: str | None = None
    resident_bytes: int | None = None
    peak_bytes: int | None = None
    read_bytes: int = 0
    fetched_bytes: int = 0

    @property
    def saves(self) -> bool:
        return self.role in (Role.SAVE, Role.EXPORT)


class Look(_Event, tag="look"):
    """What the page cache held of one call's files."""

    call: int
    at: float
    dirty_at: float | None
    """When they were last seen to be still in memory."""
    unsynced_bytes: int | None
    unsynced_files: list[str]
    is_durable: bool
    found: dict[str, int]
    """The files that were written beside them, by calls that are not wrapped."""
    mount: tuple[str, str, str]


class Layout(_Event, tag="layout"):
    number: int
    tensors: list[list[Any]]
    """Each one's name, type and shape, and under DCP the shape of this rank's part."""


class StepEnds(_Event, tag="steps"):
    start: float
    offsets_us: list[int]


class Evaluation(_Event, tag="evaluation"):
    start: float
    end: float
    is_only_a_mode: bool = False
    """The model was in evaluation mode, which a job often leaves on while it saves."""


class SlowWrite(_Event, tag="write"):
    step: int
    start: float
    end: float
    size_bytes: int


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
    | CallEvent
    | Look
    | Layout
    | StepEnds
    | Evaluation
    | SlowWrite
    | ProbeFault
    | Closing
    | End
)


@dataclass(eq=False)
class ProcessLog:
    description: Description | None = None
    identity: Identity | None = None
    calls: list[CallEvent] = field(default_factory=list)
    unfinished: dict[int, Begin] = field(default_factory=dict)
    looks: dict[int, list[Look]] = field(default_factory=dict)
    layouts: dict[int, Layout] = field(default_factory=dict)
    step_ends: "array[float]" = field(default_factory=lambda: array("d"))
    evaluations: list[Evaluation] = field(default_factory=list)
    writes: list[SlowWrite] = field(default_factory=list)
    faults: set[str] = field(default_factory=set)
    has_ended: bool = False
    read_bytes: int = 0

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
                self.calls.append(event)
            case Look():
                self.looks.setdefault(event.call, []).append(event)
            case Layout():
                self.layouts[event.number] = event
            case StepEnds():
                self.step_ends.extend(event.start + each / 1e6 for each in event.offsets_us)
            case Evaluation():
                self.evaluations.append(event)
            case SlowWrite():
                self.writes.append(event)
            case ProbeFault():
                self.faults.add(event.message)
            case End():
                self.has_ended = True


class EventReader:
    """Reads only what is new, so that a job of days costs little to follow."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._logs: dict[str, ProcessLog] = {}

    @property
    def logs(self) -> list[ProcessLog]:
        return list(self._logs.values())

    def refresh(self) -> bool:
        """Read on. Returns whether there was anything besides steps."""
        has_news = False
        for path in sorted(self._folder.iterdir()):
            if path.suffix not in (EVENTS_ENDING, CUT_ENDING):
                continue
            log = self._logs.setdefault(path.stem, ProcessLog())
            if path.suffix == CUT_ENDING:
                log.faults.add("the spool filled up or failed, so the recording ends early")
            has_news |= _read_on(path, log)
        return has_news


def _read_on(path: Path, log: ProcessLog) -> bool:
    has_news = False
    with path.open("rb") as file:
        file.seek(log.read_bytes)
        for line in file:
            # NFS may show zeros in place of what another host has yet to send.
            if not line.endswith(b"\n") or b"\0" in line:
                break
            log.read_bytes += len(line)
            try:
                event: Event = msgspec.convert(json.loads(line), Event)
            except ValueError:
                log.faults.add("some events in the spool are damaged, and are left out")
                continue
            log.add(event)
            has_news |= not isinstance(event, StepEnds)
    return has_news
