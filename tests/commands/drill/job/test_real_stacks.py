"""Trainer, Lightning, DeepSpeed and DCP as people run them."""

import json

import pytest

from benchmarks.drills import ANY_DATA, STACKS, is_as_known
from tests.support import servers
from tests.support.jobs import drilled
from tests.support.needs import thorough


def test_trainer_picks_a_torn_checkpoint(cli):
    at_the_end = ("--when", "before-commit")
    done, _ = drilled(cli, "trainer", options=at_the_end, code=4)
    assert (
        "After a kill at the end of a save, the job cannot start: it picks checkpoint-8, which has "
        "no trainer_state.json. checkpoint-4 is whole."
    ) in done.stdout
    assert "resume=$(ckptbench verify --latest FOLDER)" in done.stdout


@pytest.mark.thorough
@pytest.mark.usefixtures("on_ext4")
@pytest.mark.parametrize("name", STACKS)
def test_each_stack_has_the_outcomes_that_the_manual_gives(cli, name):
    (launcher, *job), known = STACKS[name]
    code = None if name == "Lightning" else 4
    done, _ = drilled(cli, *job, launcher=launcher, options=ANY_DATA, code=code)
    assert is_as_known(json.loads((cli.folder / "drill.json").read_text()), known), done.stdout


@pytest.mark.parametrize("when", [thorough("step"), "before-commit", thorough("background")])
def test_deepspeeds_writer_process_owes_no_checkpoint_before_its_commit(cli, monkeypatch, when):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    (launcher, *job), _ = STACKS["DeepSpeed"]
    how = {"launcher": launcher, "options": ("--when", when)}
    _, [fault] = drilled(cli, *job, "--writer", "process", **how)
    assert (fault["outcome"], fault["resumed_from_step"]) == ("resumed", 8 if when == "step" else 4)


@pytest.mark.thorough
def test_the_error_of_a_rank_is_named_and_not_that_of_its_writer_process(cli):
    """With a writer of its own, DeepSpeed 0.20 cannot load its files under torch's defaults."""
    (launcher, *job), _ = STACKS["DeepSpeed"]
    how = {"launcher": launcher, "options": ("--when", "step"), "code": 4}
    _, [fault] = drilled(cli, *job, "--writer", "process", **how)
    assert fault["outcome"] == "cannot-start" and "Weights only load failed" in fault["error"]


def test_a_job_on_s3_is_drilled_and_its_power_cut_is_skipped(cli, s3):
    job = ("lightning", "--last", "copy", "--width", 128)
    how = {"target": s3.place, "options": (*servers.reach(s3), *ANY_DATA, "--when", "mid-save")}
    _, [fault] = drilled(cli, *job, "--resume-last-file", **how)
    assert (fault["outcome"], fault["resumed_from_step"]) == ("resumed", 4)
    how["options"] = (*servers.reach(s3), "--fault", "power-cut")
    done, _ = drilled(cli, *job, **how, code=2)
    assert "a bucket does not report" in done.errors[0]
    assert servers.contents(s3) == {} and not servers.open_uploads(s3)
