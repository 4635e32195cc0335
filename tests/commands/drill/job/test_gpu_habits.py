"""A drill follows what jobs on GPUs do, or refuses clearly."""

import sys

import pytest

from tests.support.gpuhabits import habit_job
from tests.support.needs import thorough


def drill(cli, habit, **how):
    command = (sys.executable, habit_job(cli), "{folder}", habit)
    return cli("drill", "--when", "step", "--json", "--", *command, **how)


@pytest.mark.parametrize(
    "habit", ["graph", "dummy-step", thorough("overflows"), thorough("steps-in-backward")]
)
def test_the_job_resumes_from_its_true_step(cli, habit):
    [fault] = drill(cli, habit).json["cases"][0]["drill"]["faults"]
    assert (fault["outcome"], fault["step"], fault["resumed_from_step"]) == ("resumed", 10, 8)
    assert fault["load_s"] > 0


@pytest.mark.parametrize(
    ("habit", "words"), [("unseen-steps", "seen after step 3."), ("compiled-optimizer", "seen.")]
)
def test_steps_that_cannot_be_seen_are_refused(cli, habit, words):
    [error] = drill(cli, habit, code=2).errors
    assert f"no optimizer step was {words}" in error and "captured graph" in error
