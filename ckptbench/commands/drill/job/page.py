"""A drill of a job: whether it comes back, why not, and what to do."""

from collections.abc import Iterator, Sequence

from ckptbench.analysis.schema import Case, Drill, Fault
from ckptbench.commands.drill.job.sameness import page as sameness
from ckptbench.commands.fixcode import fix_code
from ckptbench.probe.stacks import STACKS
from ckptbench.report.document import Block, Heading, Line, Table
from ckptbench.report.figures import NONE, duration
from ckptbench.report.formats.junit import TestCase
from ckptbench.specs.drill import MOMENTS, POWER_CUT
from ckptbench.units import counted

_NOUNS = {"kill": "kill", POWER_CUT: "power cut", "preempt": "preemption", "exception": "exception"}
_OUTCOMES = {
    "resumed": "resumes from an older checkpoint",
    "diverged": "resumes from an older checkpoint",
    "started-over": "starts over",
    "cannot-start": "cannot start",
    "wrong-state": "comes back with a wrong state",
}


def title(kind: str | None, when: str | None, rank: int | None = None) -> str:
    whose = "" if rank is None else f" of rank {rank}"
    return f"{_NOUNS.get(kind or '', kind)}{whose} {MOMENTS.get(when or '', '')}"


def why(alike: Sequence[Fault]) -> str:
    """Give the sentence for faults that have one outcome and one cause."""
    first = alike[0]
    faults = title(first.kind, first.when, first.rank)
    if len(alike) > 1:
        faults += f", and after {counted(len(alike) - 1, 'other fault')}"
    article = "an" if faults.startswith("e") else "a"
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
        name, said = title(fault.kind, fault.when, fault.rank), "\n".join(sameness.as_text([fault]))
        if fault.has_failed:
            yield TestCase(
                case.id, name, f"{failure([fault])}\n{said}", "failure", fault.outcome or ""
            )
        else:
            yield TestCase(case.id, name, f"{fault.outcome}\n{said}")
    for each in case.drill.skipped:
        yield TestCase(case.id, title(each.kind, each.when), each.why, "skipped", "skipped")


def page(case: Case) -> Iterator[Block]:
    yield from opening(case)
    yield from details(case)
    yield from fix_code(case)


def opening(case: Case) -> Iterator[Block]:
    drill = case.drill
    assert drill
    stack = STACKS.get(case.config.engine)
    facts = [stack.title] if stack else []
    job = f"Your job ({', '.join([*facts, counted(case.config.ranks, 'rank')])})"
    losses = [fault for fault in drill.faults if fault.is_loss]
    tried = counted(len(drill.faults), "fault")
    if losses:
        yield Heading(f"{job} loses a completed checkpoint in {len(losses)} of {tried}.", "bad")
    elif any(fault.has_failed for fault in drill.faults):
        yield Heading(f"{job} {sameness.DIVERGES}.", "bad")
    elif case.status != "ok":
        yield Heading(f"The drill ended after only {tried}, from which your job came back.", "wary")
    else:
        yield Heading(f"{job} loses no completed checkpoint in {tried}{_most_lost(drill)}.")
    yield from _causes(losses)
    yield from sameness.lines(drill.faults, has_headline=not losses)
    if drill.ended_early and any(fault.has_failed for fault in drill.faults):
        yield Line(f"The other faults were not tried: {drill.ended_early}", "wary")
    for fault in drill.faults:
        if fault.saved_in_time is not None:
            yield _notice(fault, case.config.grace_s)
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
    yield Table(headers, [_row(fault) for fault in drill.faults], left=2)
    yield from sameness.tables(drill.faults)
    errors = (fault.error for fault in drill.faults if fault.error not in (fault.why or ""))
    yield from (Line(f"Its last error: {error}", "quiet") for error in dict.fromkeys(errors))
    for each in drill.skipped:
        yield Line(f"The {title(each.kind, each.when)} was skipped, as {each.why}.", "quiet")
    if drill.is_unguarded:
        yield Line(
            "This host lacks libseccomp or seccomp's user notifications. So no file was cut in the "
            "middle of a write, and files that the job's subprocesses write were not checked.",
            "wary",
        )
    if any(fault.kind == POWER_CUT for fault in drill.faults):
        yield Line(
            "The power cut is one possible outcome: it took the data that the kernel had not "
            "written, and left every rename and deletion.",
            "quiet",
        )


def _most_lost(drill: Drill) -> str:
    most = max((fault.steps_lost or 0 for fault in drill.faults), default=0)
    return f", and trains at most {counted(most, 'step')} again"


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
            "or ask for a longer notice.",
            "wary",
        )
    spare = "" if fault.margin_s is None else f", with {duration(fault.margin_s)} to spare"
    return Line(f"It saved within {notice}{spare}.")


def _row(fault: Fault) -> Sequence[str | Line]:
    return (
        title(fault.kind, fault.when, fault.rank),
        Line(fault.outcome or NONE, "bad" if fault.has_failed else ""),
        f"{fault.step:,}",
        NONE if fault.steps_lost is None else f"{fault.steps_lost:,}",
        duration(fault.restart_s),
        duration(fault.load_s),
    )
