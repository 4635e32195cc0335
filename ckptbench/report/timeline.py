"""What each rank of a case was doing, and when."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ckptbench.analysis.schema import Case, RankSample


class Phase(NamedTuple):
    rank: int
    kind: str
    step: int
    start_s: float
    duration_s: float

    @property
    def in_trainer(self) -> bool:
        return self.kind in ("stall", "load")


def steps(case: Case) -> Iterator[Phase]:
    """Yield a recorded job's steps. In a long job each stands for several."""
    for before, point in pairwise(case.job.timeline if case.job else []):
        if point.step > before.step:
            yield Phase(0, "step", point.step, before.end_s, max(point.end_s - before.end_s, 0))


def phases(case: Case) -> Iterator[Phase]:
    for save in case.saves:
        for part in save.ranks:
            own_s = part.stall_s - part.backpressure_s
            yield _phase(part, "warm-up" if save.warmup else "save", save.step, part.done_s)
            yield _phase(part, "stall", save.step, own_s)
            if part.backpressure_s:
                # A job waits before its save. A run counts the wait with the save that caused it.
                start_s = part.start_s - part.backpressure_s
                if not case.job:
                    start_s = part.start_s + max(save.durable_s - part.backpressure_s, own_s)
                yield Phase(part.rank, "stall", save.step, start_s, part.backpressure_s)
    for load in case.loads:
        for reader in load.ranks:
            yield _phase(reader, "load", load.step, reader.done_s)


def _phase(part: RankSample, kind: str, step: int, duration_s: float) -> Phase:
    return Phase(part.rank, kind, step, part.start_s, max(duration_s, 0))
