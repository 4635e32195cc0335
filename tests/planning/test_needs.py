"""The memory that a case is said to need."""

import pytest

from ckptbench.commands.plan.preview import preview
from ckptbench.planning.cases import Capacity
from ckptbench.planning.config import Config
from ckptbench.planning.needs import needs_of
from ckptbench.planning.request import parse_request, run_options
from ckptbench.units import GIB
from ckptbench.workloads.image import lay_out
from ckptbench.workloads.synthetic import FileGroup, SyntheticWork

STATE_GIB = 13.09


def gib_of(engine, strategy, **more):
    options = {"workload": "llama3-8b", "ranks": 8, "engine": engine, "strategy": strategy, **more}
    [case] = preview(parse_request(options, run_options()), Capacity(gpus=8)).cases
    needs = case.needs
    sizes = needs.host_memory_bytes, needs.device_memory_bytes, needs.shared_memory_bytes
    return [size / GIB for size in sizes]


@pytest.mark.parametrize("engine", ["dcp", "megatron"])
@pytest.mark.parametrize("strategy", ["sync", "async", "async-process"])
def test_a_framework_holds_its_whole_share_of_a_gpus_state_on_the_host_once(engine, strategy):
    reused = {"dcp_stager": "reused"} if engine == "dcp" else {}
    assert STATE_GIB + 1 < gib_of(engine, strategy, **reused)[0] < 1.5 * STATE_GIB


def test_dcps_process_needs_three_copies_unless_its_stager_is_reused():
    host, _, shared = gib_of("dcp", "async-process")
    assert host > 3 * STATE_GIB + 1 and shared == pytest.approx(2 * STATE_GIB, abs=0.02)


def test_lightnings_own_snapshot_is_a_second_state_on_the_gpu():
    state_gib = 8 * STATE_GIB  # Each rank holds all of it.
    assert gib_of("lightning", "async")[1] > 2.03 * state_gib
    assert gib_of("lightning", "async", lightning_snapshot="host")[1] < 2 * state_gib


def test_native_holds_only_its_buffers():
    assert gib_of("native", "sync")[0] == 1.25


def test_a_gpu_holds_the_state_a_context_and_the_model_that_trains():
    assert gib_of("native", "sync")[1] == pytest.approx(STATE_GIB + 0.75, abs=0.01)
    assert gib_of("native", "sync", compute="train")[1] == pytest.approx(STATE_GIB + 4.75, abs=0.01)


def test_megatrons_worker_needs_a_context_and_dcps_needs_shared_memory():
    _, without_worker, _ = gib_of("megatron", "async")
    assert gib_of("megatron", "async-process")[1:] == [without_worker + 0.75, 0]
    assert gib_of("dcp", "async-process", dcp_stager="reused")[2] == pytest.approx(
        STATE_GIB, abs=0.01
    )


def test_a_million_files_are_sized_without_laying_each_out(monkeypatch):
    def work(count):
        return SyntheticWork(ranks=1, groups=(FileGroup("small", count, 4096, "float32"),))

    def state_bytes(count):
        return needs_of(Config(device="cpu"), work(count)).host_memory_bytes

    laid_out = [lay_out(work(count).files_of(0), 0).size_bytes for count in (1, 1001)]
    monkeypatch.delattr(SyntheticWork, "files_of")
    assert state_bytes(1_000_000) - state_bytes(1) == (laid_out[1] - laid_out[0]) // 1000 * 999_999


def test_a_stacks_resume_holds_the_optimizers_state_twice_on_the_gpu():
    """8.03 billion parameters take 2 bytes for each weight, and 12 for its optimizer."""
    tensors_gib = 8.03 * (2 + 2 * 12) / 1.0737
    assert 1.03 * tensors_gib < gib_of("trainer", "sync")[1] < 1.07 * tensors_gib
