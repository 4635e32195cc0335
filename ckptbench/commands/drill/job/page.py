"""A drill of a job: whether it comes back, why not, and what to do."""

import shlex
from collections.abc import Callable, Iterator, Sequence

from ckptbench.analysis.schema import Case, Drill, Fault
from ckptbench.commands.drill.job.crashpoints import page as crash_points
from ckptbench.commands.drill.job.sameness import page as sameness
from ckptbench.commands.fixcode import fix_code
from ckptbench.probe.stacks import STACKS
from ckptbench.report.document import Block, Heading, Line, ShellLine, Table
from ckptbench.report.figures import NONE, duration
from ckptbench.report.formats.junit import TestCase
from ckptbench.specs.drill import EVERY, GRACE_S, MOMENTS, POWER_CUT
from ckptbench.units import counted, listed

_NOUNS = {"kill": "kill", POWER_CUT: "power cut", "preempt": "preemption", "exception": "exception"}
MORE_DIGITS = "more-digits"
_MOMENTS = MOMENTS | {MORE_DIGITS: "that would show checkpoints being sorted as text"}
CommandFor = Callable[[str], str]
"""Gives the command that tries only one crash point."""
_OUTCOMES = {
    "resumed": "resumes from an older checkpoint",
    "diverged": "resumes from an older checkpoint",
    "started-over": "starts over",
    "cannot-start": "cannot start",
    "wrong-state": "comes back with a wrong state",
}


def _with_the_option(point: str) -> str:
    return f"ckptbench drill --crash-point {shlex.quote(point)} -- YOUR COMMAND"


def title(kind: str | None, when: str | None) -> str:
    return f"{_NOUNS.get(kind or '', 'crash')} {_MOMENTS.get(when or '', '')}"


def _title_of(fault: Fault) -> str:
    noun = _NOUNS.get(fault.kind or "", "crash")
    if fault.where:
        return f"{noun} {fault.where}"
    whose = "" if fault.rank is None else f" of rank {fault.rank}"
    noun = noun if fault.host is None else f"loss of host {fault.host}"
    return f"{noun}{whose} {_MOMENTS.get(fault.when or '', '')}"


def why(alike: Sequence[Fault]) -> str:
    """Give the sentence for faults that have one outcome and one cause."""
    first, faults = alike[0], _title_of(alike[0])
    if len(alike) > 1:
        faults += f", and after {counted(len(alike) - 1, 'other fault')}"
    article = "an" if faults.startswith("e") else "a"
    if not first.is_loss:
        return f"After {article} {faults}, the job {sameness.DIVERGES}. {first.why}"
    return f"After {article} {faults}, the job {_OUTCOMES[first.outcome or 'resumed']}: {first.why}"


def failure(faults: Sequence[Fault]) -> str:
    """Say in a line why a drill has failed."""
    if losses := [fault for fault in faults if fault.is_loss]:
        return why(losses[:1])
    differences = (each.what for each in sameness.differences_in(faults) if not each.is_allowed)
    return f"The job {sameness.DIVERGES}. {' '.join(differences)}"


def tests(case: Case) -> Iterator[TestCase]:
    assert case.drill
    for fault in case.faults:
        name, said = _title_of(fault), "\n".join(sameness.as_text([fault]))
        if fault.has_failed:
            yield TestCase(
                case.id, name, f"{failure([fault])}\n{said}", "failure", fault.outcome or ""
            )
        else:
            yield TestCase(case.id, name, f"{fault.outcome}\n{said}")
    for each in case.drill.skipped:
        yield TestCase(
            case.id, each.crash_point or title(each.kind, each.when), each.why, "skipped", "skipped"
        )


def page(case: Case, command_for: CommandFor = _with_the_option) -> Iterator[Block]:
    yield from opening(case, command_for)
    yield from details(case)
    yield from fix_code(case)


def opening(case: Case, command_for: CommandFor) -> Iterator[Block]:
    drill = case.drill
    assert drill
    stack = STACKS.get(case.config.engine)
    facts = [stack.title] if stack else []
    facts.append(
        counted(case.config.ranks, "rank") + f" on {drill.hosts:,} hosts" * (drill.hosts > 1)
    )
    job = f"Your job ({', '.join(facts)})"
    losses = [fault for fault in drill.faults if fault.is_loss]
    has_points = all(fault.when == EVERY for fault in drill.faults)
    tried = counted(len(drill.faults), "crash point" if has_points else "fault")
    tried += " that there was time for" * any(each.crash_point for each in drill.skipped)
    at = "at" if has_points else "in"
    if losses:
        yield Heading(f"{job} loses a completed checkpoint {at} {len(losses)} of {tried}.", "bad")
    elif any(fault.has_failed for fault in drill.faults):
        yield Heading(f"{job} {sameness.DIVERGES}.", "bad")
    elif case.status != "ok":
        yield Heading(f"The drill ended after only {tried}, from which your job came back.", "wary")
    else:
        yield Heading(f"{job} loses no completed checkpoint {at} {tried}{_most_lost(drill)}.")
    of_points = [fault for fault in drill.faults if fault.crash_point and fault.has_failed]
    yield from _causes([fault for fault in losses if not fault.crash_point])
    for alike in crash_points.by_cause(of_points):
        yield Line(why(alike))
        if alike[0].cure:
            yield Line(f"To fix that, {alike[0].cure}.", "good")
        yield ShellLine(f"  To try only that: {command_for(alike[0].crash_point or '')}", "quiet")
    others = [fault for fault in drill.faults if not (fault.crash_point and fault.has_failed)]
    yield from sameness.lines(others, has_headline=not losses, has_failures=bool(of_points))
    if drill.ended_early and any(fault.has_failed for fault in drill.faults):
        yield Line(f"The other faults were not tried: {drill.ended_early}", "wary")
    for fault in drill.faults:
        if fault.saved_in_time is not None:
            yield _notice(fault, case.config.grace_s or GRACE_S)
        if fault.left_behind:
            fix = f" To fix that, {fault.cure}." if fault.cure else ""
            yield Line(
                f"After a restart it no longer deletes {listed(fault.left_behind, 3)}, so older "
                f"checkpoints pile up with each restart.{fix}",
                "wary",
            )
        if fault.was_lucky:
            fix = f" To be safe, {fault.cure}." if fault.cure else ""
            yield Line(
                "No sync was seen in the job's save, so the power cut may have spared it by "
                f"chance.{fix}",
                "wary",
            )


def details(case: Case) -> Iterator[Block]:
    drill = case.drill
    assert drill
    headers = ("fault", "outcome", "at step", "steps lost", "start-up", "load")
    if all(fault.when == EVERY for fault in drill.faults):
        yield from crash_points.details(drill.faults, drill.skipped)
    else:
        yield Table(headers, [_row(fault) for fault in drill.faults], left=2)
    yield from sameness.tables(drill.faults)
    told = [fault for fault in drill.faults if not fault.crash_point]
    told += [alike[0] for alike in crash_points.by_cause(drill.faults) if alike[0].crash_point]
    by_error = {f.error: f for f in reversed(told) if f.error not in (f.why or "")}
    for error, fault in reversed(by_error.items()):
        yield Line(f"The job's error after the {_title_of(fault)}: {error}", "quiet")
    for each in (each for each in drill.skipped if not each.crash_point):
        yield Line(f"The {title(each.kind, each.when)} was skipped, as {each.why}.", "quiet")
    if drill.is_unguarded:
        yield Line(
            "This host lacks libseccomp or seccomp's user notifications. So no file was cut in the "
            "middle of a write, and files that the job's subprocesses write were not checked.",
            "wary",
        )
    if any(fault.kind == POWER_CUT and not fault.crash_point for fault in drill.faults):
        yield Line(
            "The drill simulated one possible outcome of a power cut, in which unwritten data is "
            "lost but every rename and deletion is kept. --when every tries the other outcomes.",
            "quiet",
        )


def _most_lost(drill: Drill) -> str:
    most = max((fault.steps_lost or 0 for fault in drill.faults), default=0)
    return f", and repeats at most {counted(most, 'step')}" if most else ""


def _causes(losses: Sequence[Fault]) -> Iterator[Line]:
    by_cure: dict[str | None, dict[object, list[Fault]]] = {}
    for fault in losses:
        by_cure.setdefault(fault.cure, {}).setdefault((fault.outcome, fault.why), []).append(fault)
    for cure, groups in by_cure.items():
        yield from (Line(why(alike)) for alike in groups.values())
        if cure:
            yield Line(f"To fix that, {cure}.", "good")


def _notice(fault: Fault, grace_s: float | None) -> Line:
    notice = f"the notice of {duration(grace_s)}"
    if not fault.saved_in_time:
        return Line(
            f"It completed no save within {notice}. Have it save at its next step after a SIGTERM, "
            "or ask for a longer notice. "
            "Slurm signals every process, so give each DataLoader a `worker_init_fn` that calls "
            "`signal.signal(signal.SIGTERM, signal.SIG_IGN)`.",
            "wary",
        )
    spare = "" if fault.margin_s is None else f", with {duration(fault.margin_s)} to spare"
    return Line(f"It saved within {notice}{spare}.")


def _row(fault: Fault) -> Sequence[str | Line]:
    outcome = fault.outcome or NONE
    if outcome == "resumed" and not (fault.matched_steps or fault.differences):
        outcome += " (no step compared)"
    return (
        _title_of(fault),
        Line(outcome, "bad" if fault.has_failed else ""),
        f"{fault.step:,}",
        NONE if fault.steps_lost is None else f"{fault.steps_lost:,}",
        duration(fault.restart_s),
        duration(fault.load_s),
    )
