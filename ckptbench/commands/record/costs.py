"""Findings on what a job's saves and restarts cost, and on how that grows as the job runs."""

import os
import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ckptbench.analysis.schema import Case
from ckptbench.commands.record.restarts import usual_restart
from ckptbench.jobs.attempts import Attempt, Rank
from ckptbench.jobs.events import CallEvent, Layout, ProcessLog
from ckptbench.jobs.written import Written
from ckptbench.units import MIB, counted, format_duration, format_size

_SETTLING_SAVES, _LEAST_TREND_SAVES, _MOST_TREND_SAVES = 2, 5, 100
"""Allocators and caches fill during the first saves."""
_STEADY_SHARE = 0.75
_LEAST_WASTED_SHARE = 0.25
_LEAST_TIMED_SAVES, _LEAST_SLOWDOWN_S = 12, 0.1
_LEAST_DELAY_S = 2.0


def memory_grows(case: Case, written: Sequence[Written]) -> str | None:
    attempt = written[-1].calls.attempt if written else None
    own = [each for each in written if each.calls.attempt is attempt][_SETTLING_SAVES:]
    firsts: dict[int, list[CallEvent]] = {}
    for each in own[-_MOST_TREND_SAVES:]:
        saves = (act for act in reversed(each.calls.saves) if not act.in_helper)
        for rank, call in {act.rank.number: act.call for act in saves}.items():
            firsts.setdefault(rank, []).append(call)
    least_bytes = max(MIB, case.payload_bytes // 20 // case.config.ranks)
    for rank, calls in firsts.items():
        gpus = [call.gpu_bytes for call in calls if call.gpu_bytes]
        if growth := _steady_growth([used for used, _ in gpus], least_bytes):
            return _leak(case, f"rank {rank}'s GPU", growth, gpus[-1][1] - gpus[-1][0])
    hosts: dict[str, list[Rank]] = {}
    for each_rank in attempt.ranks if attempt else ():
        hosts.setdefault(each_rank.description.host, []).append(each_rank)
    for host, ranks in hosts.items():
        columns = zip(*(firsts[r.number] for r in ranks if r.number in firsts), strict=False)
        used = [sum(map(_bytes_in_use, calls)) for calls in columns]
        if growth := _steady_growth(used, least_bytes):
            free_bytes = ranks[0].description.memory_bytes - used[-1]
            return _leak(case, f"the host {host}", growth, free_bytes)
    return None


def saves_slow_down(case: Case, _: Sequence[Written]) -> str | None:
    saves = case.saves[1:]
    sizes = [save.stored_bytes or 0 for save in saves]
    if _steady_growth(sizes, 1) and sizes[-1] - sizes[0] > max(sizes[0] / 10, MIB):
        return (
            f"Its checkpoints keep growing, from {format_size(sizes[0])} at step "
            f"{saves[0].step:,} to {format_size(sizes[-1])} at step {saves[-1].step:,}. To fix "
            "that, keep what only grows, such as a history of metrics, out of the saved state."
        )
    if len(saves) < _LEAST_TIMED_SAVES:
        return None
    stalls_s, third = [save.stall_s for save in saves], len(saves) // 3
    early, middle, late = stalls_s[:third], stalls_s[third:-third], stalls_s[-third:]
    first_s, middle_s, last_s = map(statistics.median, (early, middle, late))
    is_steady = 1.25 * first_s < middle_s < last_s / 1.25 and min(late) > max(early)
    if not (is_steady and last_s > max(2 * first_s, first_s + _LEAST_SLOWDOWN_S)):
        return None
    return (
        f"Its saves keep getting slower: the stall rose from {format_duration(first_s)} in the "
        f"first third of them to {format_duration(last_s)} in the last, at the same size. Look for "
        "a folder that fills up, or for storage that has used up its burst credits."
    )


def oversized(_: Case, written: Sequence[Written]) -> str | None:
    for name, size_bytes, layout in _files_with_layouts(written):
        if max(_LEAST_WASTED_SHARE * size_bytes, MIB) < layout.unused_bytes < size_bytes:
            return (
                f"Of the {format_size(size_bytes)} of {name}, {format_size(layout.unused_bytes)} "
                "belong to no saved tensor. Its tensors are views of a larger buffer, and "
                "`torch.save` writes all of that. To fix that, save `tensor.clone()` in place of "
                "each view. The price is one copy of those tensors in memory during the save."
            )
    return None


def frozen_saved(case: Case, written: Sequence[Written]) -> str | None:
    for name, size_bytes, layout in _files_with_layouts(written):
        if len(case.saves) > 1 and _LEAST_WASTED_SHARE * size_bytes < layout.frozen_bytes:
            return (
                f"Of the {format_size(size_bytes)} of {name}, {format_size(layout.frozen_bytes)} "
                "are frozen parameters, which are saved again each time. To fix that, leave the "
                "parameters with `requires_grad=False` out of the saved state, and load it with "
                "`strict=False`. The price is that each start must get them from the base model."
            )
    return None


def near_timeout(case: Case, attempts: Sequence[Attempt]) -> str | None:
    ranks = [rank for attempt in attempts if attempt.world_size > 1 for rank in attempt.ranks]
    timeout_s = min(filter(None, (rank.identity.timeout_s for rank in ranks)), default=None)
    waits = [(save.stall_s, f"The save of step {save.step:,} took") for save in case.saves]
    waits += (
        (wait_s, f"The save of step {step:,} was cut off after")
        for rank in ranks
        for step, wait_s in _cut_off(rank.log)
    )
    longest_s, what = max(waits, default=(0.0, ""))
    if not (timeout_s and longest_s > timeout_s / 2):
        return None
    return (
        f"{what} {format_duration(longest_s)}, and a rank "
        f"that waits for it gives up after {format_duration(timeout_s)}, which ends the job. To "
        f"fix that, give `init_process_group` a `timeout` of at least "
        f"{format_duration(4 * longest_s)}. The price is that a real hang is found later."
    )


def _cut_off(log: ProcessLog) -> Iterator[tuple[int, float]]:
    """Yield the step and the time of each save that training waited for in vain."""
    for call in log.calls:
        if call.saves and call.has_failed and not call.in_background:
            yield call.step, call.end - call.start
    for begun in log.unfinished.values():
        if begun.at is not None and log.gone_at is not None:
            yield begun.step, log.gone_at - begun.at


def slow_resume(case: Case, _: Sequence[Written]) -> str | None:
    assert case.job
    if not (restart := usual_restart(case.job)):
        return None
    whole = f"Of a restart of {format_duration(restart.total_s)}"
    delay_s = restart.first_step_s - (case.job.step_s or restart.first_step_s)
    if delay_s > max(_LEAST_DELAY_S, restart.load_s, restart.base_s, restart.total_s / 5):
        return (
            f"{whole}, {format_duration(delay_s)} pass between the load and the first step. If "
            "the job reads past the batches that it has had, save its place in the data instead, "
            "as torchdata's `StatefulDataLoader` does. Compiling a model also counts here."
        )
    if restart.base_s > max(_LEAST_DELAY_S, restart.total_s / 2):
        return (
            f"{whole}, {format_duration(restart.base_s)} go to reading other weights than the "
            "checkpoint's, such as a base model. `ckptbench restore` on that model measures "
            "which storage and which load method are faster."
        )
    return None


def _steady_growth(values: Sequence[int], least: int) -> float | None:
    """Give the usual rise from one value to the next, if most rises reach `least` to the end."""
    rises = [later - earlier for earlier, later in pairwise(values)]
    if len(values) < _LEAST_TREND_SAVES or max(rises[-2:]) < least:
        return None
    mean = statistics.fmean(rises)
    is_steady = sum(rise >= least for rise in rises) >= _STEADY_SHARE * len(rises)
    return mean if is_steady and mean >= least else None


def _bytes_in_use(call: CallEvent) -> int:
    """A fragmented heap grows for some saves and then stops, which is no leak."""
    return (call.resident_bytes or 0) - call.freed_bytes


def _leak(case: Case, where: str, growth_bytes: float, free_bytes: int) -> str:
    assert case.job
    saves = int(max(free_bytes, 0) // growth_bytes)
    when = f", or {format_duration(saves * case.job.between_s)}" if case.job.between_s else ""
    return (
        f"The job's memory on {where} grows by {format_size(growth_bytes)} from each save to the "
        f"next. At that rate it is full after at most {counted(saves, 'more save')}{when}. To fix "
        "that, keep no reference to a state, or to its copy, once that is written."
    )


def _files_with_layouts(written: Sequence[Written]) -> Iterator[tuple[str, int, Layout]]:
    for act in (act for each in written[-1:] for act in each.writers):
        for path, number in act.call.layouts.items():
            if not (layout := act.log.layouts.get(number)):
                continue
            if path in act.call.files:
                yield os.path.basename(path), act.call.files[path], layout
            else:
                part = f"rank {act.rank.number}'s part of {os.path.basename(path)}"
                yield part, sum(act.call.files.values()), layout
