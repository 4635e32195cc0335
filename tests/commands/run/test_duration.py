import csv
from pathlib import Path

import pytest

from ckptbench import load_results
from tests.support.command import MODEL, TINY, wait_until
from tests.support.link import behind_link
from tests.support.servers import flags


@pytest.mark.parametrize(
    "method",
    [
        "--strategy sync,async-process",
        "--stream",
        pytest.param("--engine torch,dcp,safetensors,megatron", marks=pytest.mark.thorough),
    ],
)
def test_each_checkpoint_is_loaded_once_along_the_way_and_the_series_holds_every_byte(cli, method):
    options = (*MODEL, *method.split(), "--duration", "1.5s", "--keep-data", "-o", "r.series.csv")
    cases = cli("run", *options, "--json").json["cases"]
    rows = list(csv.DictReader((cli.folder / "r.series.csv").open()))
    for case in cases:
        saves, loads = case["saves"][1:], case["loads"]
        assert [load["step"] for load in loads] == [save["step"] for save in saves]
        assert len(saves) < 3 or loads[0]["started_at"] < saves[2]["started_at"]
        assert len(list(Path(case["location"]).iterdir())) == 2
        own = [row for row in rows if row["case"] == case["id"]]
        written, read = (sum(int(r[n]) for r in own) for n in ("written_bytes", "read_bytes"))
        stored = sum(save["stored_bytes"] for save in case["saves"])
        assert len(case["saves"]) * case["payload_bytes"] <= written < 1.1 * stored
        assert read >= len(loads) * case["payload_bytes"]


def test_a_killed_coordinator_leaves_a_result_that_opens_and_fails_a_gate(cli):
    running = cli.start("run", *TINY, "--strategy", "sync", "--duration", "1h", "-o", "r.json")
    wait_until((cli.folder / "r.json").exists)
    running.popen.kill()
    running.assert_nothing_left()
    shown = cli("report", "r.json").stdout
    assert "killed before its end" in shown and "A load takes" in shown
    cli("gate", "r.json", "--budget", "save_max_s<=1h", code=1)
    [case] = load_results(cli.folder / "r.json")[0].cases
    assert sum(bool(save.ranks) for save in case.saves) <= 200


def test_a_checkpoint_that_rots_during_the_run_ends_it_and_stays_as_evidence(cli):
    rot = "for f in $(find . -name '*.safetensors'); do printf xyz | dd of=$f bs=1 seek=9999 "
    rot += "conv=notrunc; done"
    done = cli("run", *TINY, "--strategy", "sync", "--duration", "1h", "--between", rot, code=4)
    assert "step-000002" in done.errors[0] and list(cli.folder.glob("*/*/step-000002/*/*"))


@pytest.mark.thorough
def test_the_fall_of_a_real_link_is_placed_and_both_rates_are_its_own(cli, s3):
    size = ("--workload", "gb", "--size-per-rank", "12MB", "--strategy", "sync", "--iterations", 10)
    with behind_link(s3, rate=lambda passed: 12e6 if passed < 152e6 else 4e6) as slowed:
        cli("run", *flags(slowed), *size, "--phases", "save", "-o", "r.json")
    drop = load_results(cli.folder / "r.json")[0].cases[0].summary.drop
    assert drop.from_step == 7
    assert (drop.before_mb_s, drop.after_mb_s) == pytest.approx((12, 4), rel=0.15)
    cli("gate", "r.json", "--budget", "save_max_s<=4s", code=1)
