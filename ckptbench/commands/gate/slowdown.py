"""Tell a slowdown from noise. Iterations share their run's luck, so a run is one observation."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from ckptbench.analysis import student
from ckptbench.analysis.comparison.totals import Totals
from ckptbench.analysis.figures.metrics import Metric
from ckptbench.analysis.schema import Case
from ckptbench.commands.gate.rules import Rules
from ckptbench.commands.gate.verdicts import Against, Check, Verdict

ALPHA = 0.05
MIN_RUNS = 5
MAX_RUNS = 20
DRIFT = 0.03
"""Storage may differ by this much from its history, however steady that was."""
# With more, the tests' simulation would miss over one in ten slowdowns of 30%.
_WANDERING, _BY_CHANCE = 3, 0.1
_ROUNDING = 1 + 1e-9


@dataclass(frozen=True)
class Trial:
    """One metric of one case: its cost in each baseline run, and in each candidate run."""

    case: Case
    metric: Metric
    against: Against
    before: Sequence[float]
    after: Sequence[float]
    totals: Totals | None = None
    """Set if a candidate has slow samples that noise does not explain."""
    label: str | None = None

    @property
    def testable(self) -> bool:
        return self.against == "history" and len(self.before) >= MIN_RUNS

    @property
    def freedom(self) -> int:
        return len(self.before) + len(self.after) - 2

    @cached_property
    def error(self) -> float:
        """The standard error of the difference of mean logs, with room for the storage's drift.

        If each run resembles the one before, the history has yet to show how far they wander.
        """
        squares = 0.0
        for costs in (self.before, self.after):
            center = math.log(statistics.geometric_mean(costs))
            squares += sum((math.log(cost) - center) ** 2 for cost in costs)
        weight = 1 / len(self.before) + 1 / len(self.after)
        wandering = 1 + _WANDERING * max(_autocorrelation(self.before) - _BY_CHANCE, 0)
        return math.sqrt(squares / self.freedom * weight * wandering + DRIFT**2)

    @cached_property
    def p_value(self) -> float:
        """One-sided: the chance that noise alone makes it this much slower."""
        ratio = statistics.geometric_mean(self.after) / statistics.geometric_mean(self.before)
        return student.tail(math.log(ratio) / self.error, self.freedom)


def _autocorrelation(costs: Sequence[float]) -> float:
    center = math.log(statistics.geometric_mean(costs))
    deviations = [math.log(cost) - center for cost in costs]
    squares = sum(each**2 for each in deviations)
    return sum(a * b for a, b in pairwise(deviations)) / squares if squares > 1e-12 else 0.0


def judge_trials(trials: Sequence[Trial], rules: Rules) -> list[Check]:
    tested = {index: trial for index, trial in enumerate(trials) if trial.testable}
    slower = _holm({index: trial.p_value for index, trial in tested.items()})
    faster = _holm({index: 1 - trial.p_value for index, trial in tested.items()})
    checks = []
    for index, trial in enumerate(trials):
        check = _by_threshold(trial, rules.threshold)
        if index in tested:
            check = _by_test(trial, rules.min_effect, len(tested), index in slower | faster)
        if index in tested and rules.backstop is not None:
            fixed = _by_threshold(trial, rules.backstop)
            if fixed.verdict == "regression" and check.verdict != "regression":
                check, fixed = fixed, check
            check.detectable = min(check.detectable or 0, fixed.detectable or 0)
        if check.verdict != "regression":
            check = _failed_by_total(trial, rules) or check
        checks.append(check)
    return checks


def _failed_by_total(trial: Trial, rules: Rules) -> Check | None:
    """Hold the total time to the fixed threshold. Spikes are too rare for a t-test."""
    if not trial.totals:
        return None
    limit = max(rules.threshold, rules.min_effect) if trial.testable else rules.threshold
    limit = min(limit, math.inf if rules.backstop is None else rules.backstop)
    after, before = trial.totals
    if _direction(trial, before, after, limit) != "regression":
        return None
    check = _check(trial, before, after, "regression", limit)
    check.rule = "total"
    return check


def _holm(p_values: dict[int, float]) -> set[int]:
    significant: set[int] = set()
    for key in sorted(p_values, key=p_values.__getitem__):
        if p_values[key] > ALPHA / (len(p_values) - len(significant)):
            break
        significant.add(key)
    return significant


def _by_threshold(trial: Trial, threshold: float) -> Check:
    before, after = statistics.median(trial.before), statistics.median(trial.after)
    check = _check(trial, before, after, _direction(trial, before, after, threshold), threshold)
    check.rule = "threshold"
    return check


def _by_test(trial: Trial, min_effect: float, tests: int, significant: bool) -> Check:
    before, after = map(statistics.geometric_mean, (trial.before, trial.after))
    verdict = _direction(trial, before, after, min_effect)
    if not significant:
        verdict = "inconclusive" if verdict == "regression" else "pass"
    noise = math.expm1(student.critical(ALPHA / tests, trial.freedom) * trial.error)
    check = _check(trial, before, after, verdict, max(noise, min_effect))
    check.rule, check.p_value = "t-test", trial.p_value
    return check


def _direction(trial: Trial, before: float, after: float, margin: float) -> Verdict:
    if abs(after - before) <= trial.metric.floor_in(trial.case) * _ROUNDING:
        return "pass"
    factor = (1 + margin) * _ROUNDING
    if after > before * factor:
        return "regression"
    return "improved" if before > after * factor else "pass"


def _check(trial: Trial, before: float, after: float, verdict: Verdict, margin: float) -> Check:
    metric = trial.metric
    baseline, candidate = metric.value(before, trial.case), metric.value(after, trial.case)
    return Check(
        case=trial.case.id,
        label=trial.label,
        metric=metric.name,
        against=trial.against,
        verdict=verdict,
        baseline=baseline,
        candidate=candidate,
        change=candidate / baseline - 1 if baseline > 0 else None,
        detectable=max(margin, metric.floor_in(trial.case) / before),
        baseline_runs=len(trial.before),
        candidate_runs=len(trial.after),
    )
