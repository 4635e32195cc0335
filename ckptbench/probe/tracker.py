"""Time the wrapped calls. Each outermost one becomes an event, with all that happened inside it."""

from __future__ import annotations

import functools
import os
import threading
import time
from itertools import count
from typing import Any, Callable

from . import compiling, process, tensors
from .call import WRITING, Call, Frame, Given, Notes, Role
from .handlers import reraise_if_from_a_handler
from .places import SavedPlaces, is_url
from .sender import Sender
from .spoolfile import Event
from .stacks import STACKS
from .stacks.dcp import FUTURE_WAIT
from .stacks.plain import FILE_COPY
from .steps import Steps
from .traits import SHARDED

_LEAST_WAIT_S = 0.001
_MOST_LOADS = 1000
_SAVES, _LOADS = (Role.SAVE, Role.EXPORT), (Role.LOAD, Role.APPLY)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.frames: list[Frame] = []


class Tracker:
    file_copy = FILE_COPY

    def __init__(self, archive: str) -> None:
        self._archive = archive
        self._faults: dict[str, str] = {}
        self._start(inherited_steps=0)

    def _start(self, inherited_steps: int) -> None:
        self._sender = Sender(self._archive)
        self.steps = Steps(self.put, self._introduce, inherited_steps)
        self.saved = SavedPlaces()
        self.opened = SavedPlaces()
        """The files that the job wrote through `open`, before it made any known save."""
        self._thread = _Thread()
        self._numbers = count(1)
        self._loads = 0
        self._born = time.monotonic()
        self._started: float | None = None
        self._timeout_s: float | None = None
        self._identity: Event = {}
        self._rank = process.launched_rank() or 0
        self._world_size: int | None = None
        self._told_faults: set[str] = set()
        self._step_of_load: int | None = None

    def start_afresh(self) -> None:
        """Give a forked process a file of its own, once it has something to tell."""
        tensors.forget()
        self._start(self.steps.count or self.steps.inherited)

    def close(self) -> None:
        if not process.is_data_worker():
            self.guarded("closing", self.steps.flush)
            self.guarded("closing", self._tell_faults)
        self.guarded("closing", self._sender.close)
        tensors.forget()

    @property
    def is_inside(self) -> bool:
        return bool(self._thread.frames)

    def is_near_a_save(self, path: str) -> bool:
        return self.saved.is_near(path) or self.opened.is_near(path)

    def next_number(self) -> int:
        return next(self._numbers)

    def guarded(self, what: str, action: Callable[..., None], *arguments: Any) -> None:
        """Do a part of the probe's work. One that has failed is reported, and not tried again."""
        if what not in self._faults:
            try:
                action(*arguments)
            except Exception as error:
                reraise_if_from_a_handler(error)
                self._faults[what] = f"{what} could not be recorded: {_described(error)}"

    def hook_optimizers(self, optimizers: Any) -> None:
        optimizers.register_optimizer_step_post_hook(self._after_optimizer)

    def _after_optimizer(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        # DCP and DeepSpeed make an empty step, to give an optimizer its state.
        if not compiling.is_tracing() and not self.is_inside:
            self.guarded("steps", self.steps.optimizer_stepped, optimizer)

    def note_missing(self, call: Call) -> None:
        packages = (*STACKS[call.stack].packages, call.module.partition(".")[0])
        package = next(name for name in packages if call.module.startswith(name))
        release = f"{package} {process.version_of(package) or 'as installed'}"
        self._faults[call.name] = f"{release} is not known: it has no {call.attribute}"

    def enter(self, call: Call, given: Given) -> Frame | None:
        """Begin to time a call, unless it has nothing to do with a checkpoint."""
        frames = self._thread.frames
        if frames:
            # DCP's writer calls `torch.save` for each tensor.
            if frames[-1].call.role is Role.WORKER and call.role is Role.SAVE:
                return None
        elif call.role is Role.PART or (call.role in _LOADS and self._is_past_resume()):
            return None
        try:
            return self._enter(call, given, frames)
        except Exception as error:
            reraise_if_from_a_handler(error)
            if not isinstance(error, (OSError, TypeError)) or call.stack:
                self._faults[call.name] = f"{call.name} could not be recorded: {_described(error)}"
            return None

    def leave(self, frame: Frame, result: Any, *, has_failed: bool = False) -> None:
        end = time.monotonic()
        frames, notes, call = self._thread.frames, frame.notes, frame.call
        if not frames or frames[-1] is not frame:  # It was entered before a fork.
            return
        try:
            if call.after and not has_failed:
                self.guarded(f"the details of {call.name}", call.after, frame, result)
        finally:
            frames.pop()
        own_s = end - frame.start - frame.inner_s
        notes.phases[frame.phase] = notes.phases.get(frame.phase, 0.0) + own_s
        if frame.phase == WRITING:
            notes.data_end = end
        if frames:
            frames[-1].inner_s += end - frame.start
        elif call.role is Role.WORKER:
            self.steps.serialised_bytes += notes.in_memory[0] if notes.in_memory else 0
        else:
            self.guarded(f"the end of {call.name}", self._report, frame, end, has_failed)

    def _is_past_resume(self) -> bool:
        return not self.steps.may_all_be_dummies or self._loads >= _MOST_LOADS

    def _enter(self, call: Call, given: Given, frames: list[Frame]) -> Frame | None:
        if not frames and (self._sender.has_failed or process.is_data_worker()):
            return None
        if call.when and not call.when(given):
            return None
        place = call.place(given) if call.place else None
        if call.copies and not (place and place in self.saved):
            return None
        if call.needs_place and place is None:
            if call.role is Role.BESIDE:
                return None
            if not frames:
                # Pickling a tensor saves its storage into memory, and is of no interest.
                if call.role is Role.LOAD or not isinstance(given.get(0, "obj"), dict):
                    return None
                call = call._replace(role=Role.WORKER)
        notes = frames[0].notes if frames else self._begin(call, place)
        if call.role in (*_SAVES, Role.LOAD):
            notes.place = notes.place or place
            notes.stacks.add(call.stack)
        if call.role is Role.SAVE and call.needs_place and place and self._overwrites(place):
            notes.event["overwrites"] = True
        frame = Frame(call, given, place, notes)
        frames.append(frame)
        frame.start = time.monotonic()
        return frame

    def _overwrites(self, place: str) -> bool:
        """A file that the job has opened itself is empty by now."""
        if is_url(place):
            return False
        return place in self.saved or (os.path.exists(place) and os.path.getsize(place) > 0)

    def _begin(self, call: Call, place: str | None) -> Notes:
        notes, steps = Notes(self.next_number()), self.steps
        notes.trained_bytes = steps.state_bytes
        notes.event = {
            "kind": "call",
            "number": notes.number,
            "name": call.name,
            "stack": call.stack,
            "role": call.role.value,
            "step": steps.count or steps.inherited,
            "step_end": steps.last_end,
            "in_background": threading.get_ident() != steps.thread,
            "cpu_s": time.process_time(),
        }
        if call.role in _LOADS:
            self._loads += 1
            notes.event["io"] = process.io_counts()
        elif call.role in _SAVES or (call.role is Role.BESIDE and call.stack):
            notes.event["resident_bytes"] = process.resident_bytes()
            notes.event["peak_bytes"] = process.peak_resident_bytes()
            if call.role in _SAVES:
                steps.saves_in_progress += 1
                notes.event["freed_bytes"] = process.freed_heap_bytes()
                notes.traits.update({SHARDED: "yes"} if steps.is_sharded else {})
                self.guarded("the GPU's memory", _note_gpu, notes)
                self._introduce()
            if not notes.event["in_background"]:
                steps.flush()
            kind = "begin" if call.role in _SAVES else "sample"
            at = None if notes.event["in_background"] else time.monotonic()
            self.put({"kind": kind, "number": notes.number, "step": notes.event["step"], "at": at})
        return notes

    def _report(self, frame: Frame, end: float, has_failed: bool) -> None:
        notes, role, event = frame.notes, frame.call.role, frame.notes.event
        if role in _SAVES:
            self.steps.saves_in_progress -= 1
        if role in _SAVES or (role is Role.WAIT and notes.files):
            self.steps.save_count += 1
        if role is Role.WAIT and end - frame.start < _LEAST_WAIT_S and not notes.files:
            return
        if role is Role.LOAD and not notes.has_loaded:
            return
        if role in _LOADS:
            before, after = event.pop("io"), process.io_counts()
            event["read_bytes"] = after.read - before.read
            event["fetched_bytes"] = after.fetched - before.fetched
            self._introduce()
        else:
            self._settle_files(notes)
        event["lists_folder"] = self._stands_for_all
        event.update(notes.facts(), start=frame.start, end=end, has_failed=has_failed)
        notes.event = {}
        event["cpu_s"] = time.process_time() - event["cpu_s"]
        if notes.future is not None:
            self._time_waits(notes.future, notes.place)
            notes.future = None
        while tensors.new_layouts:
            self.put(tensors.new_layouts.pop(0))
        self.put(event)
        if role in _LOADS and not has_failed:
            self._drop_steps_before_a_resume(frame.call)

    def _drop_steps_before_a_resume(self, call: Call) -> None:
        """A job may step once before it loads, to give its optimizer a state to load into."""
        if call.role is Role.LOAD and STACKS[call.stack].is_plain:
            self._step_of_load = self.steps.count  # So far that may be data.
        elif self.steps.count and (
            call.role is Role.LOAD or self._step_of_load == self.steps.count
        ):
            self.steps.start_again()

    def _settle_files(self, notes: Notes) -> None:
        if notes.in_memory and notes.place and not (notes.files or notes.is_pending):
            notes.files[notes.place], layout = notes.in_memory
            if layout is not None:
                notes.layouts[notes.place] = layout
        for path in (notes.place, *notes.files):
            if path and not is_url(path):
                self.saved.add(path)

    def _time_waits(self, response: Any, place: str | None) -> None:
        """Time the job's waits for a background save, on that save's own futures."""
        names = ("staging_completion", "upload_completion")
        for future in [getattr(response, n) for n in names if hasattr(response, n)] or [response]:
            future.__class__ = _with_timed_result(self, future.__class__)
            future.checkpoint_place = place

    def _introduce(self) -> None:
        """Tell this process's rank and its libraries, whenever those have changed."""
        group = process.distributed()
        if group:
            self._rank, self._world_size = group.get_rank(), group.get_world_size()
            self._timeout_s = process.group_timeout_s(group)
        self._started = self._started or process.started_at()
        packages = {name for stack in STACKS.values() for name in stack.packages}
        versions = {name: process.version_of(name) for name in sorted(packages)}
        identity = {
            "kind": "identity",
            "rank": self._rank,
            "world_size": self._world_size,
            "born": self._born,
            "started": self._started,
            "timeout_s": self._timeout_s,
            "first_step_end": self.steps.first_end,
            "parameters": self.steps.parameters,
            "state_bytes": self.steps.state_bytes,
            "device": self.steps.device,
            "versions": {name: version for name, version in versions.items() if version},
        }
        if identity != self._identity:
            self._identity = identity
            self.put(identity)

    @property
    def _stands_for_all(self) -> bool:
        """The ranks of a process group step together, and share their checkpoint's folder."""
        return self._rank == 0 or self._world_size is None

    def put(self, event: Event) -> None:
        if event["kind"] != "steps" or self._stands_for_all:
            self._sender.put(event)
            self._tell_faults()

    def _tell_faults(self) -> None:
        for what in set(self._faults) - self._told_faults:
            self._told_faults.add(what)
            self._sender.put({"kind": "fault", "message": self._faults[what]})


@functools.lru_cache(maxsize=None)
def _with_timed_result(tracker: Tracker, kind: Any) -> type:
    """Make a subclass of a future. A wrapper on the future itself would keep it alive."""

    def result(future: Any, *args: Any, **kwargs: Any) -> Any:
        frame = tracker.enter(FUTURE_WAIT, Given(args, kwargs))
        try:
            return kind.result(future, *args, **kwargs)
        finally:
            if frame:
                frame.notes.place = frame.notes.place or future.checkpoint_place
                tracker.leave(frame, None)

    return type(kind.__name__, (kind,), {"result": result, "checkpoint_place": None})


def _note_gpu(notes: Notes) -> None:
    notes.event["gpu_bytes"] = process.gpu_bytes()


def _described(error: Exception) -> str:
    """An error's text might hold the job's data, so only its type and its line are told."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    where = f" in {trace.tb_frame.f_code.co_name}" if trace else ""
    return type(error).__name__ + where
