"""`report`, `compare`, `gate` and the exports take a recording."""

import csv
import json
import sys

import jsonschema
import pytest

import ckptbench
from tests.commands.report.test_html import drawn
from tests.support.command import ROOT, Ckptbench
from tests.support.jobs import loop

pytestmark = pytest.mark.xdist_group("recordings")
BODY = """
def save(step):
    time.sleep(float(sys.argv[1]))
    torch.save(model.state_dict(), f"out/{sys.argv[1]}-{step}.pt")
"""


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    with Ckptbench(tmp_path_factory.mktemp("recordings")) as command:
        name = loop(command, BODY)
        for label, sleep_s in (("old", 0), ("new", 1)):
            options = ("-o", f"{label}.json", "--label", f"build={label}")
            command("record", *options, sys.executable, name, sleep_s)
        command("record", "-o", "none.json", "true")
        yield command


def test_the_gate_fails_a_build_whose_save_code_got_slower(cli):
    failed = cli("gate", "new.json", "--baseline", "old.json", "--json", code=1).json
    assert {c["metric"]: c["verdict"] for c in failed["checks"]}["lost_s"] == "regression"
    cli("gate", "old.json", "--baseline", "new.json", "--metric", "lost_s")
    assert "no save was seen" in cli("gate", "none.json", "--baseline", "old.json", code=1).stdout


def test_compare_names_the_cheaper_build(cli):
    assert "build old" in cli("compare", "old.json", "new.json").stdout.splitlines()[0]


def test_it_is_replayed_on_two_stores_and_advice_sets_it_beside_them(cli):
    assert "replay the recording" in cli("advise", "old.json", "--gpus", 8, code=2).errors[0]
    for name in "ab":
        (cli.folder / name).mkdir()
    targets = ("--target", "a=a", "--target", "b=b", "--iterations", 2)
    done = cli("run", "--workload", "old.json", *targets, "-o", "stores.json")
    assert "torch.save gets" in done.stdout
    cases = json.loads((cli.folder / "stores.json").read_text())["cases"]
    assert [case["config"]["engine"] for case in cases] == ["torch", "native"] * 2
    assert all(case["one_stream"]["save_mb_s"] > 0 for case in cases)
    assert not [*cli.folder.glob("[ab]/*")]
    assert "your job today" in cli("advise", "old.json", "stores.json", "--gpus", 1).stdout


def test_a_diagnosis_starts_from_it(cli):
    options = ("--workload", "old.json", "--time-limit", "10min", "--json", "-o", "why.html")
    job = cli("diagnose", *options, "-o", "tuned.toml").json["diagnosis"]["job"]
    assert job["engine"] == "torch" and job["changes"][0]["times"]["stall_s"] > 0
    cli("plan", "--config", "tuned.toml")


def test_every_export_takes_it(cli):
    files = ("a.csv", "a.cases.csv", "a.ranks.csv", "a.series.csv", "a.md", "a.prom", "a.html")
    files += ("a.trace.json", "github-benchmark=b.json", "ray=r.json")
    for result in ("none.json", "new.json"):
        cli("report", result, *(f"--output={file}" for file in files))
    rows = list(csv.DictReader((cli.folder / "a.csv").open()))
    assert [row["step"] for row in rows] == ["4", "8", "12"] and float(rows[0]["lost_s"]) > 0.9
    trace = json.loads((cli.folder / "a.trace.json").read_text())["traceEvents"]
    assert {"step", "stall", "save"} <= {event["name"] for event in trace}
    schema = json.loads((ROOT / "docs/result.schema.json").read_text())
    jsonschema.validate(json.loads((cli.folder / "new.json").read_text()), schema)


def test_a_browser_draws_the_timeline(cli):
    page = drawn(cli.folder, ckptbench.load_results(cli.folder / "new.json"))
    assert "Steps and saves" in page and "save in progress" in page and "Your job" in page
