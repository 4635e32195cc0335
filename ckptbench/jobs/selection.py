"""Tell a job's checkpoints from its exports, its other saves, and those that were cut off."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from ckptbench.jobs.attempts import Attempt
from ckptbench.jobs.commands import follow_commands
from ckptbench.jobs.saves import SaveCalls, saves_of
from ckptbench.jobs.written import Written
from ckptbench.probe.call import Role
from ckptbench.probe.tensors import UNNAMED

CHECKPOINT_SHARE, _EXPORT_SHARE = 0.6, 0.1
"""The least size of each, as a share of the job's largest save."""
_WHOLE_SHARE = 0.99
_FAR_LARGER = 3


class Kind(Enum):
    CHECKPOINT = auto()
    EXPORT = auto()
    """It is too small to resume from, as are the best model's weights alone."""
    OTHER = auto()


class Selection(NamedTuple):
    checkpoints: list[Written]
    exports: list[Written]
    unfinished: int
    others: int


def kind_of(size_bytes: int, largest_bytes: int, state_bytes: int) -> Kind:
    """`state_bytes` are the weights and the optimizer's state, or 0 if they are not known.

    A save with room for those is a checkpoint, even if the largest holds an export or a copy too.
    """
    if size_bytes < _EXPORT_SHARE * largest_bytes:
        return Kind.OTHER
    least_bytes = min(CHECKPOINT_SHARE * largest_bytes, state_bytes or math.inf)
    return Kind.CHECKPOINT if size_bytes >= least_bytes else Kind.EXPORT


def select(attempts: Sequence[Attempt]) -> Selection:
    trains = any(attempt.has_stepped for attempt in attempts)
    whole: list[Written] = []
    last_exports: list[Written] = []
    unfinished = others = 0
    for attempt in attempts:
        saves = saves_of(attempt)
        follow_commands(attempt, saves)
        if trains and not attempt.has_stepped:  # A script before or after the training.
            others += len(saves)
            continue
        if last_export := _take_last_export(saves):
            last_exports.append(Written(last_export))
        own = [Written(save) for save in saves]
        finished = [each for index, each in enumerate(own) if _is_finished(own, index)]
        begun = {begin.step for rank in attempt.ranks for begin in rank.log.unfinished.values()}
        unfinished += max(len(own) - len(finished), len(begun))
        whole += finished
    states = [each for each in whole if not _is_a_bare_tensor(each)] or whole
    state_bytes = max((attempt.lead.identity.state_bytes for attempt in attempts), default=0)
    kinds = _kinds(states, state_bytes)
    checkpoints, exports = (
        [w for w in states if kinds[w] is k] for k in (Kind.CHECKPOINT, Kind.EXPORT)
    )
    known = (each for each in whole if not each.calls.has_unknown_route)
    others += sum(kinds.get(each, Kind.OTHER) is Kind.OTHER for each in known)
    return Selection(checkpoints, [*exports, *last_exports], unfinished, others)


def _kinds(saves: Sequence[Written], state_bytes: int) -> dict[Written, Kind]:
    sizes = {each: each.stored_bytes - each.copied_bytes for each in saves}
    known = [size for each, size in sizes.items() if not each.calls.has_unknown_route]
    largest_bytes = max(known, default=0) or max(sizes.values(), default=0)
    kinds = {}
    for each, size_bytes in sizes.items():
        kind = kind_of(size_bytes, largest_bytes, state_bytes)
        if each.calls.has_unknown_route and kind is Kind.EXPORT:  # It may be anything.
            kind = Kind.OTHER
        elif known and not any(known) and not each.calls.has_unknown_route:  # No size is known.
            kind = Kind.CHECKPOINT
        kinds[each] = kind
    return kinds


def _take_last_export(saves: list[SaveCalls]) -> SaveCalls | None:
    """Take out a save of the whole model after the last step, which is unlike all checkpoints."""
    if not saves or saves[-1].step < len(saves[-1].attempt.step_ends):
        return None
    *earlier, last = saves
    usual = {act.call.name for each in earlier for act in each.saves}
    sizes = [sum(act.call.files.values()) for each in earlier for act in each.saves]
    far_larger_bytes = _FAR_LARGER * max(sizes) if any(sizes) else math.inf
    exports = [
        act
        for act in last.foreground
        if (act.call.role is Role.EXPORT and act.call.name not in usual)
        or (act.call.saves and len(earlier) > 1 and sum(act.call.files.values()) > far_larger_bytes)
    ]
    if not exports or (not earlier and exports[0] is last.saves[0]):
        return None
    last.foreground = [act for act in last.foreground if act not in exports]
    if not last.saves:
        saves.pop()
    return SaveCalls(last.attempt, last.step, foreground=exports)


def _is_finished(own: Sequence[Written], index: int) -> bool:
    written = own[index]
    checkpoint, attempt = written.calls, written.calls.attempt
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
