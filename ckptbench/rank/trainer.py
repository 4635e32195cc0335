"""The steps between saves, and how much slower a save in flight makes them."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ckptbench.rank.bench import Bench
from ckptbench.rank.state.training import SmallTransformer

_QUIET_STEPS = 3
_TIMED_PASSES = 5


class Pace(NamedTuple):
    """How fast one rank trained around one save."""

    step_s: float | None = None
    """The median time of a step with no save in flight."""
    busy_step_s: float | None = None
    """The mean time of a step while the save was in flight."""
    slowdown_s: float | None = None
    """How much longer those steps took in all."""


class Trainer:
    """Takes a rank's steps: real ones under `--compute train`, and otherwise it only waits."""

    def __init__(self, bench: Bench, now_s: Callable[[], float] = time.monotonic) -> None:
        self._bench, self._config, self._now_s = bench, bench.config, now_s
        self._model: SmallTransformer | None = None
        self._passes = 1
        self._quiet_step_s: float | None = None
        self._busy_steps_s: list[float] = []
        if self._config.compute == "train":
            with bench.link.working("building its model"):
                self._model = SmallTransformer(bench.state.device)
                self._fit_step_time(self._model)

    def step(
        self, before_update: Callable[[], None] = lambda: None, *, busy: bool = False
    ) -> float:
        """Take one step, and return its time without that of `before_update`.

        `busy` says that a save is in flight, so that the step counts towards its slowdown.
        """
        if self._model is None:
            self._bench.link.rest(self._config.step_time_s)
            before_update()
            return self._config.step_time_s
        passes_s = self._seconds_of(partial(self._model.forward_and_backward, self._passes))
        before_update()
        seconds = passes_s + self._seconds_of(self._model.update)
        if busy:
            self._busy_steps_s.append(seconds)
        return seconds

    def advance(self) -> None:
        """Change the checkpointed state to that of the next step."""
        with self._bench.link.working("taking a step"):
            self._bench.state.advance()

    def time_quiet_steps(self) -> None:
        """Time some steps with no save in flight. It is done for each save, as speeds drift."""
        if self._model:
            self._bench.group.barrier()
            self._bench.link.excuse(_QUIET_STEPS * self._config.step_time_s)
            self._quiet_step_s = statistics.median(self.step() for _ in range(_QUIET_STEPS))

    def take_pace(self) -> Pace:
        """Sum up the steps during the last save, and forget them."""
        busy_steps_s, self._busy_steps_s = self._busy_steps_s, []
        if self._quiet_step_s is None:
            return Pace()
        busy_step_s = statistics.fmean(busy_steps_s) if busy_steps_s else None
        slowdown_s = max(sum(busy_steps_s) - len(busy_steps_s) * self._quiet_step_s, 0.0)
        return Pace(self._quiet_step_s, busy_step_s, slowdown_s)

    def _fit_step_time(self, model: SmallTransformer) -> None:
        """Pick the number of passes that fills `--step-time`, the same on every rank."""
        for _ in range(_QUIET_STEPS):
            self.step()
        self._bench.group.barrier()
        timed_s = self._seconds_of(partial(model.forward_and_backward, _TIMED_PASSES))
        passes = round(self._config.step_time_s / (timed_s / _TIMED_PASSES))
        self._passes = self._bench.group.from_first(max(passes, 1), int)

    def _seconds_of(self, work: Callable[[], None]) -> float:
        start_s = self._now_s()
        work()
        return self._now_s() - start_s
