"""Whole runs on a real GPU. They need neither a server nor a cloud SDK."""

from pathlib import Path

import pytest
import torch

from ckptbench.errors import gpu_failure
from ckptbench.specs.strategies import STRATEGIES
from tests.support.gpu import GPU

pytestmark = GPU
SMALL = ("--size-per-rank", "96MiB", "--iterations", "2", "--seed", "3", "--keep-data", "--json")


def test_ranks_share_gpus_round_robin_and_verify(cli):
    gpus = torch.cuda.device_count()
    for case in cli("run", *SMALL, "--ranks", gpus + 1).json["cases"]:
        assert [r["device"] for r in case["ranks"]] == [f"cuda:{n % gpus}" for n in range(gpus + 1)]
        assert case["summary"]["peak_device_bytes"] >= 96 * 2**20
        assert [load["verified"] for load in case["loads"]] == [True, True]
        assert "cpu-stall" not in {warning["code"] for warning in case["warnings"]}


def test_a_gpu_writes_the_bytes_that_a_cpu_does_and_a_cpu_restores_them(cli):
    gpu, cpu = (
        cli("run", *SMALL, "--ranks", 1, "--strategy", "async", "--device", device).json["cases"][0]
        for device in ("cuda", "cpu")
    )
    name = "step-000003/rank-00000/large-00001.safetensors"
    assert Path(gpu["location"], name).read_bytes() == Path(cpu["location"], name).read_bytes()
    cli("restore", gpu["location"], "--device", "cpu")


@pytest.mark.parametrize("engine", ["native", "torch", "dcp"])
def test_every_strategy_is_verified_beside_real_training(cli, engine):
    work = ("--workload", "llama-tiny", "--device", "cuda", "--ranks", 2, "--compute", "train")
    sweep = ("--engine", engine, "--strategy", ",".join(STRATEGIES), "--iterations", 2)
    cases = cli("run", *work, *sweep, "--keep-data", "--json").json["cases"]
    for case in cases:
        assert [load["verified"] for load in case["loads"]] == [True, True]
        for rank in (rank for save in case["saves"] for rank in save["ranks"]):
            assert rank["step_s"] > 0 and rank["slowdown_s"] is not None
    if engine != "torch":
        cli("restore", cases[0]["location"], "--device", "cuda", "--ranks", 3, "--tp", 3)


def test_dcps_pinned_stager_is_verified(cli):
    sweep = ("--strategy", "async,async-process,async-overlap", "--dcp-stager", "reused")
    work = ("--workload", "llama-tiny", "--engine", "dcp", "--ranks", 2, "--iterations", 2)
    for case in cli("run", *work, *sweep, "--json").json["cases"]:
        assert [load["verified"] for load in case["loads"]] == [True, True]


def test_a_full_gpu_is_called_that():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**50, dtype=torch.uint8, device="cuda")
    assert "its GPU ran out of memory" in str(gpu_failure(raised.value))
