"""JUnit XML, which CI systems show as a list of tests."""

from collections.abc import Iterable
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ckptbench.report.document import printable


class TestCase(NamedTuple):
    group: str
    name: str
    message: str
    outcome: str | None = None
    """`failure`, `error` or `skipped`, and `None` for a pass."""
    kind: str = ""


def to_junit(title: str, cases: Iterable[TestCase]) -> str:
    cases = list(cases)
    outcomes = [each.outcome for each in cases]
    counts = {
        "tests": str(len(cases)),
        "failures": str(outcomes.count("failure")),
        "errors": str(outcomes.count("error")),
        "skipped": str(outcomes.count("skipped")),
    }
    root = Element("testsuites", counts, name="ckptbench")
    suite = SubElement(root, "testsuite", counts, name=title)
    for each in cases:
        test = SubElement(
            suite, "testcase", classname=printable(each.group), name=printable(each.name)
        )
        message = printable(each.message)
        if each.outcome:
            SubElement(test, each.outcome, message=message, type=each.kind).text = message
        else:
            SubElement(test, "system-out").text = message
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'
