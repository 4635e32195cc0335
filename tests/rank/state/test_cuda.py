"""The CUDA path, on a stand-in for three GPUs that is as late and as strict as CUDA may be."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from ckptbench.rank.engines.native import NativeEngine
from ckptbench.rank.engines.stacks.holders import Moments, StackEngine
from ckptbench.rank.existing.loop import _Replica
from ckptbench.rank.existing.memory import Memory
from ckptbench.rank.state.cuda import CudaDevice
from ckptbench.rank.state.pattern import Pattern
from ckptbench.rank.state.state import State
from ckptbench.rank.state.training import SmallTransformer
from ckptbench.specs.strategies import STRATEGIES
from ckptbench.workloads.image import lay_out
from ckptbench.workloads.shards import FilePlan, Shard
from tests.support import standin
from tests.support.command import ONCE, ROOT
from tests.support.engines import PLAIN, engine_file
from tests.support.jobs import codes, message
from tests.support.models import safetensors_model
from tests.support.needs import thorough

WORK = ("--workload", "llama-tiny", "--scale", "1e-4", "--optimizer", "none", "--step-time", 0)
ALL = ",".join(STRATEGIES)


@pytest.fixture
def gpus(cli):
    def command(*arguments, code=0, env=None, **settings):
        env = {f"STAND_IN_{name.upper()}": str(v) for name, v in settings.items()} | (env or {})
        return cli(*arguments, "--json", module="tests.support.standin", env=env, code=code)

    return command


@pytest.mark.parametrize(
    ("engines", "strategies", "count"),
    [
        ("native,torch,safetensors,mine.py", ALL, 20),
        ("dcp", "sync,async,async-overlap,staged", 4),
        ("megatron,native", "async", 2),
        thorough("dcp", "async-process", 1),
        thorough("megatron", "sync,async-process", 2),
    ],
    ids=["files", "dcp", "megatron-then-native", "dcp-worker", "megatron-worker"],
)
def test_every_engine_and_strategy_is_verified_on_the_ranks_own_gpu(
    cli, gpus, engines, strategies, count
):
    engine_file(cli, PLAIN)
    sweep = ("--engine", engines, "--strategy", strategies, "--iterations", 1, "--ranks", 2)
    cases = gpus("run", *WORK, *sweep).json["cases"]
    assert len(cases) == count
    for case in cases:
        assert [rank["device"] for rank in case["ranks"]] == ["cuda:0", "cuda:1"]
        assert case["summary"]["peak_device_bytes"] and case["loads"][0]["verified"]
        assert "shared-gpu" not in codes(case)


def test_small_files_between_large_ones_are_saved_as_a_cpu_saves_them(cli, gpus):
    sizes = {"a": (40, "1000B"), "b": (1, "2MiB"), "c": (3, "700KiB")}
    groups = (
        f'[[files]]\nname = "{k}"\ncount = {n}\nsize = "{s}"\n' for k, (n, s) in sizes.items()
    )
    (cli.folder / "files.toml").write_text("".join(groups))
    options = ("--workload", "files.toml", "--ranks", 2, "--strategy", "sync", "--keep-data")
    [case] = gpus("run", *options, "--iterations", 2, "--step-time", 0).json["cases"]
    assert [load["verified"] for load in case["loads"]] == [True, True]
    cli("restore", case["location"], "--device", "cpu")


def test_a_load_that_delivers_no_small_file_fails_verification():
    layout = lay_out([FilePlan("small", 0, (Shard.whole("weight", "float32", (64,)),))], rank=0)
    role = MagicMock(layout=layout, keeps_trainer_state=False, saved=None)
    role.work.has_trainer_state = False
    folder = MagicMock(key_of=str)
    with standin.installed(local_rank=0):
        state, engine = (
            State(layout, Pattern(5, "random"), device=CudaDevice(0)),
            NativeEngine(role),
        )
        state.fill(1)
        engine.write(state.arena, folder, 1)
        state.spoil()
        engine.prepare_read(state, folder)
        engine.read(state, folder)
        assert state.wrong_tensors(1)


def test_ranks_share_gpus_train_and_reshard_by_columns(gpus):
    options = ("--strategy", "async-overlap", "--compute", "train", "--ranks", 3, "--keep-data")
    [case] = gpus("run", *WORK, *ONCE, *options, gpus=2).json["cases"]
    assert [rank["gpu_uuid"] for rank in case["ranks"]] == ["uuid-0", "uuid-1", "uuid-0"]
    assert "2 ranks shared one GPU" in message(case, "shared-gpu")
    [restored] = gpus("restore", case["location"], "--ranks", 2, "--tp", 2).json["cases"]
    assert restored["config"]["device"] == "cuda" and restored["loads"][0]["verified"]


def test_a_drill_recovers(gpus):
    drill = ("--steps", 4, "--save-every", 2, "--crash-at", 3, "--strategy", "async", "--ranks", 2)
    [case] = gpus("drill", *WORK, *drill).json["cases"]
    assert case["config"]["device"] == "cuda" and case["drill"]["verified"]
    assert case["drill"]["faults"][0]["resumed_from_step"] == 2


def test_a_load_ends_only_when_its_copies_have_arrived(cli, gpus):
    engine_file(cli, PLAIN.replace("copy_(tensor)", "copy_(tensor, non_blocking=True)"))
    [case] = gpus("run", *WORK, *ONCE, "--engine", "mine.py", "--strategy", "sync").json["cases"]
    assert case["loads"][0]["verified"]


def test_a_stacks_resume_is_verified_on_its_gpu(gpus):
    work = ("--workload", "llama-tiny", "--scale", "1e-4", "--step-time", 0, "--ranks", 1)
    [case] = gpus("run", *work, *ONCE, "--engine", "lightning", "--strategy", "sync").json["cases"]
    assert case["config"]["device"] == "cuda" and case["loads"][0]["verified"]


def test_a_users_model_arrives_on_each_gpu_in_every_way(cli, gpus):
    safetensors_model(cli.folder / "model")
    cases = gpus("restore", "model", "--ranks", 2, "--tp", 2, "--iterations", 1).json["cases"]
    assert [(case["config"]["device"], case["status"]) for case in cases] == [("cuda", "ok")] * 4


def test_the_memory_for_a_users_model_is_filled_before_the_clock_starts():
    with standin.installed(local_rank=0) as driver:
        assert Memory(64, CudaDevice(0)).bytes.tolist() == [0xA5] * 64 and not driver.pending()


def test_the_load_of_a_users_model_ends_only_when_its_copies_have_arrived():
    with standin.installed(local_rank=0):
        memory = Memory(64, CudaDevice(0))
        replica = MagicMock(_way="read", _sharing=None, _memory=memory)
        replica._files.load = lambda *_, **__: memory.bytes.fill_(1)
        _Replica._read(replica, [], [])
        assert memory.bytes.tolist() == [1] * 64


def test_a_stacks_resumed_moments_have_arrived_when_they_are_handed_over():
    with standin.installed(local_rank=0):
        gpu = CudaDevice(0)
        own, loaded = gpu.allocate(8).fill_(0), gpu.allocate(8).fill_(7)
        moments = Moments([torch.zeros(1)], {"moment": own})
        moments.state["tensors"] = {"moment": loaded}
        state = SimpleNamespace(arena=SimpleNamespace(settle=gpu.await_all))
        StackEngine.hand_over(SimpleNamespace(moments=moments), state)
        assert own.tolist() == [7] * 8


def test_work_on_host_memory_makes_no_context(cli, gpus):
    sweep = ("--engine", "dcp", "--strategy", "sync", "--ranks", 2)
    assert gpus("run", *WORK, *ONCE, *sweep, "--device", "cpu").json["status"] == "ok"
    check = "    assert not torch.cuda.is_available()\n    with open("
    engine_file(cli, PLAIN.replace("    with open(", check))
    gpus("run", *WORK, *ONCE, "--engine", "mine.py", "--strategy", "async-process", "--ranks", 1)


def test_every_thread_of_a_rank_is_on_its_gpu():
    with standin.installed(local_rank=5), ThreadPoolExecutor(1) as thread:
        assert CudaDevice(5).name == "cuda:2"
        assert torch.cuda.current_device() == thread.submit(torch.cuda.current_device).result() == 2


def test_a_step_waits_for_its_compute_and_not_for_a_snapshot():
    with standin.installed(local_rank=1) as driver:
        model = SmallTransformer(CudaDevice(1))
        standin.Stream().work.append(int)
        model.forward_and_backward(1)
        assert driver.pending() == 1
        model.update()
        assert driver.pending() == 1


AGENT = """
from tests.support import standin
standin.install()
import sys
from ckptbench.runner.ranks import modules_to_preload
from ckptbench.rank import agent, follower
from ckptbench.specs.engines import ENGINES
from ckptbench.planning.config import Config

assert len(agent.survey().host.gpus) == 3
for engine in (*ENGINES, "mine.py"):
    config = Config(engine=engine, compute="train")
    agent.preload(modules := modules_to_preload("ckptbench.rank.drill:main", config))
    assert set(modules) <= set(sys.modules) and not standin.driver.started_in, engine
assert "megatron.core" not in sys.modules
"""


def test_nothing_that_the_agent_imports_touches_the_driver():
    subprocess.run([sys.executable, "-c", AGENT], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("old", "driver is too old"), ("error", "uncorrectable ECC"), ("crash", "CUDA crashed")],
)
def test_gpus_that_cannot_be_used_are_explained(gpus, fault, cause):
    done = gpus("run", *WORK, *ONCE, "--strategy", "sync", "--ranks", 1, fault=fault)
    [case] = done.json["cases"]
    [message] = (each["message"] for each in case["warnings"] if each["code"] == "gpu-unusable")
    assert case["config"]["device"] == "cpu" and cause in message and cause in done.stderr
    assert cause in gpus("run", *WORK, "--device", "cuda", fault=fault, code=2).errors[0]


def test_a_full_gpu_is_named_before_the_start_or_as_it_happens(cli, gpus):
    options = ("--workload", "gb", "--size-per-rank", "8MiB", "--strategy", "sync", *ONCE)
    [error] = gpus("run", *options, "--ranks", 2, gpus=1, mib=1000, code=2).errors
    assert "not enough memory on each GPU: 1.52 GiB is needed for 2 ranks" in error
    [error] = gpus("run", *options, free_mib=4, code=2).errors
    assert "its GPU ran out of memory; lower" in error
    engine_file(cli, PLAIN.replace("copy_(tensor)", 'copy_(tensor.to("cuda"))'))
    [error] = gpus("run", *options, "--engine", "mine.py", free_mib=12, code=2).errors
    assert "mine.py, line" in error and "its GPU ran out of memory" in error


def test_a_result_records_the_driver_the_link_and_the_numa_nodes(cli, gpus):
    smi = cli.folder / "nvidia-smi"
    smi.write_text(
        "#!/bin/sh\necho 'GPU-uuid-1, 580.65, 00000000:3B:00.0, 5, 16, 70000'\n"
        "echo 'GPU-uuid-0, 580.65, 00000000:3A:00.0, [N/A], [N/A], 60000'"
    )
    smi.chmod(0o755)
    env = {"PATH": f"{cli.folder}:{os.environ['PATH']}"}
    result = gpus("run", *WORK, *ONCE, "--strategy", "sync", gpus=2, env=env).json
    first, second = result["environment"]["hosts"][0]["gpus"]
    assert (first["name"], first["driver"], first["pcie_width"]) == ("Stand-in", "580.65", None)
    assert (second["pcie_generation"], second["pcie_width"]) == (5, 16)
    assert second["free_bytes"] == 70000 << 20
    assert result["cases"][0]["ranks"][1]["gpu_uuid"] == second["uuid"]
