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
    # On a busy machine the drill's own pauses make the steps that it sees long.
    [error] = drill(cli, habit, env={"UNSEEN_STEP_S": "0.5"}, code=2).errors
    assert f"no optimizer step was {words}" in error and "captured graph" in error


ON_THE_STAND_IN = """\
import os, sys, torch
from pathlib import Path
from tests.support import standin

os.environ["LOCAL_RANK"] = "0"
standin.install()
on_gpu = torch.Generator()
torch.cuda.is_initialized, torch.cuda.get_rng_state = lambda: True, on_gpu.get_state
folder, restores = Path(sys.argv[1]), sys.argv[2] == "restores"
weight = torch.zeros(512, 512, device="cuda").requires_grad_()
optimizer, first = torch.optim.SGD([weight], lr=0.1, momentum=0.9), 0
if (folder / "last.pt").exists():
    values, state, generator, first = torch.load(folder / "last.pt")
    weight.data.copy_(values)
    optimizer.load_state_dict(state)
    if restores:
        on_gpu.set_state(generator)
for step in range(first + 1, 21):
    (weight - torch.rand(512, generator=on_gpu)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        state = weight.detach().to("cpu"), optimizer.state_dict(), on_gpu.get_state(), step
        torch.save(state, folder / "partial")
        (folder / "partial").replace(folder / "last.pt")
"""


@pytest.mark.parametrize(("habit", "kinds"), [thorough("restores", []), ("no", ["random-state"])])
def test_a_gpus_generator_is_compared(cli, habit, kinds):
    (cli.folder / "job.py").write_text(ON_THE_STAND_IN)
    done = cli(
        "drill", "--when", "step", "--json", "--", sys.executable, "job.py", "{folder}", habit
    )
    [fault] = done.json["cases"][0]["drill"]["faults"]
    assert [each["kind"] for each in fault["differences"]] == kinds
    assert all("CUDA" in each["what"] for each in fault["differences"])
    assert kinds or (fault["matched_steps"], fault["weights_within"]) == (2, None)
