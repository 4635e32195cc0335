"""The one rule by which a diagnosis confirms a gain: fresh, interleaved rounds."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from ckptbench.analysis.comparison.rounds import in_turn
from ckptbench.analysis.schema import Ratio
from ckptbench.commands.diagnose.lab import Lab

T = TypeVar("T")

RESERVED_ROUNDS = 2
"""A search leaves time for these."""
_LEAST_LOWER_BOUND = 1.03
_SPARE_TIME = 1.02


def confirming_rounds(lab: Lab, sides: Sequence[T], most: int) -> Iterator[Sequence[T]]:
    """Yield the sides in the order of each round, for as many rounds as there is time for."""
    for index in range(most):
        if index >= RESERVED_ROUNDS and not lab.has_time_for(len(sides), _SPARE_TIME):
            return
        yield in_turn(list(sides), index)


def is_confirmed(gain: Ratio, least: float) -> bool:
    """It is worth reporting, and its whole 95% confidence interval lies clearly above 1."""
    return gain.value >= least and gain.low > _LEAST_LOWER_BOUND
