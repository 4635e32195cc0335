"""A recording: what each checkpoint costs the job, and where that time goes."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from ckptbench.analysis.figures.interval import best_interval_s
from ckptbench.analysis.figures.summary import median_or_none
from ckptbench.analysis.schema import Case, RecordedJob, RecordedSave, Save
from ckptbench.commands.record.figures import BACKGROUND, PREVIOUS
from ckptbench.commands.record.findings import ONE_WRITERS_SHARE, busiest_writer
from ckptbench.commands.record.restarts import losses_of, usual_restart
from ckptbench.probe import call
from ckptbench.probe.files import negligible_bytes
from ckptbench.probe.stacks import STACKS
from ckptbench.report.document import Block, Heading, Line, Table
from ckptbench.report.figures import NONE, duration
from ckptbench.units import counted, format_size, listed

_PHASES = {
    PREVIOUS: "waiting for the save before",
    call.COPYING: "gathering and copying",
    call.SERIALISING: "serialising into memory",
    call.WRITING: "writing",
    call.SYNCING: "syncing",
    call.WAITING: "waiting for other ranks",
    call.DELETING: "deleting",
    BACKGROUND: "waiting for the background",
    call.OTHER: "the rest of the save's calls",
}
_MOST_ROWS, _MOST_RANKS = 12, 8
_LEAST_SHOWN_S = 0.0005
_NOTABLE_SHARE = 0.1
_ALL_SHARE = 0.995
_UNEVEN = 2


def page(case: Case) -> Iterator[Block]:
    yield from opening(case)
    if case.saves:
        yield from details(case)


def opening(case: Case) -> Iterator[Block]:
    assert case.job
    yield Heading(answer(case))
    if case.saves:
        yield from _goodput(case, case.job)
        yield from (Line(text, "wary") for text in _qualifications(case, case.job))
        yield Line(_setting(case, case.job), "quiet")


def answer(case: Case) -> str:
    assert case.job
    if not case.saves:
        sentences = ["No save was seen.", case.job.why_no_save, _resume(case)]
    else:
        sentences = [
            _cost(case, case.job),
            _twice(case),
            _writers(case),
            _exports(case),
            _resume(case),
        ]
    return " ".join(filter(None, sentences))


def _cost(case: Case, job: RecordedJob) -> str:
    summary, loss_s = case.summary, usual_loss_s(case)
    names = [STACKS[name].title for name in job.stacks[:1] if name in STACKS]
    names += [STACKS[n].title for n in job.stacks[1:2] if n in STACKS and not STACKS[n].is_plain]
    who = ", ".join(filter(None, (" with ".join(names), counted(case.config.ranks, "rank"))))
    verb = "loses" if summary.lost_s else "waits"
    which = "each checkpoint" if len(case.saves) > 1 else "its one checkpoint"
    size = f" of {format_size(case.payload_bytes)}" if case.payload_bytes else ""
    losses_s = _losses_s(case.saves)
    amount = duration(loss_s)
    if max(losses_s) > _UNEVEN * statistics.median(losses_s):
        amount += f" on average ({duration(min(losses_s))} to {duration(max(losses_s))})"
    text = f"Your job ({who}) {verb} {amount} at {which}{size}"
    if job.between_s:
        share = loss_s / (loss_s + job.between_s)
        percent = f"{100 * share:.2g}%" if 1e-5 < share < 0.1 else f"{share:.0%}"
        text += f", which is {percent} of its time"
    return f"{text}."


def _exports(case: Case) -> str | None:
    if not case.exports:
        return None
    size = format_size(statistics.median(each.stored_bytes or 0 for each in case.exports))
    loss = duration(statistics.fmean(_losses_s(case.exports)))
    which = "at each of" if len(case.exports) > 1 else "at"
    return f"It also loses {loss} {which} {counted(len(case.exports), 'export')} of {size}."


def usual_loss_s(case: Case) -> float:
    """Take the mean, in which a rare slow checkpoint counts for all that it costs."""
    return statistics.fmean(_losses_s(case.saves))


def _losses_s(saves: Sequence[Save]) -> list[float]:
    """A save with no step after it counts as its stall and the usual rest."""
    beyond = (save.lost_s - save.stall_s for save in saves if save.lost_s is not None)
    usual_beyond_s = median_or_none(beyond) or 0.0
    return [save.lost_s or save.stall_s + usual_beyond_s for save in saves]


def _twice(case: Case) -> str | None:
    stored_bytes = statistics.median(save.stored_bytes or 0 for save in case.saves)
    if stored_bytes > 1.1 * case.payload_bytes:
        return f"With second copies, it stores {format_size(stored_bytes)}."
    return None


def _writers(case: Case) -> str | None:
    busiest = busiest_writer(case)
    if not busiest or case.config.ranks < 2 or len(case.ranks) < case.config.ranks:
        return None
    rank, share = busiest
    last = case.saves[-1]
    if sum(part.stored_bytes for part in last.ranks) > 1.5 * (last.stored_bytes or 0):
        return "Several ranks write the same files."
    if share >= _ALL_SHARE:
        return f"Rank {rank} writes all of it."
    if share >= ONE_WRITERS_SHARE or share > 1.15 / case.config.ranks:
        return f"Rank {rank} writes {share:.0%} of it."
    return "Its ranks share the writing evenly."


def _resume(case: Case) -> str | None:
    if not (resumes := case.summary.load_s):
        if not (case.job and (restart := usual_restart(case.job))):
            return None
        return f"A restart took {duration(restart.total_s)}, with a load that was not seen."
    read_bytes = sum(load.read_bytes or 0 for load in case.loads)
    fetched = sum(part.device_read_bytes or 0 for load in case.loads for part in load.ranks)
    is_on_disk = case.storage.filesystem in ("ext4", "xfs", "btrfs")
    cached = ", from the page cache" if is_on_disk and fetched < read_bytes / 100 else ""
    if not (case.job and (restart := usual_restart(case.job))):
        return f"A resume took {duration(resumes.median)}{cached}."
    base = f"{duration(restart.base_s)} to read other weights, " * (restart.base_s > _LEAST_SHOWN_S)
    return (
        f"A restart took {duration(restart.total_s)}: {duration(restart.startup_s)} to start up, "
        f"{base}{duration(restart.load_s)} to load the checkpoint{cached}, and "
        f"{duration(restart.first_step_s)} from then to the end of its first step."
    )


def _goodput(case: Case, job: RecordedJob) -> Iterator[Line]:
    if not (losses := losses_of(job, sum(_losses_s(case.saves)))):
        return
    best_s = best_interval_s(usual_loss_s(case), losses.between_interruptions_s)
    now = f", where it now saves every {duration(job.between_s)}" if job.between_s else ""
    yield Line(
        f"Over its {job.attempts:,} starts, {losses.goodput:.0%} of {duration(losses.running_s)} "
        f"went into steps that were kept. It lost {duration(losses.saves_s)} to saves, "
        f"{duration(losses.restarts_s)} to starting, and {duration(losses.redone_s)} to steps that "
        f"it did again. At {counted(losses.interruptions, 'interruption')} in that time, it would "
        f"lose least by saving every {duration(best_s)}{now}."
    )


def _recorded(case: Case) -> list[RecordedSave]:
    return [save.recorded for save in case.saves if save.recorded]


def _qualifications(case: Case, job: RecordedJob) -> Iterator[str]:
    recorded = _recorded(case)
    if inferred := sum(each.is_inferred for each in recorded):
        yield (
            f"No known call made {inferred:,} of the {counted(len(recorded), 'save')} (marked *). "
            "Each is a slow step that wrote many bytes, so its time and its size are estimates, "
            "and whether it is durable was not seen."
        )
    if any(each.background_phases and not each.phases for each in recorded):
        yield (
            "The job saves from a thread of its own. The recorder cannot see it copy the state "
            "or wait for that thread, so those times count as lost, and not as the stall."
        )
    if any(each.is_past_last_step for each in recorded):
        yield (
            f"No optimizer step was seen after step {case.saves[-1].step:,}, as when steps run in "
            "compiled code. For the later saves, only the wait in their calls is known."
        )
    elif not case.summary.lost_s:
        cause = "no usual step followed a save" if job.steps else "no optimizer's step was seen"
        yield f"That is only the wait in the save's calls, as {cause}."
    if (wait_s := median_or_none(each.device_wait_s for each in recorded) or 0) > 0.001:
        yield (
            f"Each save's calls also wait {duration(wait_s)} for steps that the GPU has yet to "
            "finish. That is training time, and is left out."
        )
    if evaluations := [each.evaluation_s for each in recorded if each.evaluation_s > 0.001]:
        yield (
            f"Evaluation took {duration(statistics.median(evaluations))} beside "
            f"{counted(len(evaluations), 'save')}, and is left out."
        )
    outside_s = median_or_none(each.outside_s for each in recorded) or 0
    lost_s = case.summary.lost_s.median if case.summary.lost_s else 0
    if outside_s > max(_NOTABLE_SHARE * lost_s, 2 * job.step_noise_s, 0.005):
        yield (
            f"{duration(outside_s)} of the loss is spent in the job's own code around the save. It "
            "may include evaluation or the start of an epoch, which could not be told apart."
        )


def _setting(case: Case, job: RecordedJob) -> str:
    parts = [counted(len(case.saves), "checkpoint")]
    if job.between_steps:
        parts[0] += f", one every {counted(job.between_steps, 'step')}"
    if job.attempts > 1:
        parts[0] += f", in {job.attempts} attempts"
    if job.step_s is not None:
        parts.append(f"a usual step takes {duration(job.step_s)} on {case.config.device}")
    if case.location:
        kind = f" ({case.storage.filesystem})" if case.storage.filesystem else ""
        parts.append(f"saved in {case.location}{kind}")
    if job.unfinished_saves:
        parts.append(f"{counted(job.unfinished_saves, 'save')} did not finish")
    if job.other_saves:
        parts.append(
            f"left out because they are not checkpoints: {counted(job.other_saves, 'other save')}"
        )
    return "; ".join(parts)


def details(case: Case) -> Iterator[Block]:
    yield _checkpoints(case.saves)
    yield from _notes_on_durability(case)
    if rows := _phase_rows(case):
        yield Table(("where the time goes", "training waits", "in the background"), rows)
    if case.config.ranks > 1:
        yield _ranks(case)


def _size(size_bytes: float | None) -> str:
    return NONE if size_bytes is None else format_size(size_bytes)


def _checkpoints(saves: Sequence[Save]) -> Table:
    rows = list(map(_checkpoint_row, saves))
    if len(rows) > _MOST_ROWS:
        half = _MOST_ROWS // 2
        left_out = (f"{len(rows) - 2 * half:,} more", *[""] * (len(rows[0]) - 1))
        rows = [*rows[:half], left_out, *rows[-half:]]
    headers = ("step", "stall", "lost", "durable after", "size", "files", "unsynced", "memory rise")
    return Table(headers, rows)


def _checkpoint_row(save: Save) -> Sequence[str]:
    recorded = save.recorded or RecordedSave(start_s=0)
    step = f"after {save.step:,}" if recorded.is_past_last_step else f"{save.step:,}"
    return (
        f"{step}*" if recorded.is_inferred else step,
        *map(duration, (save.stall_s, save.lost_s, save.save_s)),
        _size(save.stored_bytes),
        f"{recorded.files:,}" if recorded.files else NONE,
        _size(save.unsynced_bytes),
        _size(recorded.host_rise_bytes),
    )


def _notes_on_durability(case: Case) -> Iterator[Line]:
    unseen = [save for save in case.saves if save.save_s is None]
    if any(save.unsynced_bytes is not None for save in unseen):
        yield Line(
            "A dash means that the files were still in the page cache when they were last checked.",
            "quiet",
        )
    elif unseen and case.storage.filesystem:
        text = (
            f"On this {case.storage.filesystem}, the time until a save is durable is known only "
            "if the job calls fsync."
        )
        yield Line(text, "quiet")
    last = case.saves[-1]
    is_nearly_synced = 0 < (last.unsynced_bytes or 0) <= negligible_bytes(last.stored_bytes or 0)
    if last.recorded and last.save_s is not None and is_nearly_synced:
        yield Line(
            f"The tensors were synced, but not all of {listed(last.recorded.unsynced_files)}. A "
            "resume may need that too.",
            "wary",
        )


def _phase_rows(case: Case) -> list[Sequence[str]]:
    recorded = [each for each in _recorded(case) if not each.is_inferred]

    def median(of: Callable[[RecordedSave], float | None]) -> str:
        seconds = median_or_none(map(of, recorded)) or 0
        return duration(seconds) if seconds >= _LEAST_SHOWN_S else NONE

    def row(name: str, label: str) -> Sequence[str]:
        waited = median(lambda each: each.phases.get(name, 0.0))
        return label, waited, median(lambda each: each.background_phases.get(name, 0.0))

    rows = [row(name, label) for name, label in _PHASES.items()]
    rows.append(("the job's own code around it", median(lambda each: each.outside_s), NONE))
    rows.append(("slower steps during and after it", median(lambda each: each.slowdown_s), NONE))
    return [row for row in rows if set(row[1:]) != {NONE}]


def _ranks(case: Case) -> Table:
    hosts = {info.rank: info.host for info in case.ranks}
    parts = sorted(case.saves[-1].ranks, key=lambda part: -part.stored_bytes)[:_MOST_RANKS]
    rows = [
        (
            str(part.rank),
            hosts.get(part.rank, NONE),
            duration(part.stall_s),
            format_size(part.stored_bytes),
            NONE if part.files is None else f"{part.files:,}",
            _size(part.host_rise_bytes),
        )
        for part in sorted(parts, key=lambda part: part.rank)
    ]
    title = "rank" if len(case.saves[-1].ranks) <= _MOST_RANKS else "largest ranks"
    return Table((title, "host", "last stall", "wrote", "files", "memory rise"), rows, left=2)
