"""`make gpu-check`, on a CPU."""

import subprocess
import sys

import pytest
import torch

from tests.support.command import ROOT

pytestmark = pytest.mark.thorough


def gpu_check(folder, device):
    options = (f"DEVICE={device}", f"PYTHON={sys.executable}")
    places = f"ARGS=--folder {folder} --output {folder}/out"
    done = subprocess.run(["make", "gpu-check", *options, places], cwd=ROOT, capture_output=True)
    assert [path.name for path in folder.iterdir()] == ["out"]
    return done.returncode, (folder / "out/table.txt").read_text()


@pytest.mark.timeout(600)
def test_the_whole_list_passes_on_a_cpu(tmp_path):
    code, table = gpu_check(tmp_path, "cpu")
    assert code == 0 and "No check failed" in table, table
    for check in ("megatron: async-process", "own_engine: async", "reshard-dcp", "drill", "train"):
        assert f"\n{check}" in table


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would pass")
def test_it_goes_on_past_failures(tmp_path):
    code, table = gpu_check(tmp_path, "cuda")
    assert code and table.count("no GPU is available") == 9 and "it needs a GPU" in table
