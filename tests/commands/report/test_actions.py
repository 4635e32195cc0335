"""A job's recording, drill and diagnosis give one ranked list."""

import json
from pathlib import Path

from ckptbench.analysis.schema import CaseWarning, Drill, Fault, RecordedJob
from ckptbench.commands import actions
from ckptbench.commands.report.html import to_html
from ckptbench.report.formats.markdown import to_markdown
from tests.commands.diagnose.test_job import dcp_job, diagnosed, of_dcp
from tests.support.results import timed

SYNC = "have all ranks save inside `durable_together`"
FINDINGS = {
    "oversized": "Views. To fix that, clone them. The price is one copy.",
    "engine-unsynced": f"It is in memory. To fix that, {SYNC}. The price is the sync.",
    "waits-for-previous": "It waited. To fix that, save less often.",
}


def result_of(command, **fields):
    result = timed(1, 1, id=command, engine="dcp")
    result.command = command
    for name, value in fields.items():
        setattr(result.cases[0], name, value)
    return result


def recording():
    warnings = [CaseWarning(code=code, message=text) for code, text in FINDINGS.items()]
    return result_of("record", job=RecordedJob(stacks=["dcp"]), warnings=warnings)


def drill():
    loss = {"outcome": "cannot-start", "is_loss": True, "why": "<a> file is empty.", "cure": SYNC}
    fault = Fault(step=4, kind="power-cut", when="after-save", **loss)
    return result_of("drill", drill=Drill(faults=[fault], of_a_job=True))


def test_safety_comes_first_and_a_fix_stands_once():
    evidence = actions.evidence_in([recording(), drill()])
    first, *others = actions.ranked(evidence)
    assert (first.fix, first.price) == (SYNC, "The price is the sync.")
    assert "cannot start" in first.evidence[0] and first.evidence[1] == "It is in memory."
    assert [(each.concerns, each.fix) for each in others] == [
        ("time", "save less often"),
        ("bytes", "clone them"),
    ]
    text = to_markdown(actions.page(evidence))
    assert "Make 1 change to keep your DCP job safe, and 2 more to save time or bytes." in text
    assert "No diagnosis is among these results" in text
    page = to_html([recording(), drill()])
    assert page.index("Make 1 change") < page.index("The drill") and "<a> file" not in page


def test_results_of_two_stacks_or_beside_a_benchmark_give_no_list():
    other = timed(1, 1, engine="trainer")
    assert actions.evidence_in([recording(), drill(), other]) is None
    other.cases[0].drill = drill().cases[0].drill
    assert actions.evidence_in([recording(), other]) is None


def test_a_diagnosis_puts_its_recordings_risks_before_its_gain(tmp_path):
    path = Path(dcp_job(tmp_path))
    warnings = json.dumps([{"code": "engine-unsynced", "message": FINDINGS["engine-unsynced"]}])
    path.write_text(path.read_text().replace('"warnings": []', f'"warnings": {warnings}'))
    _, lines = diagnosed(str(path), of_dcp)
    assert lines[0] == "Make 1 change to keep your DCP job safe, and 1 more to save time or bytes."
    assert lines[1] == "1. Safety: It is in memory."
    assert any(line.startswith("2. Time: Give the job a background save") for line in lines)
