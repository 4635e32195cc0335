"""Real stacks get the verdict that an unbroken run gives, and the printed fixes make them exact."""

import json
import os
import re
import subprocess
import sys

import pytest

from ckptbench.jobs.advice import code_for
from tests.advice.running import ENV, written
from tests.support.needs import thorough

IN_WORDS = {
    "`scheduler.state_dict()`": "keeps-schedule",
    "as `lr_scheduler`": "keeps-schedule",
    "register_for_checkpointing": "keeps-schedule",
    "each rank's `loader.state_dict()`": "keeps-place",
}
ALL = "hyperparameters data random-state"
JOBS = {
    "Trainer": ("trainer", "", ""),
    "Trainer that skips no data": ("trainer", "one-rank no-skip", "data random-state"),
    "TRL with LoRA": ("trainer", "one-rank trl", ""),
    "Lightning": ("lightning", "one-rank", "data random-state"),
    "Accelerate": ("loop", "accelerate one-rank", ALL),
    "DeepSpeed": ("loop", "deepspeed", ALL),
    "FSDP2": ("loop", "fsdp", ALL),
}
"""Each job's script and habits, and the kinds of difference that its source shows."""


def ends_as_an_unbroken_run(job, habits):
    def final(name, **env):
        command = [sys.executable, job, job.parent / f"{job.stem}-{name}", "14", *habits]
        done = subprocess.run(command, env=os.environ | ENV | env, capture_output=True, text=True)
        assert bool(done.returncode) == bool(env), done.stderr[-3000:]
        return re.findall("final (.*)", done.stdout)

    final("broken", DIE_AT="10")
    [unbroken] = final("unbroken")
    return final("broken") == [unbroken]


def drill(cli, job, habits):
    options = ("--target", "target", "--when", "step", "--allow", "nothing", "--json", "--no-save")
    command = (sys.executable, job, "{folder}", 24, *habits)
    done = cli("drill", *options, "--", *command, env=ENV, code=None)
    assert done.popen.returncode in (0, 4), done.stderr
    [case] = json.loads(done.stdout)["cases"]
    return case["config"]["engine"], case["drill"]["faults"][0]


@pytest.mark.parametrize("name", [name if name == "Trainer" else thorough(name) for name in JOBS])
def test_a_stack_gets_the_true_verdict_and_its_fixes_make_it_exact(cli, name):
    script, habits, kinds = JOBS[name]
    job, habits = written(cli.folder, f"continuing_{script}"), habits.split()
    stack, fault = drill(cli, job, habits)
    assert [each["kind"] for each in fault["differences"]] == kinds.split(), fault["why"]
    assert ends_as_an_unbroken_run(job, habits) == (not kinds)
    if kinds:
        fixes = [each["fix"] for each in fault["differences"]]
        assert all(fixes)
        habits += [habit for words, habit in IN_WORDS.items() if words in " ".join(fixes)]
        job = written(cli.folder, f"continuing_{script}", code_for(stack, fixes), "fixed")
        _, fault = drill(cli, job, habits)
        assert fault["differences"] == []
        assert ends_as_an_unbroken_run(job, habits)
    assert (fault["outcome"], fault["weights_within"], fault["unchecked"]) == ("resumed", None, [])
    assert fault["matched_steps"] == 2
