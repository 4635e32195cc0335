"""A gate's checks as JUnit XML: a test for each."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ckptbench.commands.gate.page import sentence
from ckptbench.commands.gate.verdicts import Check, Outcome
from ckptbench.report.document import printable


def to_junit(outcome: Outcome) -> str:
    kinds = [_kind(check) for check in outcome.checks]
    counts = {
        "tests": str(len(kinds)),
        "failures": str(kinds.count("failure")),
        "errors": str(kinds.count("error")),
        "skipped": str(kinds.count("skipped")),
    }
    root = Element("testsuites", counts, name="ckptbench")
    suite = SubElement(root, "testsuite", counts, name="ckptbench gate")
    for check, kind in zip(outcome.checks, kinds, strict=True):
        name = check.reason if check.rule == "budget" else check.metric or "case"
        name = f"{name} ({check.against})" if check.against != "history" else name
        test = SubElement(
            suite, "testcase", classname=printable(check.subject), name=printable(name or "")
        )
        message = printable(sentence(check))
        if kind:
            SubElement(test, kind, message=message, type=check.verdict).text = message
        else:
            SubElement(test, "system-out").text = message
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _kind(check: Check) -> str | None:
    if check.fails:
        return "error" if check.verdict == "incomparable" else "failure"
    return "skipped" if check.verdict in ("inconclusive", "incomparable") else None
