"""Print the code of the fixes that a recording or a drill recommends."""

from collections.abc import Iterable, Iterator

from ckptbench.analysis.schema import Case
from ckptbench.jobs.advice import code_for
from ckptbench.report.document import Block, Heading, ShellLine


def fix_code(case: Case) -> Iterator[Block]:
    faults = case.drill.faults if case.drill else []
    messages = [*(each.message for each in case.warnings), *(f.cure or "" for f in faults)]
    messages += (each.fix for fault in faults for each in fault.differences)
    if lines := code_for(case.config.engine, messages):
        yield Heading("The code for those fixes follows. Replace `...` with your own code.")
        yield from indented(lines)


def indented(lines: Iterable[str]) -> Iterator[ShellLine]:
    return (ShellLine(f"  {line}") for line in lines)
