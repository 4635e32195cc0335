"""Find a lasting fall in the rate, as when a cache fills or burst credit ends."""

import bisect
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from ckptbench.analysis import student
from ckptbench.analysis.schema import Case, Drop, Timed
from ckptbench.units import MB

_LEAST_BEFORE, _LEAST_AFTER = 2, 3
# A smaller fall is not reported, however sure it is.
_LEAST_FALL = 1.18
_FALSE_ALARMS = 0.004
_FLOOR_S = 0.005
# Within a save the rate is burstier, and small files at its end are slow by their nature.
_LEAST_SLICES, _LEAST_FALL_WITHIN, _LEAST_SHARE_WITHIN = 5, 1.4, 0.1


class _Stretch(NamedTuple):
    """A save or load, or a slice within one."""

    step: int
    at: datetime | None
    size_bytes: int
    seconds: float
    earlier_bytes: int


def find_drop(case: Case) -> Drop | None:
    whole, phase = list(_samples(case)), "save" if case.saves else "load"
    if (index := _split(whole, _LEAST_FALL, _LEAST_BEFORE, _LEAST_AFTER)) is not None:
        if whole[-1].seconds - whole[0].seconds > _FLOOR_S:
            return _describe(phase, whole, index, whole[0].at)
        return None
    within = list(_slices(case))
    if (index := _split(within, _LEAST_FALL_WITHIN, _LEAST_SLICES, _LEAST_SLICES)) is None:
        return None
    sizes = [sum(each.size_bytes for each in side) for side in (within[:index], within[index:])]
    if min(sizes) < _LEAST_SHARE_WITHIN * min(case.payload_bytes, sum(sizes)):
        return None
    return _describe(phase, within, index, whole[0].at)


def _samples(case: Case) -> Iterator[_Stretch]:
    times: list[tuple[Timed, float, bool]]
    times = [(save, save.durable_s, not save.warmup) for save in case.saves]
    samples = times or [(load, load.load_s, load.verified) for load in case.loads]
    for number, (sample, seconds, counts) in enumerate(samples):
        if counts and seconds > 0 and (size_bytes := case.payload_bytes):
            yield _Stretch(sample.step, sample.started_at, size_bytes, seconds, number * size_bytes)


def _slices(case: Case) -> Iterator[_Stretch]:
    """Yield the slices in which all ranks were writing, but for those at either end of a save."""
    starts = [piece.start_s for piece in case.series]
    earlier = [0, *itertools.accumulate(piece.written_bytes for piece in case.series)]
    for save in case.measured_saves:
        if not (case.started_at and save.started_at and save.ranks and starts):
            continue
        start_s = (save.started_at - case.started_at).total_seconds()
        end_s = start_s + min((r.done_s for r in save.ranks if r.payload_bytes), default=0)
        writing_s = start_s + max(rank.snapshot_s for rank in save.ranks)
        for index in range(bisect.bisect(starts, writing_s) + 1, bisect.bisect(starts, end_s) - 2):
            piece = case.series[index]
            at = save.started_at + timedelta(seconds=piece.start_s - start_s)
            size_bytes = max(piece.written_bytes, 1)
            yield _Stretch(save.step, at, size_bytes, piece.duration_s, earlier[index])


def _split(stretches: Sequence[_Stretch], fall: float, before: int, after: int) -> int | None:
    """Find the first of the slow stretches: the best split by a t-test, if it is a lasting one."""
    splits = range(before, len(stretches) - after + 1)
    if not splits:
        return None
    costs = [math.log(each.seconds / each.size_bytes) for each in stretches]
    count, mean = len(costs), statistics.fmean(costs)
    sums = [0.0, *itertools.accumulate(cost - mean for cost in costs)]
    index = max(splits, key=lambda n: -sums[n] / math.sqrt(n * (count - n)))
    early, late = statistics.median(costs[:index]), statistics.median(costs[index:])
    middle = (early + late) / 2
    lasts = statistics.median(costs[-max(after, (count - index) // 4) :]) > middle
    mostly = sum(cost > middle for cost in costs[index:]) >= 0.75 * (count - index)
    if late - early < math.log(fall) or not lasts or not mostly:
        return None
    explained = sums[index] ** 2 * count / (index * (count - index))
    noise = max(sum((cost - mean) ** 2 for cost in costs) - explained, 1e-12) / (count - 2)
    chance = student.tail(math.sqrt(explained / noise), count - 2)
    return index if sums[index] < 0 and chance * len(splits) < _FALSE_ALARMS else None


def _describe(
    phase: str, stretches: Sequence[_Stretch], index: int, start: datetime | None
) -> Drop:
    """Each rate leaves out the stretch beside the split, in which the fall may have come."""
    first, early, late = stretches[index], stretches[:index], stretches[index:]
    rates = [
        sum(each.size_bytes for each in side) / sum(each.seconds for each in side) / MB
        for side in (early[:-1], late[1:])
    ]
    after_s = (first.at - start).total_seconds() if first.at and start else None
    return Drop(
        phase=phase,
        from_step=first.step,
        before_mb_s=rates[0],
        after_mb_s=rates[1],
        at=first.at,
        after_s=sum(each.seconds for each in early) if after_s is None else after_s,
        after_bytes=first.earlier_bytes,
    )
