"""`run --rounds`."""

import re
from pathlib import Path

from tests.support.command import ONCE, TINY

TWO = ("--target", "a=a", "--target", "b=b", "--strategy", "sync", "--ranks", 1, *TINY)


def test_cases_take_turns_and_the_gate_counts_one_run(cli):
    run = cli("run", *TWO, *ONCE, "--rounds", 3, "-o", "old.json", "--json")
    assert "".join(re.findall(r"\[\d/6\] (\w)-", run.stderr)) == "abbaab"
    for case in run.json["cases"]:
        assert [(save["step"], save["round"]) for save in case["saves"]] == [(1, 1), (2, 2), (3, 3)]
        assert [load["round"] for load in case["loads"] if load["verified"]] == [1, 2, 3]
    assert cli("compare", "old.json", "--json").json["paired"]
    cli("run", *TWO, *ONCE, "-o", "new.json")
    gate = cli("gate", "new.json", "--baseline", "old.json", "--max-slowdown", "99999%", "--json")
    assert {check["baseline_runs"] for check in gate.json["checks"]} == {1}
    assert not [*(cli.folder / "a").iterdir(), *(cli.folder / "b").iterdir()]


def test_retention_and_the_plan_count_all_rounds(cli):
    options = (*TWO[4:], "--iterations", 2, "--warmup", 0, "--rounds", 2, "--keep-data", "--json")
    assert cli("plan", *options).json["cases"][0]["needs"]["checkpoints"] == 4
    [case] = cli("run", *options, "--keep-last", 3).json["cases"]
    assert sorted(path.name[-1] for path in Path(case["location"]).iterdir()) == ["2", "3", "4"]


def test_a_case_that_failed_leaves_the_turns(cli):
    failing = ("--inject", "error:rank=0,step=2", "--rounds", 3, "--json")
    [case] = cli("run", *TWO[4:], *ONCE, *failing, code=3).json["cases"]
    assert (case["status"], len(case["saves"])) == ("failed", 1)
