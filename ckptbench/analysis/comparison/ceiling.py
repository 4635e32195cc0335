"""How much of what its storage can do each framework gets."""

import statistics
from collections.abc import Sequence

from msgspec import Struct

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.comparison.axes import stores_of
from ckptbench.analysis.comparison.conclusions import split_off_the_ceiling


class CeilingShare(Struct, kw_only=True):
    engine: str
    store: str
    save: float | None
    load: float | None
    """Its best rate over the ceiling's best, on the same store with the same work and ranks."""


def ceiling_shares(groups: Sequence[Sequence[CaseRun]]) -> list[CeilingShare]:
    frameworks, ceilings = split_off_the_ceiling(groups)
    ceilings = [group for group in ceilings if group[0].case.config.is_a_ceiling]
    ordered = [*frameworks, *ceilings]
    stores = dict(zip(map(id, ordered), stores_of([group[0] for group in ordered]), strict=True))

    def work_of(group: Sequence[CaseRun]) -> tuple[object, ...]:
        config = group[0].case.config
        return stores[id(group)], config.workload, config.ranks, config.scale

    shares: dict[tuple[str, str], CeilingShare] = {}
    for group in frameworks:
        if alike := [each for each in ceilings if work_of(each) == work_of(group)]:
            engine, store = group[0].case.config.engine, stores[id(group)]
            share = shares.setdefault(
                (engine, store), CeilingShare(engine=engine, store=store, save=None, load=None)
            )
            for phase in ("save", "load"):
                own, best = _rate(group, phase), max(_rate(each, phase) for each in alike)
                if own and best:
                    setattr(share, phase, max(own / best, getattr(share, phase) or 0))
    return list(shares.values())


def _rate(group: Sequence[CaseRun], phase: str) -> float:
    return float(statistics.median(getattr(r.case.summary, f"{phase}_mb_s") or 0 for r in group))
