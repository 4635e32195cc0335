"""Run one trial after another on the runner, against the clock."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from ckptbench.analysis.comparison.rounds import Pairing
from ckptbench.analysis.schema import Case, Ratio, Result
from ckptbench.commands.diagnose.experiments import Experiments, is_plain
from ckptbench.errors import CkptbenchError, DataError, UsageError
from ckptbench.planning.cases import CasePlan
from ckptbench.planning.climbing import PHASES
from ckptbench.planning.retained_deletes import MOST_UNASKED_BYTES, StayingData
from ckptbench.runner.observer import Observer, Progress
from ckptbench.runner.runner import Runner
from ckptbench.units import MIB, format_size

# A diagnosis is about 50 trials, each with a save, a load and its set-up.
_PHASES_IN_A_LIMIT = 120
_SHORTEST_PHASE_S, _LONGEST_PHASE_S = 0.5, 5.0
_LONGEST_PHASES_IN_A_LIMIT = 40
_MOST_ITERATIONS = 5
# The time of the next trial is estimated as the mean of this many before it.
_RECENT_TRIALS = 6
# Making a rank's data takes longer than moving it to fast storage, so it bounds a trial's size.
_MADE_BYTES_PER_S, _LEAST_CAP_BYTES = 512 * MIB, 256 * MIB
# The clean-up is given this many times the longest that one has taken so far.
_CLEAN_UP_FACTOR = 2
_MOST_CLEAN_UP_SHARE = 0.3
# Left data is billed, so a clean-up that is still going gets this much longer.
_OVERTIME_S = 10


class OutOfTime(CkptbenchError):
    """The time limit has come. What was measured until then stands."""


class TrialFailed(CkptbenchError):
    """A trial failed for another reason than the time limit or wrong data."""

    def __init__(self, case: Case) -> None:
        super().__init__(case.error)
        self.exit_code = case.exit_code


class Clock(Observer):
    """Tracks the time limit, and ends the running trial when the time is up.

    It passes notices and results on to the `shown` observer, but not the progress of trials.
    """

    def __init__(
        self, shown: Observer, limit_s: float, now_s: Callable[[], float] = time.monotonic
    ) -> None:
        self.shown, self.limit_s = shown, limit_s
        self._now_s, self._start_s = now_s, now_s()
        self.last_moment_s = self._start_s + limit_s + _OVERTIME_S
        """On the monotonic clock, when even the clean-up is given up."""
        self.clean_up_share = self.last_check_share = 0.0
        """The shares of the time limit that no other trial may take."""

    @property
    def is_up(self) -> bool:
        return self.spent_share > self.usable_share

    @property
    def usable_share(self) -> float:
        """The share of the time limit that is not reserved."""
        return 1 - self.clean_up_share - self.last_check_share

    @property
    def spent_share(self) -> float:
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
class TrialResult:
    """What one trial measured. Its case holds the saves and loads of this trial alone."""

    case: Case

    def seconds(self, phase: str) -> float:
        """Give the median time of the saves or of the loads."""
        samples = self.case.measured_saves if phase == "save" else self.case.loads
        return float(statistics.median(getattr(each, f"{phase}_s") for each in samples))

    def moved_bytes(self, phase: str) -> int:
        """Each rank loads its own copy of a replica, so a load may move more than the payload."""
        if phase == "load":
            return self.case.loads[0].needed_bytes or self.case.payload_bytes
        return self.case.payload_bytes

    def rate(self, phase: str) -> float:
        return self.moved_bytes(phase) / self.seconds(phase)

    @property
    def longer_s(self) -> float:
        """The time of the slower phase."""
        return max(map(self.seconds, PHASES))

    @property
    def payload_rate(self) -> float:
        """The bytes of payload that the slower phase gets through in a second."""
        return self.case.payload_bytes / self.longer_s


def ratio_of(
    above: Sequence[TrialResult], below: Sequence[TrialResult], phase: str
) -> Ratio | None:
    """Divide the rates round by round, and give the geometric mean with its 95% interval."""
    if not (above and below):
        return None
    above_rates = [trial.rate(phase) for trial in above]
    below_rates = [trial.rate(phase) for trial in below]
    return Pairing.of(above_rates, below_rates).ratio


def mean_rate(trials: Sequence[TrialResult], phase: str) -> float:
    return statistics.geometric_mean(each.rate(phase) for each in trials)


class Lab:
    """Runs trials, and knows how much time and data the next one may take."""

    def __init__(self, runner: Runner, clock: Clock, experiments: Experiments) -> None:
        self._runner, self.clock, self.experiments = runner, clock, experiments
        self.phase_s = min(
            max(clock.limit_s / _PHASES_IN_A_LIMIT, _SHORTEST_PHASE_S), _LONGEST_PHASE_S
        )
        """How long a trial's save, or its load, is meant to take."""
        self.longest_s = max(clock.limit_s / _LONGEST_PHASES_IN_A_LIMIT, 1.5 * self.phase_s)
        """How long it may take, where a smaller trial would not be fair."""
        self.trial_shares: list[float] = []
        """The share of the time limit that each trial took."""
        start = experiments.start
        self._folder = runner.open_target(start)
        self.in_order = self._folder.store.in_order
        mount = self._folder.store.file_system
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
        end = self.clock.spent_share + trials * statistics.fmean(
            self.trial_shares[-_RECENT_TRIALS:] or [0]
        )
        return end < until * self.clock.usable_share

    def forget_trials(self) -> None:
        """Take the trials so far out of the result."""
        self._runner.result.cases.clear()

    def is_on_one_host(self, ranks: int) -> bool:
        return len(set(self._runner.fleet.hosts_of(ranks))) == 1

    def measure(
        self, plan: CasePlan, *, expected_rate: float = 0, keep: bool = False
    ) -> TrialResult:
        """Run a trial. A payload that takes little time at `expected_rate` is moved repeatedly.

        With `keep` its case stays in the result, and gains a round with each trial.
        """
        if self.clock.is_up:
            raise OutOfTime
        before = self.clock.spent_share
        plan, cases = self._scheduled(plan, expected_rate), self._runner.result.cases
        self._runner.admit(plan)
        self._writable_bytes -= StayingData([plan], rounds=1).size_bytes
        if self._writable_bytes < 0:
            raise OutOfTime
        earlier = _copy_of(plan.id, cases)
        case = self._runner.measure(plan)
        was_up = self.clock.is_up
        self.trial_shares.append(self.clock.spent_share - before)
        self._reserve_clean_up()
        if case.exit_code == DataError.exit_code:
            raise DataError(case.error)
        if case.status != "ok" or not keep:
            # Put the result back as it was before this trial.
            if earlier:
                cases[cases.index(case)] = earlier
            else:
                cases.remove(case)
        if case.status == "ok":
            return TrialResult(_last_round(case))
        if was_up:
            raise OutOfTime
        raise TrialFailed(case)

    def _reserve_clean_up(self) -> None:
        share = _CLEAN_UP_FACTOR * self._folder.longest_wait_s / self.clock.limit_s
        self.clock.clean_up_share = min(share, _MOST_CLEAN_UP_SHARE)

    def _scheduled(self, plan: CasePlan, expected_rate: float) -> CasePlan:
        """Give a plan as many iterations as fill a phase, and an engine or strategy a warm-up."""
        config = plan.config
        fitting = int(self.phase_s * expected_rate / max(plan.work.payload_bytes(), 1))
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
                size_bytes /= 4
                if size_bytes < experiments.ranks * MIB:
                    raise


def _copy_of(case_id: str, cases: Sequence[Case]) -> Case | None:
    """Copy the case with this id, so that the copy gets none of its later saves and loads."""
    for case in cases:
        if case.id == case_id:
            return structs.replace(case, saves=case.saves[:], loads=case.loads[:])
    return None


def _last_round(case: Case) -> Case:
    """Copy a case with only the saves and loads of its last round."""
    number = case.saves[-1].round
    saves = [save for save in case.saves if save.round == number]
    loads = [load for load in case.loads if load.round == number]
    return structs.replace(case, saves=saves, loads=loads)
