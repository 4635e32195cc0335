"""What printed code must do beyond a resume: report errors, leak nothing, and strand nothing."""

import ast
import re
import sys
import textwrap

import pytest
import torch
from safetensors.torch import load_file, save_file

from ckptbench.jobs import advice as catalog
from ckptbench.probe.stacks import STACKS, snippets
from ckptbench.probe.stacks.advice import Problem, Setup, lines_of
from tests.advice.running import assert_passes_the_drill, drill, printed_code, run, written
from tests.advice.test_offers import STARTS, combinations
from tests.support.command import ROOT
from tests.support.jobs import recorded

ALL_FIXES = [fix for advice in map(catalog.advice_of, STACKS) for fix in advice.fixes]


def with_lines(job, after, added):
    """Add lines to a job after the first one that has these words."""
    lines = job.read_text().splitlines()
    index = next(n for n, line in enumerate(lines) if after in line)
    indent = re.match(" *", lines[index])[0]
    lines.insert(index + 1, textwrap.indent(textwrap.dedent(added), indent))
    job.write_text("\n".join(lines))
    return job


def fix_of(stack, problem, *traits):
    sentence = catalog.fix_sentence(problem, Setup(stack, frozenset(traits)))
    return catalog.code_for(stack, [sentence])


def test_the_manual_shows_only_code_that_is_tested():
    def statements(text):
        return {ast.unparse(each) for each in ast.parse(text).body}

    tested = statements("\n".join(line for fix in ALL_FIXES for line in lines_of(fix.code)))
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guides/fix-a-job.md").read_text(), re.S
    )
    assert blocks and statements("".join(blocks)) <= tested


def test_a_sentence_stands_for_one_fix():
    for advice in map(catalog.advice_of, STACKS):
        for fix in advice.fixes:
            assert {each.code for each in advice.fixes if fix.sentence in each.sentence} == {
                fix.code
            }


def test_background_saves_leak_no_descriptors_or_threads(tmp_path):
    job = written(tmp_path, "dcp", combinations(STARTS["dcp"])["a background save"])
    count = """
    import os
    finish_save()
    print(f"held {job.rank}", *(len(os.listdir(f"/proc/self/{n}")) for n in ("fd", "task")))
    """
    done = run(with_lines(job, "nonlocal saving", count), "out", 48, "careful")
    held = [tuple(map(int, each)) for each in re.findall(r"held 0 (\d+) (\d+)", done.stdout)]
    assert all(last <= third + 3 for last, third in zip(held[-1], held[2], strict=True)), held


def test_the_error_of_a_writer_thread_fails_the_save(tmp_path):
    job = written(tmp_path, "dcp", combinations(STARTS["dcp"])["4 writer threads"])
    fail_in_other_threads = """
    import os, threading, time
    def fsync(descriptor):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(28, "No space left on device")
        time.sleep(0.5)  # The other threads then get the files that are left.
    os.fsync = fsync
    """
    done = run(with_lines(job, "job = Job()", fail_in_other_threads), "out", 4, fails=True)
    assert "a writer thread of DCP failed" in done.stderr
    assert not list(tmp_path.glob("out/*/.metadata"))


def test_one_rank_of_a_host_syncs_each_file(tmp_path):
    job = written(tmp_path, "plain", fix_of("torch", Problem.UNSYNCED, "several_writers"))
    tell = """
    os.fsync = lambda fd: print(f"synced {os.readlink(f'/proc/self/fd/{fd}')}\\n", end="")
    """
    done = run(with_lines(job, "job = Job()", tell), "out", 4)
    assert sorted(re.findall(r"synced .*/(rank-\d)", done.stdout)) == ["rank-0", "rank-1"]


def test_a_snapshot_keeps_its_values_and_reuses_its_memory():
    printed = {}
    exec("\n".join(lines_of([snippets.SNAPSHOT])), printed)
    module, history = torch.nn.Linear(2, 2), [1]
    state = {"weights": module.state_dict(), "module": module, "history": history}
    copy, bias = printed["snapshot"](state), module.bias.tolist()
    module.bias.data += 1
    history.append(2)
    assert copy["weights"]["bias"].tolist() == copy["module"].bias.tolist() == bias
    assert copy["history"] == [1]
    history.pop()
    assert printed["snapshot"](state)["weights"]["bias"] is copy["weights"]["bias"]


def test_each_spelling_of_a_load_reads_the_values(tmp_path):
    save_file({"a": torch.arange(5)}, path := tmp_path / "a.safetensors")
    offers = [
        o for o in catalog.advice_of("safetensors").offers if "safetensors_load" in o.settings
    ]
    assert len(offers) == 2
    for [line] in (offer.code() for offer in offers):
        loaded = eval(line.replace("...", "path"), {"load_file": load_file, "path": path})
        assert loaded["a"].tolist() == [0, 1, 2, 3, 4]


def test_what_record_prints_makes_the_job_pass_the_drill(cli):
    job = written(cli.folder, "plain")
    done, _ = recorded(cli, sys.executable, job, "out", 9, "one-rank", "twice")
    job = written(cli.folder, "plain", printed_code(done.stderr))
    assert_passes_the_drill(cli, job, ["one-rank", "twice"], ["mid-save"])


@pytest.mark.thorough
def test_what_the_drill_prints_fixes_a_link_with_a_background_save(cli):
    habits = ["one-rank", "link", "background"]
    done, [fault] = drill(cli, written(cli.folder, "lightning"), habits, "background", code=4)
    assert fault["outcome"] == "started-over"
    job = written(cli.folder, "lightning", printed_code(done.stdout))
    assert_passes_the_drill(cli, job, habits, ["mid-save"])


@pytest.mark.thorough
def test_a_failed_background_write_ends_lightning_and_deletes_nothing(tmp_path):
    job = written(tmp_path, "lightning", combinations(STARTS["lightning"])["a background save"])
    fail_the_second = """
    save = torch.save
    torch.save = lambda state, file: save(state, file) if state["global_step"] < 8 else 1 / 0
    """
    done = run(with_lines(job, "job = Job()", fail_the_second), "out", 16, "one-rank", fails=True)
    assert "ZeroDivisionError" in done.stderr
    assert {path.name for path in tmp_path.glob("out/*")} == {"epoch=0-step=4.ckpt", "last.ckpt"}


@pytest.mark.thorough
def test_trainer_goes_on_from_before_the_fix_and_keeps_three_with_a_best_model(tmp_path):
    run(written(tmp_path, "trainer"), "out", 8, "one-rank", "best")
    job = written(tmp_path, "trainer", fix_of("trainer", Problem.UNSYNCED))
    assert "starts after step 8" in run(job, "out", 16, "one-rank", "best").stdout
    kept = {path.name for path in tmp_path.glob("out/checkpoint-*")}
    assert kept == {"checkpoint-4", "checkpoint-12", "checkpoint-16"}


@pytest.mark.thorough
def test_trainers_save_on_sigterm_is_committed(tmp_path):
    job = written(tmp_path, "trainer", fix_of("trainer", Problem.UNSYNCED))
    run(job, "out", 16, "one-rank", "preempted")
    assert (tmp_path / "out/committed").read_text() == "6"


@pytest.mark.thorough
def test_deepspeeds_fix_refuses_a_decoupled_writer(tmp_path):
    job = written(tmp_path, "deepspeed", fix_of("deepspeed", Problem.UNSYNCED))
    job.write_text(
        job.read_text().replace("raise ValueError", "engine.destroy(); raise ValueError")
    )
    done = run(job, "out", 4, "writer", fails=True)
    assert (
        "may still write after the sync" in done.stderr and not (tmp_path / "out/latest").exists()
    )


def test_a_recording_tells_what_a_dcp_job_already_does(cli):
    lines = combinations(STARTS["dcp"])["the plan cache, a background save, a reused stager"]
    _, case = recorded(cli, sys.executable, written(cli.folder, "dcp", lines), "out", 9, "careful")
    own = {"dcp.own_planner", "dcp.plan_cache", "dcp.own_stager"}
    assert case["job"]["traits"].keys() == {*catalog.advice_of("dcp").usual_traits, *own}
