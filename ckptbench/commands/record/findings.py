"""What is wrong with a job's saves: each finding with its evidence, a fix and its price."""

import math
import os
import shlex
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ckptbench.analysis.schema import Case, CaseWarning, Save
from ckptbench.commands.record import costs, uploads
from ckptbench.commands.record.deletions import EarlyRemoval
from ckptbench.jobs.advice import fix_sentence, observed_setup
from ckptbench.jobs.attempts import Act, Attempt
from ckptbench.jobs.written import MOST_UNSEEN_SHARE, File, Written
from ckptbench.probe.files import negligible_bytes
from ckptbench.probe.places import is_url
from ckptbench.probe.stacks.advice import Problem
from ckptbench.report.document import printable
from ckptbench.units import format_duration, format_size, listed

ONE_WRITERS_SHARE = 0.9
_LEAST_DUPLICATE_SHARE = 0.05
_CLOCKS_DOUBT_S = 0.25
"""Two hosts' times are lined up only by the ends of their steps."""
_LEAST_WAIT_S, _LEAST_WAIT_SHARE = 0.01, 0.1


class Evidence(NamedTuple):
    case: Case
    attempts: Sequence[Attempt]
    written: Sequence[Written]
    """One for each of the case's saves."""
    removals: Sequence[EarlyRemoval]
    has_all_ranks: bool

    def fix(self, problem: Problem, price: str = "") -> str:
        """Give the sentences that follow a finding, if a fix is known for this job."""
        case = self.case
        assert case.job
        acts = [act for each in self.written for act in each.calls.saves]
        setup = observed_setup(
            case.config.engine,
            case.job.traits,
            acts[-1].rank.identity.versions if acts else {},
            in_bucket=is_url(case.location),
            in_background=not case.config.strategy_spec.blocks,
            writers=len({act.rank.number for act in acts}),
        )
        sentence = fix_sentence(problem, setup)
        return f" To fix that, {sentence}. {price}".rstrip() if sentence else ""

    def step_of(self, written: Written) -> int:
        return self.case.saves[self.written.index(written)].step


def findings(evidence: Evidence) -> Iterator[CaseWarning]:
    for code, check in _CHECKS.items():
        if message := check(evidence):
            yield CaseWarning(code=code, message=printable(message))
    for code, cost in _COSTS.items():
        if message := cost(evidence.case, evidence.written):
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
    price = (
        "The price is the time that the storage needs for those bytes: "
        f"{format_duration(size_bytes / 500e6)} at 500 MB/s, and "
        f"{format_duration(size_bytes / 50e6)} at 50 MB/s. `ckptbench run --target "
        f"{shlex.quote(case.location)}` measures its throughput."
    )
    return fault + evidence.fix(Problem.UNSYNCED, price)


def _is_unsynced(save: Save) -> bool:
    return (save.unsynced_bytes or 0) > negligible_bytes(save.stored_bytes or 0)


def _deleted_too_early(evidence: Evidence) -> str | None:
    if not evidence.removals:
        return None
    older, newer, removal = evidence.removals[0]
    count = len(evidence.removals)
    again = f" That happened {count:,} times." if count > 1 else ""
    verb, problem = "deleted", Problem.DELETES_EARLY
    if removal.is_overwrite:
        verb, problem = "overwritten", Problem.OVERWRITES
    price = f"The price is the space for one more checkpoint, {format_size(older.stored_bytes)}."
    return (
        f"The checkpoint of step {evidence.step_of(older):,} was {verb} "
        f"({os.path.basename(removal.path)}) before that of step {evidence.step_of(newer):,} was "
        f"durable, so a crash in between would have lost both.{again}"
        f"{evidence.fix(problem, price)}"
    )


def _published_early(evidence: Evidence) -> str | None:
    early = [(each, found) for each in evidence.written if (found := _late_file(each))]
    if not early:
        return _marked_early(evidence)
    written, (folder, file) = early[0]
    return (
        f"In {_how_often(len(early), evidence.case)}, a folder got its final name while another "
        f"rank was still writing. At step {evidence.step_of(written):,}, "
        f"{os.path.basename(folder)} lacked rank {file.act.rank.number}'s "
        f"{os.path.basename(file.path)}, so a crash just then "
        "would have left a checkpoint that only looks complete. To fix that, call "
        "`torch.distributed.barrier()` on every rank before the rename."
    )


def _marked_early(evidence: Evidence) -> str | None:
    early = [(each, found) for each in evidence.written if (found := _file_after_marker(each))]
    if not early:
        return None
    written, (marker, file) = early[0]
    return (
        f"In {_how_often(len(early), evidence.case)}, the job wrote {os.path.basename(marker)} "
        f"while another rank was still saving. At step {evidence.step_of(written):,}, the "
        f"checkpoint lacked rank {file.act.rank.number}'s {os.path.basename(file.path)}, so a "
        "crash just then would have left one that only looks complete. To fix that, call "
        "`torch.distributed.barrier()` on every rank before that file is written."
    )


def _late_file(written: Written) -> tuple[str, File] | None:
    """Find a rename of a folder that came before another rank had finished its file in there."""
    renames = [(act, *change) for act in written.calls.acts for change in act.call.changes]
    for act, at, old, new in renames:
        if not new or old in act.call.files:
            continue
        for file in written.files_of_known_writers:
            if file.path.startswith((f"{old}/", f"{new}/")) and _is_later(file, act, at):
                return new, file
    return None


def _file_after_marker(written: Written) -> tuple[str, File] | None:
    """A marker before a rank's own save, or beside a background save, is that of the one before."""
    calls = written.calls
    for act in () if calls.is_in_background else calls.foreground:
        own = (save.end for save in calls.saves if save.rank is act.rank)
        if act.call.markers and not act.call.saves and max(own, default=math.inf) <= act.start:
            at, marker = act.call.markers[0]
            below = f"{os.path.dirname(marker)}/"
            files = (each for each in written.files_of_known_writers if each.path.startswith(below))
            if late := next((file for file in files if _is_later(file, act, at)), None):
                return marker, late
    return None


def _is_later(file: File, act: Act, at: float) -> bool:
    """Tell whether another rank finished its file after a moment of this call."""
    same_clock = file.act.rank.description.clock == act.rank.description.clock
    end = (file.act.call.data_end or file.act.call.end) + file.act.shift_s
    is_late = end > at + act.shift_s + (0 if same_clock else _CLOCKS_DOUBT_S)
    return is_late and file.act.rank is not act.rank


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
            f"{format_size(written.rewritten_bytes)} for nothing, and two writers can tear a file."
            f"{evidence.fix(Problem.SAME_FILE)}"
        )
    copies = max(written.copies, key=len)
    names = [os.path.basename(act.call.place or "") for act in copies]
    where = f", as {listed(names, separator=' and ')}" if len(names) > 1 else ""
    sizes = [sum(act.call.files.values()) for act in copies]
    price = "The price is that no second copy is left if one is damaged."
    # Files that hold different things are deleted at different times, so neither can stand in.
    are_alike = min(sizes) >= (1 - _LEAST_DUPLICATE_SHARE) * max(sizes)
    fix = evidence.fix(Problem.WRITES_TWICE, price) if are_alike else ""
    return (
        f"In {often}, {format_size(written.copied_bytes)} of the same tensors were written a "
        f"second time{where}.{fix}"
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
        "gets the throughput of one process. `ckptbench run --workload RECORDING --engine dcp` "
        "measures the same bytes as a sharded checkpoint."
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
        f"written. To fix that, leave over {format_duration(statistics.median(written or waits))} "
        "between saves, or save to faster storage. The price of fewer saves is more work to redo "
        "after a crash."
    )


_CHECKS: dict[str, Callable[[Evidence], str | None]] = {
    "engine-unsynced": _unsynced,
    "deleted-too-early": _deleted_too_early,
    "incomplete-checkpoint": _published_early,
    "near-timeout": lambda each: costs.near_timeout(each.case, each.attempts),
    "written-twice": _written_twice,
    "one-writer": _one_writer,
    "waits-for-previous": _waits_for_previous,
}
_COSTS: dict[str, Callable[[Case, Sequence[Written]], str | None]] = {
    "upload-failed": uploads.failed,
    "upload-unseen": uploads.unseen,
    "memory-grows": costs.memory_grows,
    "saves-slow-down": costs.saves_slow_down,
    "oversized": costs.oversized,
    "frozen-saved": costs.frozen_saved,
    "slow-resume": costs.slow_resume,
}
