"""`record` and `drill` on jobs that use a real GPU."""

import sys
from pathlib import Path

import pytest

from tests.support.gpu import GPU
from tests.support.jobs import JOBS, TORCHRUN, bytes_in, drilled, recorded

pytestmark = GPU
JOB = (sys.executable, Path(__file__).with_name("job.py"))
HABITS = ("plain", "overflows", "steps-in-backward", "graph", "compiled")
ONE_RANK = (*TORCHRUN, "--nproc-per-node=1", "--standalone", "--local-addr=127.0.0.1")


def fault_of(cli, habit, code=0):
    done = cli("drill", "--when", "step", "--json", "--", *JOB, "{folder}", habit, code=code)
    [fault] = done.json["cases"][0]["drill"]["faults"]
    return fault


@pytest.mark.parametrize("habit", HABITS)
def test_each_step_and_save_is_recorded(cli, habit):
    _, case = recorded(cli, *JOB, "out", habit)
    warm_up = 1 if habit == "graph" else 0
    assert [save["step"] - warm_up for save in case["saves"]] == [4, 8, 12]
    assert case["job"]["steps"] - warm_up == 14
    assert (case["config"]["device"], case["config"]["strategy"]) == ("cuda", "sync")
    assert case["parameters"] == 2 * 256 * 256


def test_a_save_is_not_charged_with_work_that_was_queued_on_the_gpu(cli):
    _, case = recorded(cli, *JOB, "out", "runs-ahead")
    assert len(case["saves"]) == 4
    for save in case["saves"][:-1]:
        assert save["stall_s"] < 0.2 < save["recorded"]["device_wait_s"]


@pytest.mark.parametrize("habit", HABITS)
def test_a_sound_job_resumes_as_the_same_run(cli, habit):
    fault = fault_of(cli, habit)
    assert (fault["outcome"], fault["differences"]) == ("resumed", [])


def test_a_generator_that_is_not_restored_is_named(cli):
    differences = fault_of(cli, "forgets-the-generator", code=4)["differences"]
    assert any(each["kind"] == "random-state" and "CUDA" in each["what"] for each in differences)


@pytest.mark.parametrize("how", [(), ("--background", "thread"), ("--background", "process")])
def test_fsdp_on_nccl_is_recorded(cli, how):
    _, case = recorded(cli, *ONE_RANK, JOBS / "fsdp_job.py", "out", "--device", "cuda", *how)
    assert [save["step"] for save in case["saves"]] == [4, 8, 12]
    assert (case["config"]["engine"], case["config"]["device"]) == ("dcp", "cuda")
    for save in case["saves"]:
        on_disk = bytes_in(cli.folder / f"out/step-{save['step']}")
        assert save["stored_bytes"] == pytest.approx(on_disk, rel=0.01)


@pytest.mark.parametrize(
    ("job", "launcher"),
    [
        (("fsdp", "--resume-newest"), ONE_RANK),
        (("trainer", "--dropout", 0.1), (sys.executable,)),
        (("lightning", "--last", "copy"), (sys.executable,)),
    ],
    ids=["fsdp", "trainer", "lightning"],
)
def test_a_framework_resumes_with_its_state(cli, job, launcher):
    options = ("--when", "step", "--allow", "data")  # Lightning starts its batches anew.
    _, [fault] = drilled(cli, *job, "--device", "cuda", options=options, launcher=launcher)
    assert fault["outcome"] == "resumed" and fault["resumed_from_step"]
