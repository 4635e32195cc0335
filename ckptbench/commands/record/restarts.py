"""A job's starts: what each restart took, and how much of all their time went into kept steps."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ckptbench.analysis.schema import JobStart, RecordedJob, Restart
from ckptbench.jobs.attempts import Act, Attempt
from ckptbench.jobs.resumes import load_s
from ckptbench.jobs.written import Written
from ckptbench.probe.call import Role

Span = tuple[float, float]


class Losses(NamedTuple):
    """Over all starts. The time in a scheduler's queue is no part of it."""

    running_s: float
    saves_s: float
    restarts_s: float
    redone_s: float
    interruptions: int

    @property
    def goodput(self) -> float:
        return max(1 - (self.saves_s + self.restarts_s + self.redone_s) / self.running_s, 0.0)

    @property
    def between_interruptions_s(self) -> float:
        return self.running_s / self.interruptions


def start_of(
    attempt: Attempt, checkpoints: Sequence[Written], resume: Sequence[Sequence[Act]]
) -> JobStart | None:
    """`resume` has each rank's calls that loaded and applied a checkpoint."""
    identity, ends = attempt.lead.identity, attempt.step_ends
    if identity.first_step_end is None or not ends:
        return None
    started = identity.born if identity.started is None else identity.started
    saved_steps = max((each.calls.step for each in checkpoints), default=0)
    last_end = max([ends[-1], *(act.end for each in checkpoints[-1:] for act in each.calls.acts)])
    return JobStart(
        running_s=max(last_end - started, 0.0),
        until_first_step_s=max(identity.first_step_end - started, 0.0),
        steps=len(ends),
        unsaved_steps=max(len(ends) - saved_steps, 0),
        base_bytes=_base_bytes(attempt, resume) if resume else 0,
        restart=_restart(attempt, started, identity.first_step_end, resume) if resume else None,
    )


def usual_restart(job: RecordedJob) -> Restart | None:
    restarts = sorted(filter(None, (each.restart for each in job.starts)), key=lambda r: r.total_s)
    return restarts[(len(restarts) - 1) // 2] if restarts else None


def losses_of(job: RecordedJob, saves_s: float) -> Losses | None:
    """Gives `None` for a job that started only once, or whose older starts were not timed."""
    if len(job.starts) < max(job.attempts, 2) or job.step_s is None:
        return None
    redone = sum(a.unsaved_steps if b.restart else a.steps for a, b in pairwise(job.starts))
    return Losses(
        running_s=sum(each.running_s for each in job.starts),
        saves_s=saves_s,
        restarts_s=sum(max(each.until_first_step_s - job.step_s, 0) for each in job.starts),
        redone_s=redone * job.step_s,
        interruptions=len(job.starts) - 1,
    )


def _restart(
    attempt: Attempt, started: float, first_step_end: float, resume: Sequence[Sequence[Act]]
) -> Restart:
    """Follow the rank that loaded for longest. Each moment counts for one part only."""
    own = max(resume, key=load_s)
    loaded_at = min(max(act.end for act in own), first_step_end)
    others = (a for a in attempt.acts if a.rank is own[0].rank and a.call.role is Role.LOAD)
    base = [(act.start, act.end) for act in others]
    base += ((read.start, read.end) for read in attempt.lead.log.model_reads)
    loads = [(act.start, act.end) for act in own]
    loading_s = _covered_s(loads, started, first_step_end)
    reading_s = _covered_s([*loads, *base], started, first_step_end)
    after_load_s = first_step_end - loaded_at - _covered_s(base, loaded_at, first_step_end)
    total_s = max(first_step_end - started, 0.0)
    return Restart(
        total_s=total_s,
        startup_s=max(total_s - reading_s - after_load_s, 0.0),
        base_s=max(reading_s - loading_s, 0.0),
        load_s=loading_s,
        first_step_s=max(after_load_s, 0.0),
    )


def _base_bytes(attempt: Attempt, resume: Sequence[Sequence[Act]]) -> int:
    """`from_pretrained` may itself call `torch.load`."""
    own, reads = resume[0], attempt.lead.log.model_reads
    others = (a for a in attempt.acts if a.rank is own[0].rank and a.call.role is Role.LOAD)
    apart = (a for a in others if a not in own and not any(r.start < a.end < r.end for r in reads))
    return sum(r.size_bytes for r in reads) + sum(sum(a.call.files.values()) for a in apart)


def _covered_s(spans: Iterable[Span], start: float, end: float) -> float:
    total_s = 0.0
    for begin, finish in sorted(spans):
        total_s += max(min(finish, end) - max(begin, start), 0.0)
        start = max(start, finish)
    return total_s
