"""Tell a job's checkpoints from its other saves, and from those that were cut off."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ckptbench.commands.record.attempts import Attempt
from ckptbench.commands.record.checkpoints import Checkpoint, checkpoints_of
from ckptbench.commands.record.written import Written
from ckptbench.probe.call import Role
from ckptbench.probe.tensors import UNNAMED

_LEAST_SHARE_OF_LARGEST = 0.1
_LEAST_SHARE_IF_INFERRED = 0.5
_WHOLE_SHARE = 0.99
_FAR_LARGER = 3


class Selection(NamedTuple):
    checkpoints: list[Written]
    unfinished: int
    others: int


def select(attempts: Sequence[Attempt]) -> Selection:
    trains = any(attempt.has_stepped for attempt in attempts)
    whole: list[Written] = []
    unfinished = others = 0
    for attempt in attempts:
        checkpoints = checkpoints_of(attempt)
        if trains and not attempt.has_stepped:  # A script before or after the training.
            others += len(checkpoints)
            continue
        others += _drop_final_export(checkpoints)
        own = [Written(checkpoint) for checkpoint in checkpoints]
        finished = [each for index, each in enumerate(own) if _is_finished(own, index)]
        begun = {begin.step for rank in attempt.ranks for begin in rank.log.unfinished.values()}
        unfinished += max(len(own) - len(finished), len(begun))
        whole += finished
    states = [each for each in whole if not _is_a_bare_tensor(each)]
    large = _large_ones(states or whole)
    small = [each for each in whole if each not in large and not each.checkpoint.is_inferred]
    return Selection(large, unfinished, others + len(small))


def _drop_final_export(checkpoints: list[Checkpoint]) -> int:
    """Take out a last save of the whole model, unlike all checkpoints. Counts what it took out."""
    if not checkpoints or checkpoints[-1].step < len(checkpoints[-1].attempt.step_ends):
        return 0
    *earlier, last = checkpoints
    usual = {act.call.name for checkpoint in earlier for act in checkpoint.saves}
    sizes = [sum(act.call.files.values()) for each in earlier for act in each.saves]
    far_larger_bytes = _FAR_LARGER * max(sizes) if any(sizes) else math.inf
    exports = [
        act
        for act in last.saves
        if (act.call.role is Role.EXPORT and act.call.name not in usual)
        or (len(earlier) > 1 and sum(act.call.files.values()) > far_larger_bytes)
    ]
    if not exports or (not earlier and exports[0] is last.saves[0]):
        return 0
    last.foreground = [act for act in last.foreground if act not in exports]
    if not last.saves:
        checkpoints.pop()
    return 1


def _is_finished(own: Sequence[Written], index: int) -> bool:
    written = own[index]
    checkpoint, attempt = written.checkpoint, written.checkpoint.attempt
    if checkpoint.is_cut_off or any(act.call.has_failed for act in checkpoint.saves):
        return False
    if attempt.has_ended:
        return True
    if checkpoint.awaited:
        return False
    # A kill between two calls, or before a rank began, shows only in the size.
    is_last = index > 0 and index == len(own) - 1 and checkpoint.step >= len(attempt.step_ends)
    return not is_last or written.stored_bytes >= _WHOLE_SHARE * own[index - 1].stored_bytes


def _is_a_bare_tensor(written: Written) -> bool:
    """A tensor alone is a prediction or a sample. A checkpoint names what it holds."""
    layouts = [
        act.log.layouts.get(number)
        for act in written.writers
        for number in act.call.layouts.values()
    ]
    names = {tensor.name for layout in layouts if layout for tensor in layout.tensors[:2]}
    return names == {UNNAMED}


def _large_ones(saves: list[Written]) -> list[Written]:
    sizes = [each.stored_bytes for each in saves if not each.checkpoint.is_inferred]
    largest = max((each.stored_bytes for each in saves), default=0)
    usual = statistics.median(sizes) if sizes else 0

    def is_large(written: Written) -> bool:
        if written.checkpoint.is_inferred:
            return written.stored_bytes >= _LEAST_SHARE_IF_INFERRED * usual
        is_unknown = not written.writers and not max(sizes)
        return is_unknown or written.stored_bytes >= _LEAST_SHARE_OF_LARGEST * largest

    return [written for written in saves if is_large(written)]
