"""A gate's checks as JUnit XML: a test for each."""

from ckptbench.commands.gate.page import sentence
from ckptbench.commands.gate.verdicts import Check, Outcome
from ckptbench.report.formats import junit


def to_junit(outcome: Outcome) -> str:
    return junit.to_junit("ckptbench gate", map(_test, outcome.checks))


def _test(check: Check) -> junit.TestCase:
    name = check.reason if check.rule == "budget" else check.metric or "case"
    name = f"{name} ({check.against})" if check.against != "history" else name
    return junit.TestCase(check.subject, name or "", sentence(check), _kind(check), check.verdict)


def _kind(check: Check) -> str | None:
    if check.fails:
        return "error" if check.verdict == "incomparable" else "failure"
    return "skipped" if check.verdict in ("inconclusive", "incomparable") else None
