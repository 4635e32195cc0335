"""What a checkpoint cost training, from the steps around it.

Gap `n` is the time from the end of step `n` to the end of the next, with any save between them.
"""

import math
import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from ckptbench.analysis.schema import StepPoint
from ckptbench.jobs.attempts import Act, Attempt
from ckptbench.jobs.noise import Excess, Noise
from ckptbench.jobs.saves import SaveCalls

_NEIGHBOURS, _MOST_USUAL_STEPS = 2, 20
_LEAST_SHARE_OF_A_STEP, _LEAST_CHANGE_S = 0.2, 0.002


class Cost(NamedTuple):
    """What a checkpoint cost training, besides the time in its calls."""

    excess: Excess | None
    """`None` where no step follows or precedes it, or where no step is free of saves."""
    device_wait_s: float = 0.0
    """The part of the time in its calls for which the device was still training."""


class StepTimes:
    def __init__(self, attempt: Attempt, checkpoints: Sequence[SaveCalls]) -> None:
        self._attempt, self._ends = attempt, attempt.step_ends
        self._checkpoints = list(checkpoints)
        self._indexes = {checkpoint: index for index, checkpoint in enumerate(checkpoints)}
        self._evaluations = list(_evaluations_without_saves(attempt))
        self._evaluation_ends = [end for _, end in self._evaluations]
        self._is_on_cpu = attempt.lead.identity.device == "cpu"
        self._usual_before = [self._usual_gaps_before(n) for n in range(len(checkpoints) + 1)]

    def evaluation_s(self, start: float, end: float) -> float:
        total = 0.0
        for index in range(bisect_left(self._evaluation_ends, start), len(self._evaluations)):
            own_start, own_end = self._evaluations[index]
            if own_start >= end:
                break
            total += min(end, own_end) - max(start, own_start)
        return total

    def evaluation_beside_s(self, checkpoint: SaveCalls) -> float:
        step = checkpoint.step
        if not 0 < step <= len(self._ends):
            return 0.0
        end = self._ends[step] if step < len(self._ends) else math.inf
        return self.evaluation_s(self._ends[step - 1], end)

    def stall_s(self, act: Act) -> float:
        """A rank that waits in a save while the first rank evaluates does not wait for the save."""
        return max(act.end - act.start - self.evaluation_s(act.start, act.end), 0.0)

    @cached_property
    def usual_gaps_s(self) -> list[float]:
        return [gap_s for gaps in self._usual_before for gap_s in gaps]

    def inferred_stall_s(self, checkpoint: SaveCalls) -> float:
        """A save by an unknown route has no calls, and is all by which its step was slow."""
        usual_s = self._usual_s(self._indexes[checkpoint]) or 0.0
        return max(self._gap_s(checkpoint.step) - usual_s, 0.0)

    def costs(self) -> list[Cost]:
        """A host runs ahead of its GPU, so a save's first copy waits for steps that are queued.

        Those steps were due anyway. They show as an excess below zero, and are no part of the cost.
        """
        noise = self._noise()
        measured = [self._excess(index, noise) for index in range(len(self._checkpoints))]
        charged = iter(noise.charged([each for each in measured if each]))
        excesses = [next(charged) if each else None for each in measured]
        if self._is_on_cpu:
            return [Cost(each) for each in excesses]
        waits_s = [max(-each.total_s, 0.0) for each in excesses if each]
        usual_wait_s = statistics.median(waits_s or [0.0])
        return [Cost(each, max(-each.total_s, 0.0) if each else usual_wait_s) for each in excesses]

    def _usual_s(self, index: int) -> float | None:
        nearby = self._usual_before[max(index - _NEIGHBOURS, 0) : index + _NEIGHBOURS + 1]
        usual = [gap_s for gaps in nearby for gap_s in gaps]
        return statistics.median_low(usual) if usual else self._usual_of_all_s

    @cached_property
    def _usual_of_all_s(self) -> float | None:
        return statistics.median_low(self.usual_gaps_s) if self.usual_gaps_s else None

    def _noise(self) -> Noise:
        deviations_s = []
        for index, gaps_s in enumerate(self._usual_before):
            usual_s = (self._usual_s(index) or 0.0) if gaps_s else 0.0
            deviations_s += [gap_s - usual_s for gap_s in gaps_s]
        return Noise(deviations_s, statistics.median(self.usual_gaps_s or [0.0]))

    def _excess(self, index: int, noise: Noise) -> Excess | None:
        checkpoint = self._checkpoints[index]
        step, usual_s, limit = checkpoint.step, self._usual_s(index), self._next_step(index)
        if usual_s is None or not 0 < step < len(self._ends):
            return None
        last = max(min(self._last_busy_gap(index), limit - 1), step)
        while last + 1 < limit and self._is_changed(self._gap_s(last + 1), usual_s, noise):
            last += 1
        own_step_s = self._gap_s(step) - usual_s - self._longest_stall_s(checkpoint)
        later_s = sum(self._gap_s(gap) - usual_s for gap in range(step + 1, last + 1))
        return Excess(own_step_s, own_step_s + later_s, last + 1 - step)

    def _is_changed(self, gap_s: float, usual_s: float, noise: Noise) -> bool:
        """A save may slow later steps, as when the kernel writes its pages out.

        On a GPU they may also seem faster, while the host gets ahead of the device again.
        """
        change_s = gap_s - usual_s if self._is_on_cpu else abs(gap_s - usual_s)
        is_large = change_s > _LEAST_SHARE_OF_A_STEP * usual_s + _LEAST_CHANGE_S
        return is_large and noise.stands_out(gap_s - usual_s)

    def _longest_stall_s(self, checkpoint: SaveCalls) -> float:
        if checkpoint.is_inferred:
            return self.inferred_stall_s(checkpoint)
        stalls_s: dict[int, float] = defaultdict(float)
        for act in checkpoint.stalls:
            stalls_s[act.rank.number] += self.stall_s(act)
        return max(stalls_s.values(), default=0.0)

    def _gap_s(self, gap: int) -> float:
        start, end = self._ends[gap - 1], self._ends[gap]
        return end - start - self.evaluation_s(start, end)

    def _next_step(self, index: int) -> int:
        """Give the gap of the checkpoint after this one, or the number past the last gap."""
        if index + 1 < len(self._checkpoints):
            return min(self._checkpoints[index + 1].step, len(self._ends))
        return len(self._ends)

    def _last_busy_gap(self, index: int) -> int:
        checkpoint = self._checkpoints[index]
        ends = (act.end for act in (*checkpoint.acts, *checkpoint.waits))
        last = max(checkpoint.step, self._attempt.step_at(max(ends, default=0.0)))
        # A host runs ahead of its GPU. A save makes it wait, and the next step is then shorter.
        return last if self._is_on_cpu else last + 1

    def _usual_gaps_before(self, index: int) -> list[float]:
        """Take the later half of the steps since the previous save, which that has not slowed."""
        first = self._last_busy_gap(index - 1) + 1 if index else 1
        limit = self._next_step(index - 1)
        count = min(math.ceil((limit - first) / 2), _MOST_USUAL_STEPS)
        return [self._gap_s(gap) for gap in range(limit - max(count, 0), limit)]


def timeline(attempt: Attempt, origin: float, most_points: int) -> Iterator[StepPoint]:
    ends = attempt.step_ends
    stride = max(math.ceil(len(ends) / most_points), 1)
    for first in range(1, len(ends), stride):
        limit = min(first + stride, len(ends))
        gaps_s = [max(ends[gap] - ends[gap - 1], 0.0) for gap in range(first, limit)]
        figures = ends[limit - 1] - origin, statistics.median(gaps_s), max(gaps_s)
        yield StepPoint(limit, *(round(seconds, 6) for seconds in figures))


def _evaluations_without_saves(attempt: Attempt) -> Iterator[tuple[float, float]]:
    """Yield the first rank's stretches of evaluation. Lightning saves from inside them."""
    own = [act for act in attempt.acts if act.rank is attempt.lead and not act.in_background]
    starts = [act.start for act in own]
    for evaluation in attempt.lead.log.evaluations:
        start = evaluation.start
        for act in own[bisect_left(starts, start) : bisect_left(starts, evaluation.end)]:
            yield start, act.start
            start = act.end
            if evaluation.is_only_a_mode:
                start = evaluation.end
                break
        if start < evaluation.end:
            yield start, evaluation.end
