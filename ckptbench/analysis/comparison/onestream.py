"""Which store is ahead with one request at a time."""

import math
import statistics
from collections.abc import Sequence

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.comparison.identity import Setting
from ckptbench.analysis.schema import OneStream

_LEAST_LEAD = 1.3
"""The trial is brief, so it takes a larger lead than a case does."""
_PHASES = {"save_s": "save", "load_s": "load"}


def one_stream_lead(
    stores: Sequence[Setting], groups: Sequence[Sequence[CaseRun]], metric: str
) -> tuple[Setting, float | None]:
    """Give the clear winner, if any, and the best rate over the next. Each group has its store."""
    trials: dict[Setting, list[OneStream]] = {}
    for store, group in zip(stores, groups, strict=True):
        measured = [run.case.one_stream for run in group if run.case.one_stream]
        trials.setdefault(store, []).extend(measured)
    if metric not in _PHASES or len(trials) < 2 or not all(trials.values()):
        return None, None

    def median(store: Setting, figure: str) -> float:
        values: list[float] = [getattr(t, f"{_PHASES[metric]}_{figure}") for t in trials[store]]
        return statistics.median(values)

    best, second, *_ = sorted(trials, key=lambda store: median(store, "mb_s"), reverse=True)
    ratio = median(best, "mb_s") / median(second, "mb_s")
    # The lead must hold for a slow sample of the winner beside a fast one of the next.
    spread = math.sqrt(median(best, "spread") * median(second, "spread"))
    return (best if ratio >= _LEAST_LEAD * spread else None), ratio
