"""Find the restart that already shows what a crash point leads to."""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from ckptbench.analysis.schema import Fault
from ckptbench.commands.drill.job.crashpoints.points import ALL_UNSYNCED, CrashPoint, Priority
from ckptbench.commands.drill.job.crashpoints.states import FolderState
from ckptbench.commands.drill.job.evidence import TrialEvidence


class Tried(NamedTuple):
    point: CrashPoint
    evidence: TrialEvidence
    fault: Fault
    read: set[str]
    """The files that the restart has read."""


def is_moot(point: CrashPoint, tried: Sequence[Tried]) -> bool:
    """If the loss of all unsynced files fails, the loss of one cannot call for another fix."""
    all_failed = any(each.point.name == ALL_UNSYNCED and each.fault.has_failed for each in tried)
    return all_failed and point.priority is Priority.ONE_UNSYNCED


def twin_of(point: CrashPoint, tried: Sequence[Tried], end: FolderState) -> Tried | None:
    state = point.state
    for each in tried:
        if each.point.state.nodes == state.nodes:
            return each
    smaller = [each for each in tried if each.point.state.is_part_of(state)]
    return _between_passes(state, smaller, tried) or _lacking_the_same(state, smaller, tried, end)


def _between_passes(
    state: FolderState, smaller: Sequence[Tried], tried: Sequence[Tried]
) -> Tried | None:
    """A job that reads the same files with less in the folder and with more does so here too."""
    for more in (each for each in tried if _is_sound(each) and state.is_part_of(each.point.state)):
        for less in filter(_is_sound, smaller):
            outcomes = {(e.fault.outcome, e.fault.resumed_from_step) for e in (less, more)}
            nodes = less.point.state.nodes, more.point.state.nodes
            is_same = all(
                nodes[0].get(name) == nodes[1].get(name) for name in less.read | more.read
            )
            if is_same and len(outcomes) == 1:
                return more
    return None


def _lacking_the_same(
    state: FolderState, smaller: Sequence[Tried], tried: Sequence[Tried], end: FolderState
) -> Tried | None:
    """The job fails for want of a file that this state lacks too, and fails with even less."""
    if not any(each.fault.outcome == "cannot-start" for each in smaller):
        return None
    for each in (each for each in tried if each.fault.outcome == "cannot-start"):
        lacking = end.listing.keys() - each.point.state.nodes.keys() - state.nodes.keys()
        if any(posixpath.basename(name) in each.fault.error for name in lacking):
            return each
    return None


def _is_sound(tried: Tried) -> bool:
    return not tried.fault.has_failed
