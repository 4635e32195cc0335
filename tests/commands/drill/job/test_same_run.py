"""Whether a resumed job is the same run. An unbroken run gives the truth."""

import ast
import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support.jobs import JOBS, TWO_RANKS, drilled
from tests.support.needs import thorough

JOB = JOBS / "resuming_job.py"
DECLARED = {
    node.targets[0].id: eval(ast.unparse(node.value))
    for node in ast.parse(JOB.read_text()).body
    if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in ("MISTAKES", "HABITS")
}
QUICK = ("schedule", "repeats", "buffers", "transposed")
EXACTLY = ("--when", "step", "--allow", "nothing")


def ends_as_an_unbroken_run(folder, *words):
    def run(name, **env):
        command = [sys.executable, JOB, folder / name, *words]
        return subprocess.run(command, env=os.environ | env, capture_output=True).stdout

    unbroken = run("unbroken")
    assert unbroken and not run("broken", DIE_AT="10")
    return run("broken") == unbroken


def words_for(mistake):
    return (mistake, "--step-s", "0.1") if mistake == "late" else (mistake,)


@pytest.mark.parametrize(
    "mistake", [m if m in QUICK else thorough(m) for m in DECLARED["MISTAKES"]]
)
def test_each_mistake_is_found_with_its_kind(cli, mistake):
    done, [fault] = drilled(cli, "resuming", *words_for(mistake), options=EXACTLY, code=4)
    assert [each["kind"] for each in fault["differences"]] == [DECLARED["MISTAKES"][mistake]]
    assert fault["outcome"] == ("wrong-state" if mistake == "transposed" else "diverged")
    said = {
        "schedule": "From step 10 its learning rate is 6.66667e-05 instead of 0.000333333: the "
        "scheduler is not restored.",
        "milestone": "within 16 of its steps the learning rate will be 0.001, where it would have",
        "rate": "From step 9 its learning rate is 100 instead of 0.0003. ",
        "repeats": "From step 9 it repeats the batches that it had from step 1 on.",
        "skips": "At step 9 it skips the batches of 1 step.",
        "reshuffles": "repeats some samples and skips others",
        "numpy": "other random numbers from NumPy",
        "buffers": "its buffer 4.running_mean",
        "late": "Its checkpoint of step 8 holds the weights of step",
    }
    assert said.get(mistake, "") in " ".join(done.stdout.split())


@pytest.mark.thorough
@pytest.mark.parametrize("mistake", ["", *DECLARED["MISTAKES"]])
def test_those_are_mistakes_without_ckptbench_too(tmp_path, mistake):
    assert ends_as_an_unbroken_run(tmp_path, *words_for(mistake)) == (not mistake)


@pytest.mark.parametrize(
    "habits",
    [
        "unseeded accumulates workers evaluates two-optimizers warms-up",
        "noisy",
        thorough(""),
        thorough("compiled warms-up"),
        thorough("8-bit"),
        thorough("copies-for-a-thread"),
    ],
)
def test_a_sound_job_raises_no_alarm(cli, monkeypatch, habits):
    if habits == "8-bit":
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # Its step would need a compiler.
    done, [fault] = drilled(cli, "resuming", *habits.split(), options=EXACTLY)
    assert (fault["outcome"], fault["differences"], fault["unchecked"]) == ("resumed", [], [])
    proof = (
        "the same inputs, and sampled weights within 1e-" if habits == "noisy" else "bit for bit"
    )
    assert proof in done.stdout and fault["matched_steps"] >= 1


def test_the_default_allows_lost_randomness_and_says_what_that_hides(cli):
    done, [fault] = drilled(cli, "resuming", "random", "scale", options=("--when", "step"))
    allowed = {each["kind"]: each["is_allowed"] for each in fault["differences"]}
    assert allowed == {"random-state": True, "grad-scaler": True}
    assert (fault["outcome"], fault["unchecked"]) == ("resumed", ["weights"])
    assert "bit for bit" not in done.stdout and "Not compared: the weights" in done.stdout


def test_reports_show_a_divergence_and_allow_accepts_it(cli):
    options = ("--when", "step", "-o", "d.xml", "-o", "d.html")
    done, [fault] = drilled(cli, "resuming", "schedule", options=options, code=4)
    assert done.stdout.startswith("Your job (torch.save, 1 rank) resumes, but not as the same run.")
    assert not fault["is_loss"] and fault["compared"][1]["learning_rates"] == pytest.approx(
        [1 / 3e3, 1 / 15e3]
    )
    failure = ElementTree.parse(cli.folder / "d.xml").find(".//failure").text
    assert "Step 10, before and resumed: learning rate 0.000333333 and 6.66667e-05" in failure
    assert "learning rate before" in (cli.folder / "d.html").read_text()
    gated = cli("gate", "drill.json", "--budget", "steps_lost<=9", code=1).stdout
    assert (
        "the scheduler is not restored" in " ".join(gated.split())
        and "learning rate before" in gated
    )
    assert "sample" not in json.dumps(fault)
    assert (
        "no other kind"
        in cli("drill", "--allow", "data,nothing", "--", "x", "{folder}", code=2).errors[0]
    )
    drilled(cli, "resuming", "schedule", options=("--when", "step", "--allow", "hyperparameters"))


def test_a_job_that_reads_its_checkpoint_and_ignores_it_has_a_wrong_state(cli):
    _, [fault] = drilled(cli, "resuming", "ignores", options=("--when", "step"), code=4)
    assert (
        fault["outcome"] == "wrong-state"
        and "reads step-008.pt, but trains from fresh" in fault["why"]
    )


@pytest.mark.parametrize("word", ["shared", thorough("own")])
def test_ranks_that_come_to_share_a_generator_fail_by_default(cli, word):
    how = {
        "launcher": TWO_RANKS,
        "options": ("--when", "step"),
        "code": 4 if word == "shared" else 0,
    }
    _, [fault] = drilled(cli, "resuming", word, **how)
    found = [(each["kind"], each["rank"], each["is_allowed"]) for each in fault["differences"]]
    assert found == ([("random-state", 1, False)] if word == "shared" else [])
