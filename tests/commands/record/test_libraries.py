"""torchsnapshot and torch_checkpointing, beside their files and the job's own timer."""

import sys

import pytest

from benchmarks.record import own_times_s
from tests.support.jobs import JOBS, bytes_in, drilled, recorded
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


@pytest.mark.thorough
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("when", ["step", "background"])
def test_a_sound_job_passes_its_drill(cli, library, when):
    _, [fault] = drilled(cli, "library", library, "--step-s", 0.05, options=("--when", when))
    assert (fault["outcome"], fault["resumed_from_step"]) == ("resumed", 8 if when == "step" else 4)
