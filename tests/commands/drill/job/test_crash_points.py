"""`--when every` on jobs whose file operations are known from their code."""

import shlex
import sys
from pathlib import Path

import pytest

from tests.support.jobs import JOBS, TWO_RANKS, drilled

EVERY = ("--when", "every")
KILLS = (*EVERY, "--fault", "kill")


def by_name(faults):
    return {fault["crash_point"]: fault for fault in faults}


@pytest.mark.usefixtures("on_ext4")
def test_a_safe_job_passes_each_operation_of_its_save(cli):
    done, faults = drilled(cli, "habits", options=EVERY)
    assert {name: fault["where"] for name, fault in by_name(faults).items()} == {
        "before-0.1": "before rank 0 writes partial",
        "half-0.1": "while rank 0 writes partial",
        "before-0.2": "before rank 0 renames partial to step-8.pt",
        "before-0.3": "before rank 0 deletes step-4.pt",
        "end": "just after the save",
    }
    assert {fault["outcome"] for fault in faults} == {"resumed"}
    assert "4 restarts covered 5 crash points" in done.stdout and "s left]" in done.stderr
    assert not list((cli.folder / "target").iterdir())


def test_the_printed_command_reproduces_just_that_failure(cli):
    done, faults = drilled(cli, "habits", "--habit", "in-place", options=KILLS, code=4)
    [failed] = [fault for fault in faults if fault["is_loss"]]
    assert (failed["crash_point"], failed["outcome"]) == ("half-0.1", "cannot-start")
    assert "overwriting step-0.pt" in failed["why"]
    assert Path(failed["evidence"], "step-0.pt").stat().st_size > 0
    [line] = [line for line in done.stdout.splitlines() if "To try only that: " in line]
    _, *words = shlex.split(line.partition(": ")[2])
    again = cli(words[0], "--json", *words[1:], code=4).json["cases"][0]["drill"]["faults"]
    assert [(each["crash_point"], each["why"]) for each in again] == [("half-0.1", failed["why"])]


def test_a_time_limit_says_what_it_left_out(cli):
    done, faults = drilled(cli, "habits", options=(*KILLS, "--time-limit", "1s"))
    assert list(by_name(faults)) == ["end"]
    assert "--time-limit left out 4 crash points" in done.stdout


@pytest.mark.thorough
def test_an_unknown_crash_point_lists_the_real_ones(cli):
    done, _ = drilled(cli, "habits", options=("--crash-point", "before-9.9"), code=2)
    assert "no crash point before-9.9" in done.errors[0] and "half-0.1" in done.errors[0]


@pytest.mark.thorough
@pytest.mark.parametrize("when", ["last-file", "every"])
def test_a_checkpoint_that_lacks_one_ranks_file_is_found(cli, when):
    """Trainer takes a checkpoint with no `rng_state_1.pth`, and goes on with other dropout."""
    job = ("trainer", "--width", 64)
    done, faults = drilled(cli, *job, launcher=TWO_RANKS, options=("--when", when), code=4)
    assert any(fault["is_loss"] or fault["outcome"] == "diverged" for fault in faults)
    assert when != "every" or "rng_state_1.pth" in done.stdout


def resized(cli, *again, code=0):
    command = (*again, JOBS / "fsdp_job.py", "{folder}", "--steps", 20, "--resume-newest")
    options = ("--when", "step", "--resume-command", shlex.join(map(str, command)))
    return drilled(cli, "fsdp", "--resume-newest", launcher=TWO_RANKS, options=options, code=code)


def test_a_sound_fsdp_job_goes_from_two_ranks_to_one(cli):
    one_rank = [word.replace("node=2", "node=1") for word in TWO_RANKS]
    done, [fault] = resized(cli, *one_rank)
    assert (fault["outcome"], fault["resumed_from_step"], fault["resized_to"]) == ("resumed", 8, 1)
    assert fault["is_state_compared"] and "data" in done.stdout


@pytest.mark.thorough
def test_a_newer_release_of_the_job_that_loads_less_is_found(cli):
    newer = (sys.executable, JOBS / "habits_job.py", "{folder}", "--habit", "forgets-optimizer")
    options = ("--when", "step", "--resume-command", shlex.join(map(str, newer)))
    _, [fault] = drilled(cli, "habits", options=options, code=4)
    assert fault["outcome"] == "wrong-state" and "a fresh optimizer" in fault["why"]
