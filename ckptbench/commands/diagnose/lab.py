"""Run one trial after another on the runner, against the clock."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from ckptbench.analysis.comparison.rounds import Pairing
from ckptbench.analysis.schema import Case, Ratio, Result
from ckptbench.commands.diagnose.experiments import Experiments, is_plain
from ckptbench.errors import CkptbenchError, DataError, UsageError
from ckptbench.planning.cases import CasePlan
from ckptbench.planning.leftovers import MOST_UNASKED_BYTES, StayingData
from ckptbench.runner.observer import Observer, Progress
from ckptbench.runner.runner import Runner
from ckptbench.units import MIB, format_size

PHASES = ("save", "load")
# A diagnosis is about 50 trials, each with a save, a load and its set-up.
_PHASES_IN_A_LIMIT, _SHORTEST_S, _LONGEST_S = 120, 0.5, 5.0
_LONGEST_PHASES_IN_A_LIMIT = 40
_MOST_ITERATIONS = 5
# Making a rank's data takes longer than moving it to fast storage.
_MADE_BYTES_PER_S, _LEAST_CAP_BYTES = 512 * MIB, 256 * MIB


# Cleaning up gets this many times its longest so far, and at most this share of the time limit.
_CLEAN_UP_FACTOR, _MOST_FOR_CLEAN_UP = 2, 0.3
# Left data is billed, so a clean-up that is still going gets this much longer.
_OVERTIME_S = 10


class OutOfTime(CkptbenchError):
    """The time limit has come. What was measured until then stands."""


class TrialFailed(CkptbenchError):
    def __init__(self, case: Case) -> None:
        super().__init__(case.error)
        self.exit_code = case.exit_code


class Clock(Observer):
    """It keeps the trials quiet, and ends the one that runs when the time is up."""

    def __init__(
        self, shown: Observer, limit_s: float, now_s: Callable[[], float] = time.monotonic
    ) -> None:
        self.shown, self.limit_s = shown, limit_s
        self._now_s, self._start_s = now_s, now_s()
        self.last_moment_s = self._start_s + limit_s + _OVERTIME_S
        """On the monotonic clock, when even the clean-up is given up."""
        self.for_clean_up = self.for_last_check = 0.0
        """The shares of the time limit that no other trial may take."""

    @property
    def is_up(self) -> bool:
        return self.spent > self.usable

    @property
    def usable(self) -> float:
        return 1 - self.for_clean_up - self.for_last_check

    @property
    def spent(self) -> float:
        """The share of the time limit that has passed."""
        return (self._now_s() - self._start_s) / self.limit_s

    def progressed(self, progress: Progress) -> None:
        if self.is_up:
            raise OutOfTime

    def notice(self, message: str) -> None:
        self.shown.notice(message)

    def result_so_far(self, result: Result) -> None:
        self.shown.result_so_far(result)


@dataclass(frozen=True)
class Trial:
    case: Case
    """With the saves and loads of this trial alone."""

    def seconds(self, phase: str) -> float:
        samples = self.case.measured_saves if phase == "save" else self.case.loads
        return float(statistics.median(getattr(each, f"{phase}_s") for each in samples))

    def moved_bytes(self, phase: str) -> int:
        """Each rank loads its own copy of a replica, so a load may move more than the payload."""
        return (phase == "load" and self.case.loads[0].needed_bytes) or self.case.payload_bytes

    def rate(self, phase: str) -> float:
        return self.moved_bytes(phase) / self.seconds(phase)

    @property
    def longer_s(self) -> float:
        return max(map(self.seconds, PHASES))

    @property
    def pace(self) -> float:
        """The payload that the slower phase gets through in a second."""
        return self.case.payload_bytes / self.longer_s


def ratio_of(above: Sequence[Trial], below: Sequence[Trial], phase: str) -> Ratio | None:
    if not (above and below):
        return None
    return Pairing.of(*([each.rate(phase) for each in side] for side in (above, below))).ratio


def mean_rate(trials: Sequence[Trial], phase: str) -> float:
    return statistics.geometric_mean(each.rate(phase) for each in trials)


class Lab:
    def __init__(self, runner: Runner, clock: Clock, experiments: Experiments) -> None:
        self._runner, self.clock, self.experiments = runner, clock, experiments
        self.phase_s = min(max(clock.limit_s / _PHASES_IN_A_LIMIT, _SHORTEST_S), _LONGEST_S)
        """How long a trial's save, or its load, is meant to take."""
        self.longest_s = max(clock.limit_s / _LONGEST_PHASES_IN_A_LIMIT, 1.5 * self.phase_s)
        """How long it may take, where a smaller trial would not be fair."""
        self.costs: list[float] = []
        """The share of the time limit that each trial took."""
        start = experiments.start
        self._folder = runner.open_target(start)
        self.in_order, mount = self._folder.store.in_order, self._folder.store.file_system
        self.is_on_own_disk = bool(mount and mount.kind.is_local)
        self._reserve_clean_up()
        self._writable_bytes = math.inf
        self.hosts = runner.fleet.hosts_of(start.config.ranks)
        self.most_bytes = self._most_bytes()

    def tell(self, message: str) -> None:
        self.clock.shown.event(message)

    def limit_leftovers(self, *, is_allowed: bool) -> None:
        """Say that the target keeps what the trials write, and bound that unless it is allowed."""
        bound = ""
        if not is_allowed:
            self._writable_bytes = MOST_UNASKED_BYTES
            bound = f"; they end at {format_size(MOST_UNASKED_BYTES)} without --allow-leftovers"
        self.clock.notice(
            f"all that the trials write stays in {self._folder.target.shown}, and is billed, as "
            f"{self._folder.keeps_deleted}{bound}"
        )

    def has_time_for(self, trials: int, until: float = 1.0) -> bool:
        """Tell whether so many more trials would end before this share of the time limit."""
        end = self.clock.spent + trials * statistics.fmean(self.costs[-6:] or [0])
        return end < until * self.clock.usable

    def forget_trials(self) -> None:
        """Take the trials so far out of the result."""
        self._runner.result.cases.clear()

    def is_on_one_host(self, ranks: int) -> bool:
        return len(set(self._runner.fleet.hosts_of(ranks))) == 1

    def measure(self, plan: CasePlan, *, pace: float = 0, keep: bool = False) -> Trial:
        """Run a trial. Data that is through at once at that `pace` is moved several times.

        With `keep` its case stays in the result, and gains a round with each trial.
        """
        if self.clock.is_up:
            raise OutOfTime
        before = self.clock.spent
        plan, cases = self._scheduled(plan, pace), self._runner.result.cases
        self._runner.admit(plan)
        self._writable_bytes -= StayingData([plan], rounds=1).size_bytes
        if self._writable_bytes < 0:
            raise OutOfTime
        earlier = {case.id: case for case in cases}.get(plan.id)
        whole = earlier and structs.replace(earlier, saves=earlier.saves[:], loads=earlier.loads[:])
        case = self._runner.measure(plan)
        was_up = self.clock.is_up
        self.costs.append(self.clock.spent - before)
        self._reserve_clean_up()
        if case.exit_code == DataError.exit_code:
            raise DataError(case.error)
        if case.status != "ok" or not keep:
            index = cases.index(case)
            cases[index : index + 1] = [whole] if whole else []
        if case.status != "ok":
            raise OutOfTime if was_up else TrialFailed(case)
        number = case.saves[-1].round
        own: dict[str, Any] = {
            field: [each for each in getattr(case, field) if each.round == number]
            for field in ("saves", "loads")
        }
        return Trial(structs.replace(case, **own))

    def _reserve_clean_up(self) -> None:
        share = _CLEAN_UP_FACTOR * self._folder.longest_wait_s / self.clock.limit_s
        self.clock.for_clean_up = min(share, _MOST_FOR_CLEAN_UP)

    def _scheduled(self, plan: CasePlan, pace: float) -> CasePlan:
        config, fitting = plan.config, int(self.phase_s * pace / max(plan.work.payload_bytes(), 1))
        iterations = min(max(fitting, 1), _MOST_ITERATIONS)
        config = replace(config, iterations=iterations, warmup=int(not is_plain(config)))
        return replace(plan, config=config)

    def _most_bytes(self) -> float:
        """Find the largest payload of a trial: one that is quick to make, and that fits."""
        experiments = self.experiments
        size_bytes = experiments.ranks * max(_MADE_BYTES_PER_S * self.phase_s, _LEAST_CAP_BYTES)
        while True:
            try:
                self._runner.admit(self._scheduled(experiments.own("start", {}, size_bytes), 0))
                return size_bytes
            except UsageError:
                if (size_bytes := size_bytes / 4) < experiments.ranks * MIB:
                    raise
