"""`make gpu-check`, on a CPU."""

import os
import re
import signal
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu_checks import verdict_on
from benchmarks.harness import Setup
from tests.support.command import ROOT, wait_until


def gpu_check(folder, device):
    options = (f"DEVICE={device}", f"PYTHON={sys.executable}")
    places = f"ARGS=--folder {folder} --output {folder}/out"
    done = subprocess.run(["make", "gpu-check", *options, places], cwd=ROOT, capture_output=True)
    assert [path.name for path in folder.iterdir()] == ["out"]
    return done.returncode, (folder / "out/table.txt").read_text()


def test_it_names_what_to_install():
    bare = [sys.executable, "-S", "-m", "benchmarks.gpu_check"]
    done = subprocess.run(bare, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and "pip install msgspec numpy" in done.stderr


@pytest.mark.parametrize(
    ("rates", "verdict"),
    [
        ([94, 91, 94.5], "unclear"),
        ([60, 62, 61], "MISSED"),
        ([99, 101, 97], "ok"),
        ([60], "unclear"),
    ],
)
def test_only_a_miss_outside_its_interval_fails(tmp_path, rates, verdict):
    """The time is up after the given rounds, and those still count."""
    left = list(rates)

    def ours():
        if not left:
            raise TimeoutError
        return {"rate": left.pop()}

    medians = Setup(tmp_path, 5).in_turns({"ours": ours, "peer": lambda: {"rate": 100}})
    assert verdict_on(medians.row("", "rate", ["peer"], "ours", least=0.95)) == verdict


@pytest.mark.thorough
def test_rows_are_written_as_they_come(tmp_path):
    places = ("--folder", tmp_path, "--output", tmp_path / "out")
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device", "cpu", *places]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as running:
        table = tmp_path / "out/table.txt"
        wait_until(lambda: table.exists() and "native: sync" in table.read_text(), 120)
        assert running.poll() is None
        os.killpg(running.pid, signal.SIGINT)


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_the_whole_list_passes_on_a_cpu(tmp_path):
    code, table = gpu_check(tmp_path, "cpu")
    assert code == 0 and "No check failed" in table, table
    assert "not installed" not in table
    for check in ("megatron: async-process", "own_engine: async", "reshard-dcp", "drill", "train"):
        assert f"\n{check}" in table
    assert "\nrecord-trainer: sync" in table and "\nrecord-lightning: sync" in table
    assert "\ndrill-sound" in table and "\ndrill-random" in table
    assert "\nreplicas-dcp: share" in table and "\nreplicas-safetensors-tp: mmap" in table


@pytest.mark.thorough
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would pass")
def test_it_goes_on_past_failures(tmp_path):
    code, table = gpu_check(tmp_path, "cuda")
    assert code and "it needs a GPU" in table
    for check in ("native", "lightning", "own_engine", "shared-gpu", "train", "drill"):
        assert re.search(rf"^{check} +FAILED .*no GPU is available", table, re.M), check
