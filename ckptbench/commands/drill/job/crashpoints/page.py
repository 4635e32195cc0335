"""The crash points of a save, grouped by what they lead to."""

from collections.abc import Iterator, Sequence

from ckptbench.analysis.schema import Fault, SkippedFault
from ckptbench.report.document import Block, Line, Table
from ckptbench.units import counted, listed


def by_cause(faults: Sequence[Fault]) -> list[list[Fault]]:
    """Group the failures that have one outcome and one fix. Each group begins with a restart."""
    groups: dict[object, list[Fault]] = {}
    for fault in sorted(faults, key=lambda each: bool(each.same_as)):
        if fault.has_failed:
            groups.setdefault((fault.outcome, fault.cure), []).append(fault)
    return list(groups.values())


def _words(fault: Fault) -> str:
    return f"{(fault.kind or '').replace('-', ' ')} {fault.where}"


def details(faults: Sequence[Fault], skipped: Sequence[SkippedFault]) -> Iterator[Block]:
    rows = []
    for fault in (each for each in faults if not each.same_as):
        twins = sum(each.same_as == fault.crash_point for each in faults)
        outcome = Line(fault.outcome or "", "bad" if fault.has_failed else "")
        rows.append((fault.crash_point or "", _words(fault), outcome, f"{twins:,}"))
    yield Table(("crash point", "fault", "outcome", "others like it"), rows, left=3)
    yield Line(
        f"{counted(len(rows), 'restart')} covered {counted(len(faults), 'crash point')}. The "
        "other points leave files that look the same to the job, or lack the same file.",
        "quiet",
    )
    if left_out := [each.crash_point for each in skipped if each.crash_point]:
        count = counted(len(left_out), "crash point")
        yield Line(f"--time-limit left out {count}: {listed(left_out, 10)}.", "wary")
