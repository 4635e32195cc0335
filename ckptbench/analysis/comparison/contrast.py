"""By how much one case is ahead of another, and whether noise could account for that."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ckptbench.analysis import student
from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.comparison.noise import robust_stdev
from ckptbench.analysis.comparison.rounds import paired_costs
from ckptbench.analysis.comparison.totals import totals_if_spiky
from ckptbench.analysis.figures.metrics import Metric

LEAST_LEAD = 1.2
"""Runs differ by more than their iterations show, so without repeats no smaller lead counts."""

_LEAST_LEAD_IN_ROUNDS = 1.05
"""Cases measured in turns share their drift, so a lead of 5% is enough."""
_DRIFT_IN_ROUNDS = math.log(_LEAST_LEAD_IN_ROUNDS) / math.log(LEAST_LEAD)
# The standard error of a median, over that of a mean.
_MEDIAN_ERROR = math.sqrt(math.pi / 2)


class Contrast(NamedTuple):
    gain: float
    """The log of the other's cost over this one's."""
    error: float
    """The standard error of `gain`."""
    freedom: float
    drift: float
    """The share of the drift between runs that `error` leaves out: 1 for all, 0 for none."""
    above_floor: bool
    by_total: bool = False
    """The gain is that of the total times, since one side has spikes that its median hides."""

    def noise(self, tries: int = 1) -> float:
        """Give half the width of the gain's 95% interval.

        `tries` is the number of contrasts among which this one may stand out by chance.
        """
        return student.critical(0.025 / tries, round(self.freedom, 1)) * self.error

    def is_clear(self, least: float = LEAST_LEAD, tries: int = 1) -> bool:
        least_gain = max(self.noise(tries), self.drift * math.log(least))
        return self.above_floor and self.gain > least_gain


def contrast(metric: Metric, own: Sequence[CaseRun], other: Sequence[CaseRun]) -> Contrast:
    """Contrast the runs of two cases. Where payloads differ, costs count by the byte."""
    cases = own[0].case, other[0].case
    costs = [[metric.cost(run.case) or 0 for run in side] for side in (own, other)]
    cost, others_cost = map(statistics.geometric_mean, costs)
    size_ratio = 1.0
    if metric.per_byte:
        size_ratio = max(cases[0].payload_bytes, 1) / max(cases[1].payload_bytes, 1)
    others_cost *= size_ratio
    gain = math.log(others_cost / cost)
    above_floor = abs(others_cost - cost) > max(map(metric.floor_in, cases))
    if len(own) > 1 and len(other) > 1:
        logs = [list(map(math.log, side)) for side in costs]
        error = math.sqrt(sum(statistics.variance(side) / len(side) for side in logs))
        return Contrast(gain, error, len(own) + len(other) - 2, 0, above_floor)
    if pairing := paired_costs(metric, other, own):
        gain = pairing.mean + math.log(size_ratio)
        return Contrast(gain, pairing.error, pairing.freedom, _DRIFT_IN_ROUNDS, above_floor)
    logs = [[math.log(sample) for sample in metric.samples(case)] for case in cases]
    spread, freedom = robust_stdev(logs)
    error = _MEDIAN_ERROR * spread * math.sqrt(sum(1 / len(side) for side in logs))
    return Contrast(gain, error, freedom, 1, above_floor)


def contrast_with_totals(
    metric: Metric, own: Sequence[CaseRun], other: Sequence[CaseRun]
) -> Contrast:
    """Contrast the medians, or the total times where those tell of spikes that the medians hide."""
    medians = contrast(metric, own, other)
    for sign, spiky, calm in ((1, other, own), (-1, own, other)):
        totals = totals_if_spiky(metric, spiky, calm)
        is_behind_anyway = medians._replace(gain=sign * medians.gain).is_clear()
        if totals and totals.ratio > 1 and not is_behind_anyway:
            # The spikes have stood out from the noise, so only the least lead is left to pass.
            gain = sign * math.log(totals.ratio)
            return Contrast(gain, 0, medians.freedom, 1, above_floor=True, by_total=True)
    return medians


def together(contrasts: Sequence[Contrast]) -> Contrast:
    """Average the contrasts of one pair of values, over the other settings."""
    return Contrast(
        gain=statistics.fmean(each.gain for each in contrasts),
        error=math.hypot(*(each.error for each in contrasts)) / len(contrasts),
        freedom=sum(each.freedom for each in contrasts),
        drift=max(each.drift for each in contrasts),
        above_floor=any(each.above_floor for each in contrasts),
        by_total=any(each.by_total for each in contrasts),
    )
