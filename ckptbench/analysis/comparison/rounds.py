"""Measurements in turns: their order, and ratios from which drift cancels out."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from ckptbench.analysis import student
from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.comparison.noise import UNKNOWN_STDEV, pooled_with_prior
from ckptbench.analysis.figures.metrics import Metric
from ckptbench.analysis.schema import Ratio

T = TypeVar("T")


def in_turn(contenders: Sequence[T], round_index: int) -> Sequence[T]:
    """Reverse every other round (A B, B A), so that a steady drift favours none."""
    return contenders[::-1] if round_index % 2 else contenders


class Pairing(NamedTuple):
    """The mean log of the ratios within rounds, with its standard error."""

    mean: float
    error: float
    freedom: float

    @classmethod
    def of(cls, above: Sequence[float], below: Sequence[float]) -> "Pairing":
        """Pair two sides' costs. A round that only one side finished is left out."""
        logs = [math.log(one / other) for one, other in zip(above, below, strict=False)]
        own_stdev = statistics.stdev(logs) if len(logs) > 1 else UNKNOWN_STDEV
        stdev, freedom = pooled_with_prior(own_stdev, len(logs) - 1)
        return cls(statistics.fmean(logs), stdev / math.sqrt(len(logs)), freedom)

    @property
    def ratio(self) -> Ratio:
        span = min(student.critical(0.025, self.freedom) * self.error, 50)
        value, low, high = (math.exp(self.mean + side * span) for side in (0, -1, 1))
        return Ratio(value=value, low=low, high=high)


def paired_costs(
    metric: Metric, above: Sequence[CaseRun], below: Sequence[CaseRun]
) -> Pairing | None:
    """Divide two cases' costs round by round, if one run measured them in turns."""
    if len(above) > 1 or len(below) > 1 or above[0].result is not below[0].result:
        return None
    costs = [metric.cost_by_round(side[0].case) for side in (above, below)]
    if len(shared := sorted(costs[0].keys() & costs[1].keys())) < 2:
        return None
    return Pairing.of(*([side[number] for number in shared] for side in costs))
