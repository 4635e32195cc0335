"""The steps between saves, and how much slower a save in flight makes them."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from ckptbench.rank.bench import Bench
from ckptbench.rank.state.training import SmallTransformer

_QUIET_STEPS = 3


class Pace(NamedTuple):
    """Of one rank, around one save."""

    step_s: float | None = None
    busy_step_s: float | None = None
    slowdown_s: float | None = None


class Trainer:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._config = bench, bench.config
        self._model: SmallTransformer | None = None
        self._passes = 1
        self._quiet_s: float | None = None
        self._busy: list[float] = []
        if self._config.compute == "train":
            with bench.link.working("building its model"):
                self._model = SmallTransformer(bench.state.device)
                self._fit_step_time(self._model)

    def step(
        self, before_update: Callable[[], None] = lambda: None, *, busy: bool = False
    ) -> float:
        """Take one step. Returns its length, less the time of `before_update`."""
        start_s = time.monotonic()
        if self._model is None:
            self._bench.link.rest(self._config.step_time_s)
            before_update()
            return self._config.step_time_s
        self._model.forward_and_backward(self._passes)
        pause_s = time.monotonic()
        before_update()
        start_s += time.monotonic() - pause_s
        self._model.update()
        seconds = time.monotonic() - start_s
        if busy:
            self._busy.append(seconds)
        return seconds

    def advance(self) -> None:
        with self._bench.link.working("taking a step"):
            self._bench.state.advance()

    def time_quiet_steps(self) -> None:
        """Time some steps with no save in flight. It is done for each save, as speeds drift."""
        if self._model:
            self._bench.group.barrier()
            self._bench.link.excuse(_QUIET_STEPS * self._config.step_time_s)
            self._quiet_s = statistics.median(self.step() for _ in range(_QUIET_STEPS))

    def take_pace(self) -> Pace:
        busy, self._busy = self._busy, []
        if self._quiet_s is None:
            return Pace()
        slowdown_s = max(sum(busy) - len(busy) * self._quiet_s, 0.0)
        return Pace(self._quiet_s, statistics.fmean(busy) if busy else None, slowdown_s)

    def _fit_step_time(self, model: SmallTransformer) -> None:
        """Pick the number of passes that fills `--step-time`, the same on every rank."""
        for _ in range(_QUIET_STEPS):
            self.step()
        self._bench.group.barrier()
        start_s = time.monotonic()
        model.forward_and_backward(5)
        passes = round(self._config.step_time_s / ((time.monotonic() - start_s) / 5))
        self._passes = self._bench.group.from_first(max(passes, 1))
