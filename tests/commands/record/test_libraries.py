"""Checkpoint libraries, compared with their files and the job's own timer, and their advice."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from benchmarks.record import own_times_s
from ckptbench.jobs import advice as catalog
from ckptbench.probe.stacks.advice import Setup
from tests.advice.paste import pasted
from tests.advice.running import printed_code
from tests.support.jobs import JOBS, TWO_RANKS, bytes_in, codes, drilled, message, recorded
from tests.support.needs import thorough

LIBRARIES = ("torchsnapshot", "torch-checkpointing")


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("strategy", ["async", thorough("sync")])
def test_each_save_is_counted_and_measured(cli, library, strategy):
    job = (JOBS / "library_job.py", "out", library, "--steps", 18, "--step-s", 0.1)
    how = ("--timer", "timer", *["--sync"] * (strategy == "sync"))
    _, case = recorded(cli, sys.executable, *job, *how)
    assert case["config"]["engine"] == library and case["config"]["strategy"].startswith(strategy)
    assert [save["step"] for save in case["saves"]] == [4, 8, 12, 16]
    for save, own_s in zip(case["saves"], own_times_s(cli.folder / "timer", "save"), strict=True):
        stored_bytes = bytes_in(cli.folder / f"out/step-{save['step']}")
        assert save["stored_bytes"] == pytest.approx(stored_bytes, rel=0.01)
        assert save["stall_s"] <= own_s and save["recorded"]["written_s"]
    assert cli("verify", "--latest", "out").stdout.endswith("/step-16\n")
    max(filter(Path.is_file, cli.folder.glob("out/step-16/**/*")), key=os.path.getsize).unlink()
    assert cli("verify", "--latest", "out").stdout.endswith("/step-12\n")


@pytest.mark.parametrize("steps", [9, thorough(8)])
def test_waiting_for_the_last_save_after_training_is_no_stall(cli, steps):
    job = (JOBS / "library_job.py", "out", "torch-checkpointing", "--width", 1536)
    _, case = recorded(cli, sys.executable, *job, "--steps", steps, "--timer", "timer")
    assert case["saves"][-1]["stall_s"] <= own_times_s(cli.folder / "timer", "save")[-1]


@pytest.mark.thorough
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("when", ["step", "background"])
def test_a_sound_job_passes_its_drill(cli, library, when):
    _, [fault] = drilled(cli, "library", library, "--step-s", 0.05, options=("--when", when))
    assert (fault["outcome"], fault["resumed_from_step"]) == ("resumed", 8 if when == "step" else 4)


def with_advice(cli, name, lines):
    shutil.copy(JOBS / "common.py", cli.folder)
    (cli.folder / "fixed_job.py").write_text(pasted((JOBS / f"{name}_job.py").read_text(), lines))
    return cli.folder / "fixed_job.py"


def assert_survives_a_power_cut(cli, *command):
    fault = ("--fault", "power-cut", "--when", "after-save")
    [case] = cli("drill", "--json", "--target", "target", *fault, "--", *command).json["cases"]
    assert [(f["outcome"], f["was_lucky"]) for f in case["drill"]["faults"]] == [("resumed", False)]


@pytest.mark.thorough
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_background_save_that_is_committed_as_advised_survives_a_power_cut(cli, library, on_disk):
    done, case = recorded(cli, sys.executable, JOBS / "library_job.py", "out", library)
    assert "call `commit(path)`" in message(case, "engine-unsynced")
    job = with_advice(cli, "library", printed_code(done.stderr.partition("The code for")[2]))
    assert_survives_a_power_cut(cli, sys.executable, job, "{folder}", library, "--commit")


@pytest.mark.parametrize("is_offered", [thorough(False), True])
def test_torchtitan_is_measured_with_and_without_its_offer(cli, is_offered):
    [offer] = catalog.offers_for(Setup("torchtitan"))
    job = with_advice(cli, "titan", offer.code() if is_offered else ())
    shape = ("--steps", 14, "--step-s", 0.1, "--timer", "timer")
    _, case = recorded(cli, *TWO_RANKS, job, "out", *shape)
    assert case["job"]["stacks"] == ["torchtitan", "dcp"]
    assert case["config"]["strategy"] == ("async" if is_offered else "sync")
    assert [save["step"] for save in case["saves"]] == [4, 8, 12]
    for save, own_s in zip(case["saves"], own_times_s(cli.folder / "timer", "save"), strict=True):
        stored_bytes = bytes_in(cli.folder / f"out/checkpoint/step-{save['step']}")
        assert save["stored_bytes"] == pytest.approx(stored_bytes, rel=0.01)
        assert save["stall_s"] <= own_s
    assert "frozen-saved" not in codes(case)


@pytest.mark.thorough
def test_torchtitan_is_diagnosed_in_its_own_settings_and_its_frozen_weights_are_found(cli):
    job = (JOBS / "titan_job.py", "out", "--frozen", "--layers", 12, "--step-s", 0.2)
    _, case = recorded(cli, *TWO_RANKS, *job)
    assert "'s part of step-12" in message(case, "frozen-saved")
    found = cli("diagnose", "--workload", "job.json", "--time-limit", "60s", "--json").json
    assert found["diagnosis"]["job"]["engine"] == "torchtitan"
    assert [each["name"] for each in found["diagnosis"]["job"]["changes"]] == ["a background save"]


@pytest.mark.thorough
def test_torchtitan_with_its_fix_survives_a_power_cut(cli, on_disk):
    sentences = [fix.sentence for fix in catalog.advice_of("torchtitan").fixes]
    job = with_advice(cli, "titan", catalog.code_for("torchtitan", sentences))
    assert_survives_a_power_cut(cli, *TWO_RANKS, job, "{folder}", "--steps", 20)


@pytest.mark.thorough
def test_megatrons_torch_dcp_format_in_the_background(cli):
    job = (JOBS / "megatron_job.py", "out", "--torch-dcp", "--steps", 10, "--step-s", 0.1)
    _, case = recorded(cli, *TWO_RANKS, *job)
    assert (case["config"]["engine"], case["config"]["strategy"][:5]) == ("megatron", "async")
    assert [save["step"] for save in case["saves"]] == [4, 8]
    assert case["payload_bytes"] == pytest.approx(bytes_in(cli.folder / "out/step-8"), rel=0.01)
