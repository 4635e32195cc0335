"""Find a slowdown that medians hide: a few slow saves or loads that add much to the total time."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.comparison.noise import robust_stdev
from ckptbench.analysis.figures.metrics import Metric

# An unchanged run on shared storage has a sample of twice its median now and then.
_USUAL_OUTLIER = 2.0
# Where log times spread more than this, outliers reach further, by this many standard deviations.
_CALM_STDEV, _REACH = 0.15, 12
# By how much one spike, and the excess of many slow samples, must be beyond those outliers.
_SPIKE_MARGIN, _SKEW_MARGIN = 1.5, 1.25
# A pause of the scheduler or of a garbage collector adds less than this to a run.
_LEAST_EXCESS_S = 0.5


class Totals(NamedTuple):
    """The mean time of a sample on each side, which compares runs of any length."""

    own_s: float
    reference_s: float

    @property
    def ratio(self) -> float:
        return self.own_s / self.reference_s


def totals_if_spiky(
    metric: Metric, own: Sequence[CaseRun], reference: Sequence[CaseRun]
) -> Totals | None:
    """Give both sides' mean times, if one of `own` has slow samples that noise does not explain.

    Where payloads differ, the reference's times are scaled to the payload of `own`.
    """
    if not metric.phase or any(run.case.job for run in (*own, *reference)):
        return None  # A recorded job's checkpoints may differ, and its stalls are means already.
    size_bytes = own[0].case.payload_bytes
    runs, others = (_samples(metric, side, size_bytes) for side in (own, reference))
    if not (runs and others and any(_has_spikes(times, others) for times in runs)):
        return None
    return Totals(*(statistics.fmean(map(statistics.fmean, side)) for side in (runs, others)))


def _samples(metric: Metric, runs: Sequence[CaseRun], size_bytes: int) -> list[list[float]]:
    scaled = []
    for case in (run.lasting.case for run in runs):
        factor = max(size_bytes, 1) / max(case.payload_bytes, 1) if metric.per_byte else 1
        scaled.append([factor * seconds for seconds in metric.samples(case)])
    return [times for times in scaled if times]


def _has_spikes(times: Sequence[float], others: Sequence[Sequence[float]]) -> bool:
    """Tell whether one sample is far slower than noise makes any, or too many are slow."""
    if sum(times) - len(times) * statistics.median(times) < _LEAST_EXCESS_S:
        return False
    stdev, _ = robust_stdev([list(map(math.log, run)) for run in (times, *others)])
    outlier = _USUAL_OUTLIER * math.exp(_REACH * min(max(stdev - _CALM_STDEV, 0), 1))
    usual_s = statistics.median(map(statistics.median, others))
    slowest_s = max(outlier * usual_s, *map(max, others))
    usual_skew = max(statistics.median(map(_skew, others)), 1)
    # Among n samples, up to √n ordinary outliers are put down to chance.
    by_chance = 1 + _SKEW_MARGIN * (outlier - 1) / math.sqrt(len(times))
    return max(times) > _SPIKE_MARGIN * slowest_s or _skew(times) > by_chance * usual_skew


def _skew(times: Sequence[float]) -> float:
    return statistics.fmean(times) / statistics.median(times)
