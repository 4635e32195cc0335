from rich.console import Console

from ckptbench.report.formats.terminal import to_terminal
from ckptbench.report.pages.result import measured
from tests.support.results import make_case, make_result

EXPECTED = """\
[b]x
Stalls 100 ms, durable in 2 s (500 MB/s), loads in 500 ms (2,000 MB/s).
954 MiB in 4 files, 2 ranks on cuda; ext4 at /, direct I/O

       median     min     max   MB/s  first rank  last rank
-----------------------------------------------------------
stall  100 ms  100 ms  200 ms      -           -          -
save      2 s     1 s     3 s    500         1 s        2 s
load   500 ms  500 ms  500 ms  2,000      250 ms     500 ms
"""


def test_the_answer_comes_before_the_table():
    console = Console(width=80, color_system=None)
    with console.capture() as captured:
        case = make_case(saves=[1, 2, 3], stalls=[0.1, 0.1, 0.2], id="[b]x")
        for block in to_terminal(measured(make_result(case))):
            console.print(block)
    assert captured.get() == EXPECTED
