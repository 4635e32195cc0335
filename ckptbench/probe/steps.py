"""Count and time the job's steps, and notice what it writes in a slow one."""

from __future__ import annotations

import threading
import time
import weakref
from collections import Counter
from typing import Any, Callable, NamedTuple

from . import process
from .call import Given, Role
from .evaluations import Evaluations
from .spoolfile import Event

_FLUSH_EVERY_S = 0.1
_STEPS_TO_TAKE_OVER, _MOST_STEPS_IN_AN_ITERATION = 8, 10
_ZEROINGS_TO_STAND_IN = 3
_SLOW_FACTOR, _SLOW_MARGIN_S = 1.1, 0.005
_LEAST_WRITE_BYTES = 2**20
_LEAST_SHARE_OF_MODEL = 0.25
_FSDP_MARKS = ("_fsdp_flattened", "_is_flat_param")


class _Sample(NamedTuple):
    at: float
    saves: int | None
    """The count of wrapped saves, or `None` during one."""
    io: process.Io
    serialised: int


class Steps:
    """A step ends when its optimizer has stepped. Of several optimizers, only one counts."""

    most_dummy_steps = 2

    def __init__(
        self, emit: Callable[[Event], None], on_first_step: Callable[[], None], inherited: int
    ) -> None:
        self._emit, self._on_first_step = emit, on_first_step
        self.evaluations = Evaluations(emit)
        self.count = 0
        self.inherited = inherited
        """The steps of the process that forked this one."""
        self.first_end: float | None = None
        self.last_end: float | None = None
        self.thread = threading.main_thread().ident
        """The one that runs the training loop."""
        self.parameters = self.parameter_bytes = self.state_bytes = 0
        self.device = "cpu"
        self.is_sharded = False
        self.save_count = 0
        """The wrapped saves that have ended."""
        self.saves_in_progress = 0
        self.serialised_bytes = 0
        """What the job has saved into memory, perhaps to send by a way that is not counted."""
        self.is_in_own_step = False
        self.captured: list[weakref.ref[Any]] | None = None
        """While a CUDA graph is captured, the optimizers that step in it."""
        self._graphs: dict[int, list[weakref.ref[Any]]] = {}
        self._ends: list[float] = []
        self._optimizer_id = 0
        self._sized: set[int] = set()
        self._rival_steps: dict[int, int] = {}
        self._rival_seen_at: dict[int, int] = {}
        self._outpaced: set[int] = set()
        self._hook_runs = self._hook_has_just_run = False
        self._zeroings: Counter[int] = Counter()
        self._has_started_again = False
        self._usual_s = float("inf")
        self._sample: _Sample | None = None
        self._reading_since = 0.0

    @property
    def may_all_be_dummies(self) -> bool:
        """Whether a load may still be the job's resume."""
        if self._has_started_again or self.save_count:
            return not self.count
        return self.count <= self.most_dummy_steps

    @property
    def least_save_bytes(self) -> float:
        """What a step must write by an unknown route for that to count as a save."""
        return max(_LEAST_WRITE_BYTES, _LEAST_SHARE_OF_MODEL * self.parameter_bytes)

    def start_again(self) -> None:
        """Take back the steps so far, which came before a resume."""
        self._has_started_again = True
        self.count, self.first_end, self.last_end, self._ends = 0, None, None, []
        self._emit({"kind": "dummy-steps"})

    def optimizer_stepped(self, optimizer: Any) -> None:
        self._hook_runs = self._hook_has_just_run = True
        if self.captured is not None:  # Nothing runs until the graph is replayed.
            self.captured.append(weakref.ref(optimizer))
        else:
            self._count_step_of(optimizer)

    def enter(self, role: Role, given: Given) -> None:
        if role is Role.ZERO_GRAD:
            self._zeroed_gradients(given.args[0])
        elif role is Role.STEP:
            self.is_in_own_step = self._hook_runs = True
        elif role is Role.SCALED_STEP:
            self._hook_has_just_run = False
        elif role is Role.BUILD and not self.count:
            self.thread = threading.get_ident()
        elif role is Role.BEGIN_CAPTURE:
            self.captured = self._graphs[id(given.args[0])] = []
        elif role is Role.REPLAY:
            for optimizer in self._optimizers_of(given.args[0]):
                self._before_unhooked_step(optimizer)
        elif role is Role.READ_MODEL:
            self._reading_since = time.monotonic()
        elif role is Role.EVALUATE:
            self.evaluations.enter()
        elif role is Role.EVAL_MODE and self.count:
            self.evaluations.note_eval_mode(given.args[0])

    def leave(self, role: Role, given: Given, result: Any) -> None:
        if role is Role.STEP:
            self.is_in_own_step = False
            self._end_step()
        elif role is Role.SCALED_STEP and not self._hook_has_just_run:
            # The gradients overflowed. The step took its time all the same, and has its number.
            optimizer = given.get(1, "optimizer")
            self._before_unhooked_step(optimizer)
            self.optimizer_stepped(optimizer)
        elif role is Role.END_CAPTURE:
            self.captured = None
        elif role is Role.REPLAY:
            for optimizer in self._optimizers_of(given.args[0]):
                self._count_step_of(optimizer)
        elif role is Role.READ_MODEL and not self.count and not process.is_data_worker():
            times = {"start": self._reading_since, "end": time.monotonic()}
            weights = result.parameters() if hasattr(result, "parameters") else ()
            size_bytes = sum(each.numel() * each.element_size() for each in weights)
            self._emit({"kind": "model-read", "size_bytes": size_bytes, **times})
        elif role is Role.EVALUATE:
            self.evaluations.leave()

    def flush(self) -> None:
        ends, self._ends = self._ends, []
        if ends:
            microseconds = [round((end - ends[0]) * 1e6) for end in ends]
            self._emit({"kind": "steps", "start": ends[0], "offsets_us": microseconds})

    def _before_unhooked_step(self, optimizer: Any) -> None:
        """A drill takes its fingerprints here."""

    def _optimizers_of(self, graph: Any) -> list[Any]:
        optimizers = (reference() for reference in self._graphs.get(id(graph), ()))
        return [each for each in optimizers if each is not None]

    def _zeroed_gradients(self, optimizer: Any) -> None:
        """A compiled optimizer runs no hook, but its `zero_grad` is never compiled."""
        if not self._hook_runs:
            self._zeroings[id(optimizer)] += 1
            if self._zeroings[id(optimizer)] >= _ZEROINGS_TO_STAND_IN:
                self._count_step_of(optimizer)

    def _count_step_of(self, optimizer: Any) -> None:
        identity = id(optimizer)
        if identity != self._optimizer_id:
            # Optimizers that step in the backward pass each hold a part of one model.
            if identity not in self._sized and process.is_in_backward():
                self._add_parameters(optimizer)
            if self._optimizer_id and not self._takes_over(identity):
                return
            self._optimizer_id = identity
            if not process.is_in_backward():
                self.parameters = self.parameter_bytes = self.state_bytes = 0
                self._add_parameters(optimizer)
        if self._rival_steps:
            self._rival_steps.clear()
        if not self.is_in_own_step:
            self._end_step()

    def _takes_over(self, rival: int) -> bool:
        """Follow another optimizer if ours has stopped, or steps several times for each of its."""
        self._rival_steps[rival] = self._rival_steps.get(rival, 0) + 1
        if rival in self._outpaced:
            return False
        since = self.count - self._rival_seen_at.get(rival, self.count)
        self._rival_seen_at[rival] = self.count
        if 1 < since <= _MOST_STEPS_IN_AN_ITERATION:
            self._outpaced.add(self._optimizer_id)
            return True
        return self._rival_steps[rival] >= _STEPS_TO_TAKE_OVER

    def _add_parameters(self, optimizer: Any) -> None:
        self._sized.add(id(optimizer))
        for group in optimizer.param_groups:
            for each in group["params"]:
                self.parameters += each.numel()
                self.parameter_bytes += getattr(each, "_local_tensor", each).nbytes
                state = optimizer.state.get(each) or {}
                self.state_bytes += sum(getattr(t, "nbytes", 0) for t in (each, *state.values()))
                is_a_part = getattr(each, "_local_tensor", each).numel() < each.numel()
                self.is_sharded |= is_a_part or any(hasattr(each, mark) for mark in _FSDP_MARKS)
                if each.device.type != "cpu":
                    self.device = each.device.type

    def _end_step(self) -> None:
        now, start = time.monotonic(), self.last_end
        self._ends.append(now)
        self.last_end = now
        self.count += 1
        if start is None:
            self.first_end = now
            if not process.is_in_backward():  # With CUDA, that runs on autograd's own thread.
                self.thread = threading.get_ident()
            self._on_first_step()
            self._take_sample(now)
            return
        if self.evaluations.module:
            self.evaluations.end_step(now)
        duration_s, before = now - start, self._sample
        assert before
        if duration_s > _SLOW_FACTOR * self._usual_s + _SLOW_MARGIN_S:
            self._report_writes(before, self._take_sample(now), start)
        elif now - before.at > _FLUSH_EVERY_S:
            self._take_sample(now)
        self._usual_s = min(duration_s, 1.05 * self._usual_s)

    def _take_sample(self, now: float) -> _Sample:
        self.flush()
        saves = None if self.saves_in_progress else self.save_count
        self._sample = _Sample(now, saves, process.io_counts(), self.serialised_bytes)
        return self._sample

    def _report_writes(self, before: _Sample, after: _Sample, start: float) -> None:
        if after.saves is None or after.saves != before.saves:
            return
        size_bytes = max(after.io.stored - before.io.stored, after.serialised - before.serialised)
        if not process.distributed():  # Collectives count as writes too.
            size_bytes = max(size_bytes, after.io.written - before.io.written)
        if size_bytes >= self.least_save_bytes:
            times = {"start": start, "end": after.at}
            self._emit({"kind": "write", "step": self.count - 1, "size_bytes": size_bytes, **times})
