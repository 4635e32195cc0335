"""What is wrong with a job's saves: each finding with its evidence, a cure and its price."""

import os
import shlex
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ckptbench.analysis.schema import Case, CaseWarning, Save
from ckptbench.commands.record.deletions import EarlyRemoval
from ckptbench.commands.record.written import MOST_UNSEEN_SHARE, Written
from ckptbench.probe.files import negligible_bytes
from ckptbench.probe.stacks import STACKS, Cures
from ckptbench.report.document import printable
from ckptbench.units import format_duration, format_size, listed

ONE_WRITERS_SHARE = 0.9
_LEAST_DUPLICATE_SHARE = 0.05
_LEAST_WAIT_S, _LEAST_WAIT_SHARE = 0.01, 0.1


class Evidence(NamedTuple):
    case: Case
    written: Sequence[Written]
    """One for each of the case's saves."""
    removals: Sequence[EarlyRemoval]
    has_all_ranks: bool

    @property
    def cures(self) -> Cures:
        stack = STACKS.get(self.case.config.engine)
        return stack.cures if stack else Cures()

    def step_of(self, written: Written) -> int:
        return self.case.saves[self.written.index(written)].step


def findings(evidence: Evidence) -> Iterator[CaseWarning]:
    for code, check in _CHECKS.items():
        if message := check(evidence):
            yield CaseWarning(code=code, message=printable(message))


def busiest_writer(case: Case) -> tuple[int, float] | None:
    """Give the rank that wrote the most, and its share of all that was written."""
    sizes: dict[int, int] = {}
    for part in (part for save in case.saves for part in save.ranks):
        sizes[part.rank] = sizes.get(part.rank, 0) + part.stored_bytes
    stored_bytes = sum(save.stored_bytes or 0 for save in case.saves if save.ranks)
    if sum(sizes.values()) <= (1 - MOST_UNSEEN_SHARE) * stored_bytes or not any(sizes.values()):
        return None
    rank = max(sizes, key=sizes.__getitem__)
    return rank, sizes[rank] / sum(sizes.values())


def _how_often(count: int, case: Case) -> str:
    total = len(case.saves)
    if count == total:
        return "the save" if total == 1 else "each save"
    return f"{count:,} of {total:,} saves"


def _unsynced(evidence: Evidence) -> str | None:
    case = evidence.case
    if case.storage.durability == "none":
        return None
    saves = [save for save in case.saves if _is_unsynced(save)]
    flushed = sum(written.is_only_flushed for written in evidence.written)
    if flushed > len(saves):
        size_bytes: float = case.payload_bytes
        fault = (
            f"In {_how_often(flushed, case)}, no file was synced. The kernel began to write at "
            "once, but a crash of the host in the next seconds can leave the files empty."
        )
    elif saves:
        size_bytes = statistics.median(save.unsynced_bytes or 0 for save in saves)
        fault = (
            f"When {_how_often(len(saves), case)} returned, {format_size(size_bytes)} was still "
            "only in memory, which a crash of the host would have lost."
        )
    else:
        return None
    return (
        f"{fault} To mend that, {evidence.cures.sync}. The price is a longer stall, by the time "
        f"that the storage needs for those bytes: {format_duration(size_bytes / 500e6)} at 500 "
        f"MB/s, and {format_duration(size_bytes / 50e6)} at 50 MB/s. `ckptbench run --target "
        f"{shlex.quote(case.location)}` measures its rate."
    )


def _is_unsynced(save: Save) -> bool:
    return (save.unsynced_bytes or 0) > negligible_bytes(save.stored_bytes or 0)


def _deleted_too_early(evidence: Evidence) -> str | None:
    if not evidence.removals:
        return None
    older, newer, removal = evidence.removals[0]
    count = len(evidence.removals)
    again = f" That happened {count:,} times." if count > 1 else ""
    verb, cure = "deleted", evidence.cures.keep
    if removal.is_overwrite:
        verb, cure = "overwritten", evidence.cures.replace
    return (
        f"The checkpoint of step {evidence.step_of(older):,} was {verb} "
        f"({os.path.basename(removal.path)}) before that of step {evidence.step_of(newer):,} was "
        f"durable, so a crash just then would have left neither.{again} To mend that, {cure}. The "
        f"price is room for one more checkpoint, {format_size(older.stored_bytes)}, and the wait "
        "for the sync."
    )


def _written_twice(evidence: Evidence) -> str | None:
    pairs = [
        (save, written)
        for save, written in zip(evidence.case.saves, evidence.written, strict=True)
        if save.recorded
        and save.recorded.duplicate_bytes > _LEAST_DUPLICATE_SHARE * written.stored_bytes
    ]
    if not pairs:
        return None
    _, written = pairs[-1]
    often = _how_often(len(pairs), evidence.case)
    if written.rewritten_bytes > written.copied_bytes:
        return (
            f"In {often}, several ranks wrote the same file. That is "
            f"{format_size(written.rewritten_bytes)} for nothing, and two writers can tear a file. "
            f"To mend that, {evidence.cures.alone}."
        )
    copies = max(written.copies, key=len)
    names = [os.path.basename(act.call.place or "") for act in copies]
    where = f", as {listed(names, separator=' and ')}" if len(names) > 1 else ""
    sizes = [sum(act.call.files.values()) for act in copies]
    cure = evidence.cures.once
    if min(sizes) < (1 - _LEAST_DUPLICATE_SHARE) * max(sizes):
        cure = "leave them out of the larger file, and load both files to resume"
    return (
        f"In {often}, {format_size(written.copied_bytes)} of the same tensors were written a "
        f"second time{where}. To mend that, {cure}. The price is that no second copy is left if "
        "one is damaged."
    )


def _one_writer(evidence: Evidence) -> str | None:
    case = evidence.case
    busiest = busiest_writer(case)
    if not busiest or case.config.ranks < 2 or not evidence.has_all_ranks:
        return None
    rank, share = busiest
    if share < ONE_WRITERS_SHARE:
        return None
    return (
        f"Rank {rank} of {case.config.ranks:,} writes {share:.0%} of each checkpoint, so a save "
        f"gets one process's rate. To share the work, {evidence.cures.share}. The price is a "
        "checkpoint in shards, which must be merged before other tools can load it."
    )


def _waits_for_previous(evidence: Evidence) -> str | None:
    case, waits = evidence.case, []
    for save in case.saves:
        wait_s = max((part.backpressure_s for part in save.ranks), default=0.0)
        if wait_s > max(_LEAST_WAIT_S, _LEAST_WAIT_SHARE * save.stall_s):
            waits.append(wait_s)
    if not waits:
        return None
    written = [s.recorded.written_s for s in case.saves if s.recorded and s.recorded.written_s]
    return (
        f"In {_how_often(len(waits), case)}, training waited "
        f"{format_duration(statistics.median(waits))} for the save before, which was still being "
        f"written. To mend that, leave over {format_duration(statistics.median(written or waits))} "
        "between saves, or save to faster storage. The price of fewer saves is more work to redo "
        "after a crash."
    )


_CHECKS: dict[str, Callable[[Evidence], str | None]] = {
    "engine-unsynced": _unsynced,
    "deleted-too-early": _deleted_too_early,
    "written-twice": _written_twice,
    "one-writer": _one_writer,
    "waits-for-previous": _waits_for_previous,
}
