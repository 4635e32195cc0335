"""Tell what a save did to the steps around it from the way in which steps vary by themselves."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ckptbench.analysis import student

_CHANCE_OF_ONE, _CHANCE_OF_ALL = 0.0005, 0.005
_MOST_DEVIATIONS = 8.0
"""Student's t asks for hundreds of deviations where only two or three usual steps were seen."""
_OVER_THE_EXTREME = 2
_TRIMMED_SHARE = 0.01
_ASSUMED_SHARE = 0.1
"""With a single usual step, steps are taken to vary by this much of it."""


class Excess(NamedTuple):
    """By how much the steps around a save took longer than usual ones plus the save's stall."""

    own_step_s: float
    total_s: float
    steps: int


NO_EXCESS = Excess(0.0, 0.0, 0)


class Noise:
    def __init__(self, deviations_s: Sequence[float], usual_s: float) -> None:
        """Take by how much each step with no save differed from the median of its neighbours."""
        trimmed = int(_TRIMMED_SHARE * len(deviations_s))
        kept = sorted(deviations_s)[trimmed : len(deviations_s) - trimmed] or [0.0]
        self._count, self._mean_s = len(kept), statistics.fmean(kept)
        self._spread_s = statistics.stdev(kept) if len(kept) > 1 else _ASSUMED_SHARE * usual_s
        self._lowest_s, self._highest_s = kept[0], kept[-1]

    def stands_out(self, excess_s: float, steps: int = 1) -> bool:
        """The extremes count too, since a few long batches make a tail that no spread describes."""
        if _OVER_THE_EXTREME * self._lowest_s <= excess_s <= _OVER_THE_EXTREME * self._highest_s:
            return False
        return abs(excess_s - steps * self._mean_s) > self._margin_s(steps, _CHANCE_OF_ONE)

    def charged(self, excesses: Sequence[Excess]) -> list[Excess]:
        """Keep each excess that stands out. The others get their mean, if that stands out."""
        are_clear = [self.stands_out(each.total_s, each.steps) for each in excesses]
        unclear = [each for each, is_clear in zip(excesses, are_clear, strict=True) if not is_clear]
        shared = self._shared(unclear)
        return [
            each if is_clear else shared for each, is_clear in zip(excesses, are_clear, strict=True)
        ]

    def _shared(self, excesses: Sequence[Excess]) -> Excess:
        steps, count = sum(each.steps for each in excesses), len(excesses)
        total_s = sum(each.total_s for each in excesses) - steps * self._mean_s
        if count < 2 or abs(total_s) <= self._margin_s(steps, _CHANCE_OF_ALL):
            return NO_EXCESS
        own_step_s = statistics.fmean(each.own_step_s for each in excesses) - self._mean_s
        return Excess(own_step_s, total_s / count, steps // count)

    def _margin_s(self, steps: int, chance: float) -> float:
        """Bound the sum of some steps' deviations, with the doubt about the usual step itself."""
        deviations = min(student.critical(chance, max(self._count - 1, 1)), _MOST_DEVIATIONS)
        return deviations * self._spread_s * math.sqrt(steps + steps**2 / self._count)
