"""A job's diagnosis: the lines to paste, and what they gained."""

from collections.abc import Iterator, Sequence

from ckptbench.analysis.schema import Diagnosis, JobDiagnosis, Trialled
from ckptbench.commands import actions
from ckptbench.commands.fixcode import indented
from ckptbench.probe.stacks import STACKS
from ckptbench.report.document import Block, Heading, Line, Table
from ckptbench.report.figures import NONE, duration
from ckptbench.units import counted, listed


def answer(diagnosis: Diagnosis, job: JobDiagnosis) -> Iterator[Block]:
    title = STACKS[job.engine].title if job.engine in STACKS else job.engine
    if not job.today:
        yield Heading("The time limit ended before the job was measured. Raise --time-limit.")
        return
    kept = [change for change in job.changes if change.is_kept]
    evidence = actions.Evidence(job.engine, diagnosis=diagnosis)
    listed_actions = actions.ranked(evidence)
    has_gained = job.changed and (job.stall_gain or job.load_gain)
    if len(listed_actions) > bool(has_gained):
        yield from actions.headline(listed_actions, job.engine)
        yield from actions.numbered(listed_actions, job.engine)
        yield from () if has_gained else [Line(_no_change(job, title))]
        yield from _beside_the_ceiling(job.today, job.ceiling, "Today the job")
    elif not (job.changed and has_gained):
        yield Heading(_no_change(job, title))
        yield from _beside_the_ceiling(job.today, job.ceiling, "The job")
    else:
        names = listed([change.name for change in kept], separator=" and ")
        yield Heading(f"Give your {title} job {names}: {actions.gains(job)}.")
        for change in kept:
            yield Line(f"For {change.name}:", "good")
            yield from indented(change.lines)
            if change.price:
                yield Line(change.price)
        yield from _beside_the_ceiling(job.changed, job.ceiling, "The job then")
    if not diagnosis.is_search_whole:
        yield Line("Some changes did not fit the time. A longer --time-limit may find more.")
    yield Line("A diagnosis tests speed. `ckptbench drill` tests that the job recovers.", "quiet")


def _no_change(job: JobDiagnosis, title: str) -> str:
    tried = [change for change in job.changes if change.times]
    if tried:
        changes = counted(len(tried), "change")
        return f"Of {changes} for {title}, none proved faster here."
    if job.changes:
        return f"No change for {title} could be tried."
    return "ckptbench knows no setting that makes this way of saving faster."


def _beside_the_ceiling(own: Trialled, ceiling: Trialled | None, who: str) -> Iterator[Line]:
    if ceiling:
        save, load = (min(ceiling.save_s / own.save_s, 1), min(ceiling.load_s / own.load_s, 1))
        yield Line(
            f"{who} gets {save:.0%} of the best save throughput of this storage, "
            f"and {load:.0%} for loads."
        )


def table(job: JobDiagnosis) -> Iterator[Block]:
    if not job.today:
        return
    rows = [_row("the job today", job.today, "")]
    rows += [_row(f"+ {c.name}", c.times, c.why_not or "kept") for c in job.changes]
    if job.changed:
        is_confirmed = job.stall_gain or job.load_gain
        rows.append(
            _row("all that was kept", job.changed, "confirmed" if is_confirmed else "not confirmed")
        )
    if job.ceiling:
        rows.append(_row("the ceiling", job.ceiling, ""))
    yield Table(("trial", "", "stall", "to durable", "resume"), rows, left=2)
    yield Line("These times are from replays on this target, not from the recording.", "quiet")


def _row(name: str, own: Trialled | None, verdict: str) -> Sequence[str]:
    if not own:
        return name, verdict, NONE, NONE, NONE
    return name, verdict, *map(duration, (own.stall_s, own.save_s, own.load_s))
