from rich.console import Console

from ckptbench.analysis.schema import CaseWarning
from ckptbench.cli.console import show
from ckptbench.commands.report.page import measured
from ckptbench.report.formats.terminal import to_terminal
from ckptbench.report.phrases import answer, warnings
from tests.support.results import make_case, make_result

EXPECTED = """\
[b]x
Training waits 100 ms for each save, which is durable after 1 s to 3 s (500 MB/s overall). \
A load takes 500 ms (2,000 MB/s).
Background saves are a best case: the trainer slept (see --compute) and no save waited for the \
one before (see --interval).
954 MiB in 4 files, 2 ranks on cuda; ext4 at /, O_DIRECT

       median     min     max  mean MB/s  first rank  last rank
---------------------------------------------------------------
stall  100 ms  100 ms  200 ms          -           -          -
save      2 s     1 s     3 s        500         1 s        2 s
load   500 ms  500 ms  500 ms      2,000      250 ms     500 ms
"""


def test_the_answer_comes_before_the_table():
    console = Console(width=140, color_system=None)
    with console.capture() as captured:
        case = make_case(saves=[1, 2, 3], stalls=[0.1, 0.1, 0.2], id="[b]x", strategy="async")
        for block in to_terminal(measured(make_result(case))):
            console.print(block)
    assert captured.get() == EXPECTED


def test_no_figure_of_an_answer_contradicts_another():
    said = answer(make_case(saves=[0.274, 0.274, 3], stalls=[0.276, 0.276, 3.1]))
    assert said.startswith("Training waits until each save is durable, which takes 274 ms to 3 s (")
    assert "276" not in said


def test_native_is_suggested_only_if_it_did_not_run():
    dcp = make_case(id="dcp", engine="dcp")
    dcp.warnings = [CaseWarning(code="client-bound", message="busy")]
    assert "--engine native" in str(warnings([dcp]))
    assert "--engine native" not in str(warnings([dcp, make_case()]))


def test_no_word_is_broken_on_a_narrow_screen(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    name = "a-vendor-with-a-very-long-name-indeed"
    cases = (make_case(id=s, target=s, saves=[n] * 5) for n, s in ((1, name), (3, "b")))
    show(measured(make_result(*cases)))
    assert capsys.readouterr().out.count(name) == 3
