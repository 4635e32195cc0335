"""`run` on good days, through the real command and real ranks."""

import csv
import json
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.command import ONCE, TINY
from tests.support.needs import program
from tests.support.servers import contents, flags


def codes(case):
    return {warning["code"] for warning in case["warnings"]}


def test_both_strategies_run_and_leave_nothing(cli, target):
    small = ("--size-per-rank", "22MiB", "--part-size", "5MiB", "--iterations", "2")
    result = cli("run", *flags(target), *small, "--json", "--label", "rack=7").json
    assert (result["status"], result["exit_code"], result["labels"]) == ("ok", 0, {"rack": "7"})
    assert [case["config"]["strategy"] for case in result["cases"]] == ["sync", "async"]
    for case in result["cases"]:
        ranks, saves, loads = case["config"]["ranks"], case["saves"], case["loads"]
        assert case["payload_bytes"] == ranks * 22 * 2**20
        assert [(s["step"], s["warmup"]) for s in saves] == [(1, True), (2, False), (3, False)]
        assert [(load["step"], load["verified"]) for load in loads] == [(2, True), (3, True)]
        seconds = saves[1]["save_s"] + saves[2]["save_s"]
        assert case["summary"]["save_mb_s"] == pytest.approx(
            2 * case["payload_bytes"] / seconds / 1e6
        )
        assert saves[0]["stored_bytes"] == loads[0]["read_bytes"] > case["payload_bytes"]
        assert len({rank["pid"] for rank in case["ranks"]}) == ranks
        assert "sandbox" not in codes(case)
    assert contents(target) == {}
    assert json.loads((cli.folder / f"results/{result['run_id']}.json").read_text()) == result


def test_the_default_target_is_the_current_folder_and_exports_go_by_extension(cli):
    done = cli("run", *TINY, "--iterations", 2, "-o", "out/r.CSV", "-o", "r.json")
    assert sorted(p.name for p in cli.folder.glob("[!.]*")) == ["out", "r.json"]
    rows = list(csv.DictReader((cli.folder / "out/r.CSV").open()))
    assert [row["kind"] for row in rows] == (["save"] * 3 + ["load"] * 2) * 2
    assert {row["strategy"] for row in rows} == {"sync", "async"}
    assert re.search(r"^async .* ms", done.stdout, re.M) and "p99" not in done.stdout
    assert "load 3:" in done.stderr and "\x1b" not in done.stderr and "warning" not in done.stdout


@pytest.mark.parametrize("backend", ["s3", "gcs"])
def test_a_sandbox_needs_no_set_up_and_says_what_it_is(cli, backend):
    done = cli("run", "--backend", backend, "--strategy", "async", *ONCE, "--json")
    [case] = done.json["cases"]
    assert "sandbox" in codes(case) and "measures no cloud" in done.stderr
    assert case["payload_bytes"] == case["config"]["ranks"] * 16 * 2**20
    done.assert_nothing_left()


@pytest.mark.parametrize(
    ("module", "device"), [("ckptbench", "cpu"), ("tests.support.standin", "cuda")]
)
def test_async_stores_the_tensors_that_sync_does_in_real_safetensors_files(cli, module, device):
    small = (
        "--size-per-rank",
        "14MiB",
        "--part-size",
        "1MiB",
        "--device",
        device,
        "--ranks",
        2,
        "--seed",
        11,
    )
    cases = cli("run", *small, "--iterations", 1, "--keep-data", "--json", module=module).json[
        "cases"
    ]
    files = [sorted(Path(case["location"]).glob("step-*/*/*.safetensors")) for case in cases]
    assert len(files[0]) == 2 * cases[0]["files"] == 88
    for one, other in zip(*files, strict=True):
        [(name, tensor)] = load_file(one).items()
        assert tensor.dtype == torch.float32
        assert torch.equal(tensor.view(torch.uint8), load_file(other)[name].view(torch.uint8))
    assert (cases[0]["summary"]["peak_device_bytes"] > 0) == (module != "ckptbench")


def test_retention_keeps_the_newest_and_warns_of_rereads(cli):
    options = ("--strategy", "async", "--keep-last", 2, "--iterations", 3, "--keep-data", "--json")
    [case] = cli("run", *TINY, *options, "--no-fsync", "--no-direct").json["cases"]
    assert sorted(os.listdir(case["location"])) == ["step-000003", "step-000004"]
    assert [load["step"] for load in case["loads"]] == [3, 4, 3]
    assert [save["retention_s"] is not None for save in case["saves"]] == [False, False, True, True]
    assert {"reread", "no-fsync", "cpu-stall", "best-case-stall"} <= codes(case)
    assert case["storage"]["io_mode"] == "buffered"


def test_every_file_and_folder_is_synced_before_the_manifest_appears(cli):
    log = cli.folder / "trace"
    strace = [program("strace"), "-f", "-y", "--seccomp-bpf", "-o", log, "-e", "fsync,/^rename"]
    options = ("--size-per-rank", "48MiB", "--strategy", "async", "--device", "cpu", *ONCE)
    [case] = cli("run", *options, "--keep-data", "--json", under=strace).json["cases"]
    before, after = re.split(r"rename.*manifest\.json\.tmp", log.read_text())
    step = Path(case["location"], "step-000001")
    expected = {str(p) for p in (*step.rglob("*"), step, *step.parents[:3])}
    synced = {path.removesuffix(".tmp") for path in re.findall(r"fsync\(\d+<(.*?)>", before)}
    assert expected <= synced
    assert re.search(rf"fsync\(\d+<{re.escape(str(step))}>", after)
