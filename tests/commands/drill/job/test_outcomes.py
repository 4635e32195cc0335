"""Jobs whose fate after each fault is known from their code."""

import json
import re
from pathlib import Path

import pytest

from benchmarks.drills import HABITS, is_as_known
from tests.support.jobs import TWO_RANKS, drilled
from tests.support.needs import thorough


def result_of(cli):
    return json.loads((cli.folder / "drill.json").read_text())


@pytest.mark.usefixtures("on_ext4")
@pytest.mark.parametrize("habit", ["safe", *(thorough(each) for each in list(HABITS)[1:])])
def test_each_habit_gets_its_outcomes_in_the_default_list(cli, habit):
    done, faults = drilled(cli, "habits", "--habit", habit, code=0 if habit == "safe" else 4)
    assert is_as_known(result_of(cli), HABITS[habit]), done.stdout
    assert "background save was skipped" in done.stdout
    if habit == "safe":
        assert [fault["steps_lost"] for fault in faults] == [2, 4, 4, 4, 0, 0]
        assert all(f["restart_s"] + f["load_s"] == pytest.approx(f["recovery_s"]) for f in faults)
        assert "Your job (torch.save, 1 rank) loses no completed checkpoint" in done.stdout
        assert re.findall(r"\[(\d/\d)\]", done.stderr) == [f"{n}/7" for n in range(1, 8)]
        # The last two faults hit right after the checkpoint that the job resumes from.
        assert done.stdout.count("resumed (no step compared)") == 2
        assert not list((cli.folder / "target").iterdir())
        cli("gate", "drill.json", "--budget", "steps_lost<=4")
        cli("gate", "drill.json", "--baseline", "history", "--init")


@pytest.mark.parametrize(
    ("habit", "when", "outcome", "why", "cure"),
    [
        ("in-place", "mid-save", "cannot-start", "overwriting step-0.pt", "a new name"),
        ("deletes-first", "delete", "started-over", "it deleted step-4.pt before", "only after"),
        ("forgets-optimizer", "step", "wrong-state", "step 8, but a fresh optimizer", "optimizer"),
        thorough("never-resumes", "step", "started-over", "step-8.pt is whole", "load its newest"),
    ],
)
def test_a_loss_is_explained_and_kept_as_evidence(cli, habit, when, outcome, why, cure):
    done, [fault] = drilled(cli, "habits", "--habit", habit, options=("--when", when), code=4)
    assert fault["outcome"] == outcome and fault["is_loss"]
    assert why in fault["why"] and why in done.stdout and cure in fault["cure"]
    assert Path(fault["evidence"]).is_dir()
    if habit == "in-place":
        whole_bytes = result_of(cli)["cases"][0]["payload_bytes"]
        assert Path(fault["evidence"], "step-0.pt").stat().st_size == pytest.approx(
            whole_bytes / 2, rel=0.01
        )
        assert why in cli("gate", "drill.json", "--budget", "steps_lost<=9", code=1).stdout
        cli("report", "drill.json", "-o", "d.html", "-o", "d.csv")
        assert "it was overwriting" in (cli.folder / "d.html").read_text()
        cli("clean", "target", "--all", "--yes")
        assert not list((cli.folder / "target").iterdir())


@pytest.mark.parametrize(("habit", "outcome"), [("in-place", "cannot-start"), ("safe", "resumed")])
def test_a_save_by_an_unknown_route_is_cut_too(cli, habit, outcome):
    job, code = ("habits", "--habit", habit, "--pickle"), 0 if habit == "safe" else 4
    _, [fault] = drilled(cli, *job, options=("--when", "mid-save"), code=code)
    assert (fault["outcome"], fault["step"], fault["completed_step"]) == (outcome, 8, 4)


@pytest.mark.parametrize("when", ["background", thorough("step"), thorough("mid-save")])
def test_a_safe_job_with_a_thread_of_its_own_raises_no_alarm(cli, when):
    _, [fault] = drilled(cli, "habits", "--thread", "--steps", 200, options=("--when", when))
    assert fault["outcome"] == "resumed" and fault["resumed_from_step"] % 4 == 0


def test_a_preemption_tests_the_jobs_own_handler(cli):
    options = ("--grace", "20s", "--crash-at", 5)
    done, [fault] = drilled(cli, "habits", "--on-notice", options=options)
    assert fault["saved_in_time"] and 0 < fault["margin_s"] < 20 and "to spare" in done.stdout
    assert (fault["resumed_from_step"], fault["steps_lost"]) == (6, 0)
    _, [fault] = drilled(cli, "habits", options=options)
    assert (fault["saved_in_time"], fault["resumed_from_step"]) == (False, 4)
    cli("gate", "drill.json", "--budget", "steps_lost<=9", code=1)


@pytest.mark.parametrize("fault", ["kill", thorough("exception")])
def test_one_rank_is_struck_and_its_launcher_ends_the_others(cli, fault):
    options = ("--fault", fault, "--crash-rank", 1)
    _, [found] = drilled(cli, "fsdp", "--resume-newest", launcher=TWO_RANKS, options=options)
    assert (found["outcome"], found["rank"], found["resumed_from_step"]) == ("resumed", 1, 8)
    assert found["detect_s"] > 0


def test_a_notice_just_before_the_rename_owes_that_save_to_nobody(cli):
    _, [fault] = drilled(cli, "habits", options=("--fault", "preempt", "--when", "before-commit"))
    assert (fault["saved_in_time"], fault["completed_step"]) == (False, 4)
    assert (fault["outcome"], fault["is_loss"]) == ("resumed", False)


def test_an_export_before_the_first_checkpoint_is_not_owed(cli):
    job = ("habits", "--export", "best.pt", "--export-at", 2)
    _, [fault] = drilled(cli, *job, options=("--when", "mid-save"))
    assert (fault["step"], fault["resumed_from_step"]) == (8, 4)


def test_a_checkpoint_counts_beside_one_with_a_copy_of_twice_the_size(cli):
    _, [fault] = drilled(cli, "habits", "--best-at", 4, options=("--when", "step"))
    assert fault["completed_step"] == fault["resumed_from_step"] == 8


def test_the_default_list_finds_a_newest_checkpoint_that_is_chosen_as_text(cli):
    done, [fault] = drilled(cli, "habits", "--by-name", options=("--time-limit", "1s"), code=4)
    assert (fault["completed_step"], fault["resumed_from_step"]) == (12, 8)
    assert "picks step-8.pt, which sorts after step-12.pt as text" in done.stdout
    assert "was skipped, as --time-limit had passed" in done.stdout


def test_checkpoints_that_a_restart_forgets_to_delete_are_named(cli):
    job = ("habits", "--remembers", "--steps", 40)
    done, [fault] = drilled(cli, *job, options=("--when", "delete"))
    assert fault["left_behind"] == ["step-8.pt"] and "by listing the folder" in done.stdout
    _, [fault] = drilled(cli, "habits", "--steps", 40, options=("--when", "delete"))
    assert not fault["left_behind"]


@pytest.mark.parametrize(
    ("scheduler", "worker", "saves"),
    [
        ("slurm", "plain", False),
        thorough("slurm", "ignores-sigterm", True),
        thorough("kubernetes", "plain", True),
    ],
)
def test_a_notice_reaches_the_processes_that_the_scheduler_signals(cli, scheduler, worker, saves):
    job = ("habits", "--on-notice", "--loader-worker", worker, "--step-s", 0.3)
    options = ("--grace", "20s", "--crash-at", 5, "--scheduler", scheduler)
    done, [fault] = drilled(cli, *job, options=options)
    assert (fault["saved_in_time"], fault["resumed_from_step"]) == (saves, 6 if saves else 4)
    assert saves or "worker_init_fn" in done.stdout
