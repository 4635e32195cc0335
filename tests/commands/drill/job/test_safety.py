"""A drill harms nothing of the user's, leaves nothing, and ends within its bound."""

import pickle
import sys
import tempfile

import pytest
import torch

from tests.support.command import wait_until
from tests.support.jobs import JOBS, drilled


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--", "touch", "ran"), "has no {folder}"),
        (("--", "torchrun", "--nnodes=2", "{folder}"), "Start a drill on each"),
        (("--engine", "dcp", "--", "touch", "ran", "{folder}"), "--engine sets up"),
        (("--fault", "hang", "--", "touch", "ran", "{folder}"), "--fault hang"),
        (("--fault", "power-cut"), "give its command after --"),
        (("touch", "{folder}"), "Unexpected argument: touch"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(cli, words, cause):
    assert cause in cli("drill", *words, code=2).stderr
    assert not [path for path in cli.folder.iterdir() if not path.name.startswith(".")]


def test_a_save_to_another_place_ends_whole_and_stops_the_drill(cli):
    done, faults = drilled(cli, "habits", "--mirror", "real.pt", code=2)
    assert not faults and "real.pt, which is not in {folder}" in done.errors[0]
    assert torch.load(cli.folder / "real.pt")["step"] == 4
    assert not list((cli.folder / "target").iterdir())


def test_a_save_to_shared_memory_is_a_save_to_another_place(cli):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        done, faults = drilled(cli, "habits", "--mirror", f"{folder}/real.pt", code=2)
    assert not faults and "real.pt, which is not in {folder}" in done.errors[0]


def test_a_file_elsewhere_is_not_cut_with_a_save_by_an_unknown_route(cli):
    job = ("habits", "--pickle", "--export", cli.folder / "real.pkl", "--export-at", 6)
    done, faults = drilled(cli, *job, options=("--when", "save-start"), code=2)
    assert not faults and "real.pkl, which is not in {folder}" in done.errors[0]
    assert len(pickle.loads((cli.folder / "real.pkl").read_bytes())) == 8


def test_a_script_that_signals_its_own_group_leaves_no_process(cli):
    script = "trap 'kill 0' EXIT; (trap '' TERM; sleep 999) & sleep 0.2; exit 1; echo {folder}"
    cli("drill", "--", "sh", "-c", script, code=3).assert_nothing_left()


@pytest.mark.parametrize(
    ("more", "code", "message"),
    [
        (("--every", 99), 2, "ended after 20 steps, and saved nothing"),
        (("--fail-at", 3), 3, "failed by itself after step 2: AssertionError: the loss is not"),
        pytest.param(
            ("--hang-at", 3), 3, "it made no step within 20 s", marks=pytest.mark.thorough
        ),
        pytest.param(
            ("--every", 10**9, "--steps", 10**9, "--step-s", 0.2),
            2,
            "saved nothing in {folder} for 20 s",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_job_that_never_saves_fails_or_hangs_is_named(cli, more, code, message):
    done, _ = drilled(cli, "habits", *more, options=("--hang-timeout", "20s"), code=code)
    assert message in done.errors[0]


def test_a_command_that_is_silent_or_missing_ends_within_the_bound(cli):
    words = ("drill", "--hang-timeout", "1s", "--")
    done = cli(*words, "sh", "-c", "setsid sleep 999 & sleep 999; echo {folder}", code=3)
    assert "it made no first step within 1 s" in done.errors[0]
    done.assert_nothing_left()
    assert "cannot run no-such-job" in cli(*words, "no-such-job", "{folder}", code=3).errors[0]


def test_links_out_of_its_folder_lead_to_no_deletion(cli):
    (cli.folder / "data").mkdir()
    (cli.folder / "data/own").write_text("the user's")
    links = "ln -s $PWD/data {folder}/data; ln -s $PWD/data/own {folder}/own"
    cli("drill", "--target", "target", "--", "sh", "-c", links, code=2)
    assert (cli.folder / "data/own").read_text() == "the user's"
    assert not list((cli.folder / "target").iterdir())


def test_the_job_ends_when_the_drill_is_killed(cli):
    job = (sys.executable, JOBS / "habits_job.py", "{folder}", "--hang-at", 6)
    started = cli.start("drill", "--target", "target", "--", *job, env={"TMPDIR": str(cli.folder)})
    wait_until(lambda: list(cli.folder.glob("target/*/*/step-4.pt")))
    started.popen.kill()
    started.assert_nothing_left()
