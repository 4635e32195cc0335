"""Time the job's evaluations, which are no cost of the checkpoints beside them."""

from __future__ import annotations

import time
import weakref
from typing import Any, Callable

from .spoolfile import Event


class Evaluations:
    """One is a framework's evaluation call, or the time for which a module is in eval mode."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._depth = 0
        self._start = 0.0
        self._switched_back: float | None = None
        self.module: weakref.ref[Any] | None = None
        """The first that was put in eval mode during this step."""

    @property
    def is_in_a_call(self) -> bool:
        return self._depth > 0

    def enter(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self.module, self._start = None, time.monotonic()

    def leave(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._report(time.monotonic())

    def note_eval_mode(self, module: Any) -> None:
        if not (self._depth or self.module) and module.training:
            self._start, self._switched_back = time.monotonic(), None
            self.module = weakref.ref(module)

    def note_train_mode(self, module: Any) -> None:
        evaluated = self.module
        if evaluated and evaluated() is module and self._switched_back is None:
            self._switched_back = time.monotonic()

    def end_step(self, now: float) -> None:
        """A module that trains on in eval mode is a frozen part, and was not evaluated."""
        module = self.module() if self.module else None
        if self._switched_back or module is None or module.training:
            self._report(self._switched_back or now)
        self.module = None

    def _report(self, end: float) -> None:
        times = {"start": self._start, "end": end}
        self._emit({"kind": "evaluation", "is_only_a_mode": bool(self.module), **times})
