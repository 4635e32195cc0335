"""One ranked list of what to change in a job, from its recording, its drills and its diagnosis."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckptbench.analysis.schema import Case, Diagnosis, Fault, JobDiagnosis, Result
from ckptbench.analysis.warnings import FINDINGS_OF_JOBS
from ckptbench.commands.drill.job import page as drill_page
from ckptbench.commands.drill.job.sameness.page import DIVERGES, differences_in
from ckptbench.commands.fixcode import indented
from ckptbench.jobs.advice import code_for
from ckptbench.probe.stacks import STACKS
from ckptbench.report.document import Block, Heading, Line, Tone
from ckptbench.report.figures import duration, times
from ckptbench.units import counted, format_size, listed

_FIX, _PRICE = " To fix that, ", " The price "
_ORDER = ("safety", "time", "bytes")


class Action(NamedTuple):
    concerns: str
    evidence: tuple[str, ...]
    fix: str = ""
    """It goes on from "To fix that, "."""
    price: str = ""
    lines: Sequence[str] = ()
    """Code of its own. That of the fixes is printed once, after the list."""


class Evidence(NamedTuple):
    """The results of one job."""

    stack: str
    recording: Case | None = None
    drills: Sequence[Case] = ()
    diagnosis: Diagnosis | None = None


def evidence_in(results: Sequence[Result]) -> Evidence | None:
    """Give it if they are of one stack, and of at least two of the three commands."""
    cases = [case for result in results for case in result.cases]
    recordings = [case for case in cases if case.job and case.saves]
    drills = [case for case in cases if case.is_drilled_job]
    diagnoses = [r.diagnosis for r in results if r.diagnosis and r.diagnosis.job]
    stacks = {case.config.engine for case in (*recordings, *drills)}
    kinds = sum(map(bool, (recordings, drills, diagnoses)))
    stacks |= {each.job.engine for each in diagnoses if each.job and each.job.engine in STACKS}
    if len(recordings) + len(drills) + len(diagnoses) < len(results):  # Those have other verdicts.
        return None
    if kinds < 2 or len(stacks) > 1 or len(recordings) > 1 or len(diagnoses) > 1:
        return None
    return Evidence(stacks.pop(), next(iter(recordings), None), drills, next(iter(diagnoses), None))


def page(evidence: Evidence) -> Iterator[Block]:
    actions = ranked(evidence)
    yield from headline(actions, evidence.stack)
    yield from numbered(actions, evidence.stack)
    yield from (Line(sentence, "quiet") for sentence in _unchecked(evidence))


def headline(actions: Sequence[Action], stack_name: str) -> Iterator[Block]:
    stack = STACKS.get(stack_name)
    job = f"your {stack.title} job" if stack else "your job"
    risks = sum(action.concerns == "safety" for action in actions)
    if risks:
        more = f", and {len(actions) - risks:,} more to save time or bytes" * (len(actions) > risks)
        yield Heading(f"Make {counted(risks, 'change')} to keep {job} safe{more}.", "bad")
    elif actions:
        yield Heading(f"{counted(len(actions), 'change')} can save {job} time or bytes.")
    else:
        yield Heading(f"These results show nothing to change in {job}.")


def ranked(evidence: Evidence) -> list[Action]:
    """A fix that several findings call for stands once."""
    diagnosis = evidence.diagnosis
    warnings = diagnosis.job.findings if diagnosis and diagnosis.job else {}
    if evidence.recording:
        warnings = {warning.code: warning.message for warning in evidence.recording.warnings}
    found = [
        *_of_faults([fault for case in evidence.drills for fault in case.faults]),
        *(_of_changes(diagnosis.job) if diagnosis and diagnosis.job else ()),
        *_of_warnings(warnings, diagnosis),
    ]
    merged: dict[object, Action] = {}
    for action in sorted(found, key=lambda action: _ORDER.index(action.concerns)):
        same = (fix for fix in merged if action.fix and _is_one_fix(str(fix), action.fix))
        key = next(same, action.fix or action.evidence)
        if earlier := merged.get(key):
            action = earlier._replace(
                evidence=(*earlier.evidence, *action.evidence),
                fix=max(earlier.fix, action.fix, key=len),
                price=" ".join(dict.fromkeys(filter(None, (earlier.price, action.price)))),
            )
        merged[key] = action
    return list(merged.values())


def numbered(actions: Sequence[Action], stack: str) -> Iterator[Block]:
    for number, action in enumerate(actions, 1):
        tone: Tone = "bad" if action.concerns == "safety" else ""
        yield Line(f"{number}. {action.concerns.capitalize()}: {' '.join(action.evidence)}", tone)
        if action.fix:
            yield Line(f"To fix that, {action.fix}.", "good")
        yield from indented(action.lines)
        if action.price:
            yield Line(action.price)
    if lines := code_for(stack, (action.fix for action in actions)):
        yield Heading("The code for those fixes follows. Replace `...` with your own code.")
        yield from indented(lines)


def gains(job: JobDiagnosis) -> str:
    """Say what all the changes that were kept have gained together."""
    claims = []
    for noun, gain, name in (
        ("its stall", job.stall_gain, "stall_s"),
        ("a resume", job.load_gain, "load_s"),
    ):
        if gain:
            before, after = (duration(getattr(each, name)) for each in (job.today, job.changed))
            claims.append(f"{noun} falls from {before} to {after} ({times(gain.value)})")
    return ", and ".join(claims)


def _is_one_fix(one: str, other: str) -> bool:
    return one in other or other in one


def _of_faults(faults: Sequence[Fault]) -> Iterator[Action]:
    by_cure: dict[str | None, list[Fault]] = {}
    for fault in (each for each in faults if each.is_loss):
        by_cure.setdefault(fault.cure or fault.why, []).append(fault)
    for alike in by_cure.values():
        yield Action("safety", (drill_page.why(alike),), alike[0].cure or "")
    for each in differences_in(faults):
        if not each.is_allowed:
            yield Action("safety", (f"The job {DIVERGES}.", each.what), each.fix)
    if any(fault.saved_in_time is False for fault in faults):
        evidence = "The job completed no save within the notice of a preemption."
        yield Action("time", (evidence,), "have it save at its next step after a SIGTERM")
    for fault in (each for each in faults if each.left_behind):
        evidence = f"After a restart the job no longer deletes {listed(fault.left_behind, 3)}."
        yield Action("bytes", (evidence,), fault.cure or "")


def _of_changes(job: JobDiagnosis) -> Iterator[Action]:
    kept = [change for change in job.changes if change.is_kept]
    if job.changed and (job.stall_gain or job.load_gain):
        names = listed([change.name for change in kept], separator=" and ")
        yield Action(
            "time",
            (f"Give the job {names}: {gains(job)}.",),
            price=" ".join(filter(None, (change.price for change in kept))),
            lines=[line for change in kept for line in change.lines],
        )


def _of_warnings(by_code: Mapping[str, str], diagnosis: Diagnosis | None) -> Iterator[Action]:
    for code, concerns in FINDINGS_OF_JOBS.items():
        if code in by_code:
            said, has_price, price = by_code[code].partition(_PRICE)
            evidence, _, fix = said.partition(_FIX)
            price = (has_price + price).strip()
            if code == "engine-unsynced" and diagnosis:
                price = _price_of_syncing(diagnosis) or price
            yield Action(concerns, (evidence,), fix.removesuffix("."), price)


def _price_of_syncing(diagnosis: Diagnosis) -> str:
    if not (diagnosis.job and (today := diagnosis.job.today) and today.save_s > today.stall_s):
        return ""
    return (
        "Each save then waits for the storage, which in the diagnosis took "
        f"{duration(today.save_s - today.stall_s)} for {format_size(diagnosis.ladder_bytes)}."
    )


def _has_ended_early(drill: Case) -> bool:
    is_explained = drill.status == "ok" or any(fault.has_failed for fault in drill.faults)
    return bool(drill.drill and drill.drill.ended_early) or not is_explained


def _unchecked(evidence: Evidence) -> Iterator[str]:
    if not evidence.recording:
        yield "No recording is among these results, so the job's own costs were not measured."
    if not evidence.drills:
        yield "No drill is among these results, so the job's recovery was not tested."
    elif any(map(_has_ended_early, evidence.drills)):
        yield "A drill ended early, so some faults were not tried."
    if not evidence.diagnosis:
        yield "No diagnosis is among these results, so faster ways to save were not tried."
    elif not evidence.diagnosis.is_search_whole:
        yield "The diagnosis ran out of time, so some faster ways to save were not tried."
    for warning in evidence.recording.warnings if evidence.recording else ():
        if warning.code not in FINDINGS_OF_JOBS:
            yield warning.message
