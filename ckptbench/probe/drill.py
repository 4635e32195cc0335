"""The probe in a drill: it tells each step and each call as it happens, and writes no spool."""

from __future__ import annotations

import os
import signal
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any, Callable

from . import compiling, process
from .call import WRITING, Call, Frame, Given, Role
from .drillline import DrillLine
from .fingerprints import fingerprint
from .inputs import Inputs
from .places import argument, is_url, place_of
from .spoolfile import Event
from .stacks import STACKS
from .steps import Steps
from .tracker import Tracker
from .traits import field

MOST_WARM_UP_STEPS = 64
"""A job may train for so long before it loads its checkpoint, as to compile its model."""
_SAVES = (Role.SAVE, Role.EXPORT)


class DrillFault(RuntimeError):
    """What `--fault exception` raises in the job."""


class DrillTracker(Tracker):
    # Lightning's move from the temporary folder to another file system is a copy too.
    file_copy = Call("shutil", "copyfile", Role.BESIDE, WRITING, argument(1, "dst"), stack="torch")

    def __init__(self, archive: str) -> None:
        self._line = DrillLine(os.path.dirname(archive))
        super().__init__(archive)

    def _start(self, inherited_steps: int) -> None:
        super()._start(inherited_steps)
        self.steps = _ToldSteps(self.put, self._introduce, inherited_steps, self)
        self.inputs = Inputs(self.guarded)
        self._events: list[Event] = []
        self._trained: list[weakref.ref[Any]] = []
        self._line.start_afresh()

    def hook_optimizers(self, optimizers: Any) -> None:
        super().hook_optimizers(optimizers)
        optimizers.register_optimizer_step_pre_hook(self._before_optimizer)

    def watches_inputs(self, role: Role) -> bool:
        """CUDA forbids reading a result while it captures a graph."""
        if self.steps.captured is not None or process.is_data_worker():
            return False
        return role is not Role.FORWARD or threading.get_ident() == self.steps.thread

    def close(self) -> None:
        error = getattr(sys, "last_value", None)
        if error or self._line.is_used:
            self._tell("exit", error=error and f"{type(error).__name__}: {error}")
        super().close()

    def enter(self, call: Call, given: Given) -> Frame | None:
        frame = super().enter(call, given)
        if frame and _matters(frame):
            is_saving = call.role in _SAVES and self._is_outermost(frame) and self._is_trainer
            states = self._states(self._trained) if is_saving else []
            if is_saving:
                self.inputs.note_save()
            elif call.role in (Role.LOAD, Role.APPLY):
                self.inputs.note_load()
            if self._is_outermost(frame):
                begun = {"start": frame.start, "end": frame.start, "has_failed": False}
                self.put({**frame.notes.event, **frame.notes.facts(), **begun, "is_open": True})
            self._tell("enter", states=states, **self._described(frame))
            if self._line.owes_error:
                super().leave(frame, None, has_failed=True)
                self._raise_if_asked()
        return frame

    def leave(self, frame: Frame, result: Any, *, has_failed: bool = False) -> None:
        described = self._described(frame)
        super().leave(frame, result, has_failed=has_failed)
        if _matters(frame):
            size_bytes = _largest_file_bytes(frame)
            self._tell("leave", has_failed=has_failed, size_bytes=size_bytes, **described)
            self._raise_if_asked()

    def before_step(self, trained: Any) -> None:
        if all(each() is not trained for each in self._trained):
            self._trained.append(weakref.ref(trained))
        own = [each for each in self._trained if each() is trained]
        self._introduce()
        self._tell("step", states=self._states(own), inputs=self.inputs.take(trained))
        if self._line.is_cut:  # The drill was killed. Between saves its job can safely follow.
            os.kill(os.getpid(), signal.SIGKILL)

    def after_step(self) -> None:
        self._tell("stepped", states=self._states(self._trained))

    def _before_optimizer(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        if not compiling.is_tracing() and not self.is_inside:
            # A fingerprint waits for the device, which CUDA forbids while it captures a graph.
            if not self.steps.is_in_own_step and self.steps.captured is None:
                self.before_step(optimizer)
            self._raise_if_asked()

    def _raise_if_asked(self) -> None:
        if self._line.owes_error:
            self._line.owes_error = False
            raise DrillFault("ckptbench's drill raised this")

    @property
    def _is_trainer(self) -> bool:
        return threading.get_ident() == self.steps.thread and self.steps.count > 0

    def _is_outermost(self, frame: Frame) -> bool:
        return self._thread.frames[:1] == [frame]

    def _states(self, references: list[weakref.ref[Any]]) -> list[Event]:
        states: list[Event] = []

        def add(reference: weakref.ref[Any]) -> None:
            if (trained := reference()) is not None:
                slot = [each is reference for each in self._trained].index(True)
                states.append({"slot": slot, **fingerprint(trained)})

        for reference in references:
            self.guarded("fingerprints", add, reference)
        return states

    def _described(self, frame: Frame) -> Event:
        call, place, source = frame.call, frame.place, None
        if call.attribute == "copyfile":
            source = place_of(frame.given.get(0, "src"))
        elif call.copies:  # An upload by fsspec.
            file_system = frame.given.args[1].__self__
            url = file_system.unstrip_protocol(str(frame.given.get(3, "rpath")))
            source, place = place, place_of(url)
        return {
            "call": id(frame),
            "number": frame.notes.number,
            "role": call.role.value,
            "phase": call.phase,
            "stack": call.stack if call.stack in STACKS else "",
            "place": place,
            "source": source,
            "is_outermost": self._is_outermost(frame),
            "in_background": not self._is_trainer,
        }

    def put(self, event: Event) -> None:
        """Events travel with the next message. The drill looks at memory and files by itself."""
        if event["kind"] not in ("begin", "sample", "write"):
            self._events.append(event)

    def _tell_faults(self) -> None:
        """Each message has the one fault that matters here."""

    def _tell(self, kind: str, **facts: Any) -> None:
        if not process.is_data_worker():
            if not self._line.is_used:
                self._events.insert(0, {**process.described(), **process.host_described()})
            if self._is_trainer:
                self.steps.flush()
            events, self._events = self._events, []
            own = {"rank": self._rank, "step": self.steps.count, "events": events}
            self._line.tell(
                {"kind": kind, "fault": self._faults.get("fingerprints"), **own, **facts}
            )


class _ToldSteps(Steps):
    most_dummy_steps = MOST_WARM_UP_STEPS

    def __init__(
        self,
        emit: Callable[[Event], None],
        on_first_step: Callable[[], None],
        inherited: int,
        tracker: DrillTracker,
    ) -> None:
        super().__init__(emit, on_first_step, inherited)
        self._tracker = tracker

    def enter(self, role: Role, given: Given) -> None:
        if role is Role.STEP:
            self._tracker.before_step(given.args[0])
        elif role is Role.SCALED_STEP:
            self._tracker.inputs.note_scale(field(given.args[0], "_scale"))
        super().enter(role, given)

    def _before_unhooked_step(self, optimizer: Any) -> None:
        if not self.is_in_own_step:
            self._tracker.before_step(optimizer)

    def _end_step(self) -> None:
        super()._end_step()
        self._tracker.after_step()


def _matters(frame: Frame) -> bool:
    """Leave out what is called for each tensor, or for data in memory."""
    call = frame.call
    if call.role is Role.WORKER or (call.needs_place and frame.place is None):
        return False
    return call.role is not Role.PART or frame.place is not None


def _largest_file_bytes(frame: Frame) -> int:
    place = frame.place or ""
    sizes = [size for name, size in frame.notes.files.items() if f"{name}/".startswith(f"{place}/")]
    with suppress(OSError):
        if place and not is_url(place) and os.path.isfile(place):
            return os.path.getsize(place)
    return max(sizes, default=0)
