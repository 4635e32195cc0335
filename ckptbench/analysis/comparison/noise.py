"""The standard deviation of log times, when there are too few of them to tell it alone."""

import math
import statistics
from collections.abc import Sequence

UNKNOWN_STDEV = 0.2
"""It is assumed where there is a single observation."""
_PRIOR_STDEV = 0.05
_PRIOR_FREEDOM = 3
_STDEV_PER_DEVIATION = 1.4826


def pooled_with_prior(stdev: float, freedom: float) -> tuple[float, float]:
    """Pool an estimate with the usual noise. Returns the new one, and its degrees of freedom.

    The prior raises the estimate of a few calm samples, and never lowers that of noisy ones.
    """
    squares = freedom * stdev**2 + _PRIOR_FREEDOM * _PRIOR_STDEV**2
    total_freedom = freedom + _PRIOR_FREEDOM
    return max(math.sqrt(squares / total_freedom), stdev), total_freedom


def robust_stdev(sides: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Estimate one sample's standard deviation by the median absolute deviation."""
    deviations = [
        deviation
        for side in sides
        for deviation in sorted(abs(value - statistics.median(side)) for value in side)[1:]
    ]
    if not deviations:
        return UNKNOWN_STDEV, 30
    stdev = _STDEV_PER_DEVIATION * statistics.median(deviations)
    return pooled_with_prior(stdev, freedom=len(deviations) / 2)
