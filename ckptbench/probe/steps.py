"""Count and time the job's steps, its evaluations, and what it writes in a slow step."""

from __future__ import annotations

import threading
import time
import weakref
from collections import Counter, deque
from typing import Any, Callable, Iterator, NamedTuple

from . import process
from .call import Role
from .spoolfile import Event

_MOST_UNWRITTEN_STEPS = 200_000
_STEPS_TO_TAKE_OVER, _MOST_STEPS_IN_AN_ITERATION = 8, 10
_ZEROINGS_TO_STAND_IN = 3
_SLOW_FACTOR, _SLOW_MARGIN_S = 1.1, 0.005
_LEAST_WRITE_BYTES = 2**20
_LEAST_SHARE_OF_MODEL = 0.25


class _Sample(NamedTuple):
    step: int
    saves: int | None
    """The count of wrapped saves, or `None` during one."""
    io: process.Io
    serialised: int


class Steps:
    """A step ends when its optimizer has stepped. Of several optimizers, only one counts."""

    def __init__(
        self, emit: Callable[[Event], None], on_first_step: Callable[[], None], inherited: int
    ) -> None:
        self._emit, self._on_first_step = emit, on_first_step
        self.count = 0
        self.inherited = inherited
        """The steps of the process that forked this one."""
        self.first_end: float | None = None
        self.last_end: float | None = None
        self.thread = threading.main_thread().ident
        self.parameters = self.parameter_bytes = 0
        self.device = "cpu"
        self.save_count = 0
        """The wrapped saves that have ended."""
        self.saves_in_progress = 0
        self.serialised_bytes = 0
        """What the job has saved into memory, perhaps to send by a way that is not counted."""
        self._ends: deque[float] = deque(maxlen=_MOST_UNWRITTEN_STEPS)
        self._optimizer_id = 0
        self._rival_steps: dict[int, int] = {}
        self._rival_seen_at: dict[int, int] = {}
        self._outpaced: set[int] = set()
        self.is_in_own_step = False
        self._hook_runs = False
        self._zeroings: Counter[int] = Counter()
        self._usual_s = float("inf")
        self._samples = deque([self._sample()], maxlen=2)
        self._evaluation_depth = 0
        self._evaluation_start = 0.0
        self._evaluated: weakref.ref[Any] | None = None
        self._switched_back: float | None = None

    def optimizer_stepped(self, optimizer: Any) -> None:
        self._hook_runs = True
        self._count_step_of(optimizer)

    def _zeroed_gradients(self, optimizer: Any) -> None:
        """A compiled optimizer runs no hook, but its `zero_grad` is never compiled."""
        if not self._hook_runs:
            self._zeroings[id(optimizer)] += 1
            if self._zeroings[id(optimizer)] >= _ZEROINGS_TO_STAND_IN:
                self._count_step_of(optimizer)

    def _count_step_of(self, optimizer: Any) -> None:
        identity = id(optimizer)
        if identity != self._optimizer_id:
            if self._optimizer_id and not self._takes_over(identity):
                return
            self._follow(optimizer)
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

    def enter(self, role: Role, args: tuple[Any, ...]) -> None:
        if role is Role.STEP:
            self.is_in_own_step = self._hook_runs = True
        elif role is Role.ZERO_GRAD:
            self._zeroed_gradients(args[0])
        elif role is Role.EVALUATE:
            self._evaluation_depth += 1
            if self._evaluation_depth == 1:
                self._evaluated, self._evaluation_start = None, time.monotonic()
        elif self.count and not (self._evaluation_depth or self._evaluated) and args[0].training:
            self._evaluation_start, self._switched_back = time.monotonic(), None
            self._evaluated = weakref.ref(args[0])
            self._emit({})  # It wakes the probe's thread, which looks for the switch back.

    def leave(self, role: Role) -> None:
        if role is Role.STEP:
            self.is_in_own_step = False
            self._end_step()
        elif role is Role.EVALUATE:
            self._evaluation_depth -= 1
            if not self._evaluation_depth:
                self._report_evaluation(time.monotonic())

    @property
    def is_in_eval_mode(self) -> bool:
        """Look for the switch back to training. Wrapping `train` would slow every module."""
        evaluated = self._evaluated
        module = evaluated() if evaluated else None
        if module is not None and self._switched_back is None and module.training:
            self._switched_back = time.monotonic()
        return module is not None and self._switched_back is None

    def sample_writes(self) -> None:
        """Keep the newest count of bytes from before the present step."""
        sample = self._sample()
        if self._samples[-1].step == sample.step and len(self._samples) > 1:
            self._samples[-1] = sample
        else:
            self._samples.append(sample)

    def take_ends(self) -> Iterator[dict[str, Any]]:
        ends = [self._ends.popleft() for _ in range(len(self._ends))]
        if ends:
            microseconds = [round((end - ends[0]) * 1e6) for end in ends]
            yield {"kind": "steps", "start": ends[0], "offsets_us": microseconds}

    def _follow(self, optimizer: Any) -> None:
        self._optimizer_id = id(optimizer)
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self.parameters = sum(each.numel() for each in parameters)
        for each in parameters:
            self.parameter_bytes += getattr(each, "_local_tensor", each).nbytes
            self.device = each.device.type

    def _end_step(self) -> None:
        now = time.monotonic()
        if self.last_end is None:
            self.first_end, self.thread = now, threading.get_ident()
            self._samples.append(self._sample())
            self._on_first_step()
        else:
            duration_s = now - self.last_end
            if duration_s > _SLOW_FACTOR * self._usual_s + _SLOW_MARGIN_S:
                self._report_writes(self.last_end, now)
            self._usual_s = min(duration_s, 1.05 * self._usual_s)
            if self._evaluated:
                self._end_eval_mode(now)
        self._ends.append(now)
        self.last_end = now
        self.count += 1

    def _end_eval_mode(self, now: float) -> None:
        """A module that trains on in that mode is a frozen part, and was not evaluated."""
        if not self.is_in_eval_mode:
            self._report_evaluation(self._switched_back or now)
        self._evaluated = None

    def _report_evaluation(self, end: float) -> None:
        times = {"start": self._evaluation_start, "end": end}
        self._emit({"kind": "evaluation", "is_only_a_mode": bool(self._evaluated), **times})

    def _sample(self) -> _Sample:
        saves = None if self.saves_in_progress else self.save_count
        return _Sample(self.count, saves, process.io_counts(), self.serialised_bytes)

    def _report_writes(self, start: float, end: float) -> None:
        earlier = [sample for sample in list(self._samples) if sample.step < self.count]
        after = self._sample()
        self._samples.append(after)
        if not earlier or after.saves is None or after.saves != earlier[-1].saves:
            return
        before = earlier[-1]
        size_bytes = max(after.io.stored - before.io.stored, after.serialised - before.serialised)
        if not process.distributed():  # Collectives count as writes too.
            size_bytes = max(size_bytes, after.io.written - before.io.written)
        if size_bytes >= max(_LEAST_WRITE_BYTES, _LEAST_SHARE_OF_MODEL * self.parameter_bytes):
            event = {"step": self.count, "start": start, "end": end, "size_bytes": size_bytes}
            self._emit({"kind": "write", **event})
