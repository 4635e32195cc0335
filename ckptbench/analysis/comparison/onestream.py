"""Which store is ahead with one request at a time."""

import statistics
from collections.abc import Sequence

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.comparison.identity import Setting

_LEAST_LEAD = 1.3
"""The trial is brief, so it takes a larger lead than a case does."""
_RATES = {"save_s": "save_mb_s", "load_s": "load_mb_s"}


def one_stream_lead(
    stores: Sequence[Setting], groups: Sequence[Sequence[CaseRun]], metric: str
) -> tuple[Setting, float | None]:
    """Give the clear leader, if any, and the best rate over the next. Each group has its store."""
    rates: dict[Setting, list[float]] = {}
    for store, group in zip(stores, groups, strict=True):
        measured = (run.case.one_stream for run in group if run.case.one_stream)
        if metric in _RATES:
            rates.setdefault(store, []).extend(getattr(each, _RATES[metric]) for each in measured)
    if len(rates) < 2 or not all(rates.values()):
        return None, None
    medians = {store: statistics.median(own) for store, own in rates.items()}
    best, second, *_ = sorted(medians, key=medians.__getitem__, reverse=True)
    ratio = medians[best] / medians[second]
    return (best if ratio >= _LEAST_LEAD else None), ratio
