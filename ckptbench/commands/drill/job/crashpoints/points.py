"""The states in which a crash can leave the folder, from the operations of one cycle.

A power loss is modelled on journalling file systems such as ext4 and XFS. A file keeps only what it
had at its last `fsync`. Changes of names become durable in order, each at the next `fsync`.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from ckptbench.commands.drill.job.crashpoints.capture import Cycle, Operation
from ckptbench.commands.drill.job.crashpoints.states import FolderState, Node
from ckptbench.specs.drill import POWER_CUT

_VERBS = {
    "open": "writes",
    "mkdir": "creates",
    "link": "links",
    "symlink": "links",
    "unlink": "deletes",
}
ALL_UNSYNCED = "unsynced-end"


class Priority(IntEnum):
    """The likeliest failures come first, and the states between which many others lie."""

    END = 0
    LAST_FILE = 1
    EDGE = 2
    POWER_AT_END = 3
    OTHER = 4
    ONE_UNSYNCED = 5


class CrashPoint(NamedTuple):
    name: str
    """It is the same in every drill of the job."""
    kind: str
    where: str
    """It goes on from "a kill"."""
    rank: int | None
    state: FolderState
    entries: int
    priority: Priority = Priority.OTHER
    cut: tuple[str, ...] = ()
    """The files that a power loss has shortened."""
    forgotten: tuple[str, ...] = ()
    """The names that it has lost."""


def kill_points(cycle: Cycle, lagging_rank: int | None) -> Iterator[CrashPoint]:
    assert cycle.end
    changes = _named(cycle.operations)
    writes = [each for _, each in changes if each.call.kind == "open"]
    lagging = [each for each in writes if each.rank == lagging_rank]
    last_files = [*writes[-1:], *lagging[:1], *[e for e in writes if e.rank != lagging_rank][-1:]]
    first_deletion = next((each for _, each in changes if each.call.kind == "unlink"), None)
    edges = [*(each for _, each in changes[:1]), *writes[:1], first_deletion]
    yield CrashPoint(
        "end", "kill", "just after the save", None, cycle.end, cycle.entries, Priority.END
    )
    for name, each in reversed(changes):
        is_last, is_edge = (any(each is e for e in some) for some in (last_files, edges))
        priority = Priority.EDGE if is_edge or each.call.kind == "rename" else Priority.OTHER
        priority = Priority.LAST_FILE if is_last else priority
        where = f"before {_action(each, lagging_rank)}"
        yield CrashPoint(
            f"before-{name}", "kill", where, each.rank, each.before, each.entries, priority
        )
        if half := _half_written(cycle, each):
            priority = Priority.EDGE if is_last else Priority.OTHER
            where = f"while {_action(each, lagging_rank)}"
            yield CrashPoint(f"half-{name}", "kill", where, each.rank, half, each.entries, priority)


def power_points(cycle: Cycle) -> Iterator[CrashPoint]:
    assert cycle.end
    names = {id(each): name for name, each in _named(cycle.operations)}
    synced = {node.content: node.size_bytes for node in cycle.start.nodes.values()}
    journalled, is_synchronous = cycle.start, set[str]()
    previous: Operation | None = None
    for each in cycle.operations:
        _note_durable(synced, each.before, is_synchronous)
        if previous and id(previous) in names and previous.call.kind not in ("open", "mkdir"):
            where = f"after {_action(previous, None)}"
            yield from _unsynced(
                f"unsynced-{names[id(previous)]}", where, each.before, each.entries, synced
            )
        if each.call.kind == "sync":
            journalled = each.before
            _note_durable(
                synced, each.before, {each.call.name} if each.call.names else {*each.before.nodes}
            )
        elif each.call.kind == "open" and each.call.flags & os.O_DSYNC:
            is_synchronous.add(each.call.name)
        previous = each
    _note_durable(synced, cycle.end, is_synchronous)
    yield from _at_the_end(cycle.end, cycle.entries, synced, journalled)


def _at_the_end(
    end: FolderState, entries: int, synced: dict[int, int], journalled: FolderState
) -> Iterator[CrashPoint]:
    where = "just after the save"
    for point in _unsynced(ALL_UNSYNCED, where, end, entries, synced):
        yield point._replace(priority=Priority.POWER_AT_END)
        for number, name in enumerate(point.cut if len(point.cut) > 1 else (), 1):
            state = end.cut_to({end.nodes[name].content: point.state.nodes[name].size_bytes})
            only = f"{where} that loses only the data of {name}"
            yield CrashPoint(
                f"{ALL_UNSYNCED}.{number}",
                POWER_CUT,
                only,
                None,
                state,
                entries,
                Priority.ONE_UNSYNCED,
                (name,),
            )
    earlier = {name: node._replace(size_bytes=0) for name, node in journalled.nodes.items()}
    lost = [
        name for name, node in end.nodes.items() if earlier.get(name) != node._replace(size_bytes=0)
    ]
    if lost:
        state = _durable_part(journalled, synced)
        where = f"{where} that loses the renames and new names that were not synced"
        yield CrashPoint(
            "forgotten-end",
            POWER_CUT,
            where,
            None,
            state,
            entries,
            Priority.POWER_AT_END,
            forgotten=tuple(sorted(lost)),
        )


def _note_durable(synced: dict[int, int], state: FolderState, names: set[str]) -> None:
    for node in (state.nodes[name] for name in names & state.nodes.keys()):
        synced[node.content] = node.size_bytes


def _durable_part(state: FolderState, synced: dict[int, int]) -> FolderState:
    return state.cut_to(
        {node.content: synced.get(node.content, 0) for node in state.nodes.values()}
    )


def _unsynced(
    name: str, where: str, state: FolderState, entries: int, synced: dict[int, int]
) -> Iterator[CrashPoint]:
    left = _durable_part(state, synced)
    if cut := sorted(each for each, node in state.nodes.items() if left.nodes[each] != node):
        yield CrashPoint(name, POWER_CUT, where, None, left, entries, cut=tuple(cut))


def _named(operations: Sequence[Operation]) -> list[tuple[str, Operation]]:
    """Number each rank's operations that change something."""
    counts: Counter[int] = Counter()
    named = []
    for each in operations:
        exists = each.call.name in each.before.nodes or not each.call.name
        if each.call.kind == "sync" or (each.call.kind, exists) in (
            ("mkdir", True),
            ("unlink", False),
        ):
            continue
        counts[each.rank] += 1
        named.append((f"{each.rank}.{counts[each.rank]}", each))
    return named


def _action(operation: Operation, lagging_rank: int | None) -> str:
    call = operation.call
    what = (
        f"renames {' to '.join(call.names)}"
        if call.kind == "rename"
        else f"{_VERBS[call.kind]} {call.name}"
    )
    is_behind = operation.rank == lagging_rank
    return f"rank {operation.rank} {what}" + (
        ", with the other ranks ahead of it" if is_behind else ""
    )


def _half_written(cycle: Cycle, operation: Operation) -> FolderState | None:
    """Find what the file came to hold, and put half of that into the state before it."""
    assert cycle.end
    if operation.call.kind != "open":
        return None
    name, old = operation.call.name, operation.before.nodes.get(operation.call.name)
    place = next(at for at, each in enumerate(cycle.operations) if each is operation)
    later = [*(each.before for each in cycle.operations[place + 1 :]), cycle.end]
    first = next(
        (s for s in later if s.nodes.get(name, old) != old and s.nodes[name].content >= 0), None
    )
    if not first:
        return None
    content = first.nodes[name].content
    whole_bytes = max(n.size_bytes for s in later for n in s.nodes.values() if n.content == content)
    had_bytes = old.size_bytes if old and old.content == content else 0
    half = Node(content, (had_bytes + whole_bytes) // 2)
    return (
        operation.before.with_node(name, half, first.stamps[name][0])
        if whole_bytes > had_bytes
        else None
    )
