"""No file outside the trial's folder is harmed, whichever of the job's processes goes for it."""

import json
import os
import pickle
import sys

import pytest

from tests.support.needs import thorough

JOB = """
import os, pickle, shutil, subprocess, sys, threading, time, torch
folder, habit = sys.argv[1:]
model = torch.nn.Linear(512, 512)
optimizer, last, step = torch.optim.SGD(model.parameters(), lr=0.1), f"{folder}/last", 0

def slow_copy():
    with open(last, "rb") as source, open("backup/last", "wb", buffering=0) as copy:
        while data := source.read(2**16):
            copy.write(data)
            time.sleep(0.05)

if habit in ("link", "symlink", "rename"):
    getattr(os, habit)(os.path.abspath("backup/last"), last)
elif os.path.exists(last):
    with open(last, "rb") as file:
        state = pickle.load(file)
    model.load_state_dict(state["model"])
    step = state["step"]
log = open("log.txt", "w")
log.write("x" * 2**21)
while step < 30:
    step += 1
    time.sleep(0.02)
    model(torch.randn(512)).sum().backward()
    optimizer.step()
    if habit == "logs":
        print(step, file=log, flush=True)
        subprocess.run(["sh", "-c", "head -c 700000 /dev/zero >sample.png"], check=True)
        os.closerange(log.fileno() + 1, 256)
    if step % 4 == 0:
        path = last if "link" in habit else f"{folder}/partial"
        with open(path, "wb") as file:
            pickle.dump({"model": model.state_dict(), "step": step}, file)
        os.replace(path, last)
        if habit == "thread":
            threading.Thread(target=slow_copy).start()
        elif habit == "subprocess":
            subprocess.run(["cp", last, "backup/last"])
        elif habit == "subprocess-renames":
            subprocess.run(f"cp {last} {folder}/copy && mv {folder}/copy backup/last", shell=True)
"""
REAL = os.urandom(2**20 + 1)


def drill(cli, habit, code, *options, **how):
    (cli.folder / "job.py").write_text(JOB)
    command = (sys.executable, "job.py", "{folder}", habit)
    done = cli("drill", "-o", "drill.json", *options, "--", *command, code=code, **how)
    done.assert_nothing_left()
    cases = json.loads((cli.folder / "drill.json").read_text())["cases"]
    return done, [fault for case in cases for fault in case["drill"]["faults"]]


@pytest.fixture
def backup(cli):
    (cli.folder / "backup").mkdir()
    return cli.folder / "backup/last"


@pytest.mark.parametrize(
    "habit",
    ["link", "symlink", "subprocess", *map(thorough, ("thread", "rename", "subprocess-renames"))],
)
def test_a_real_checkpoint_is_unchanged_and_named(cli, backup, habit):
    backup.write_bytes(REAL)
    done, faults = drill(cli, habit, 2, "--when", "mid-save")
    assert backup.read_bytes() == REAL
    assert not faults and f"{backup}, which is not in {{folder}}" in done.errors[0]


@pytest.mark.parametrize("habit", ["thread", thorough("subprocess")])
def test_a_new_mirror_ends_whole_and_stops_the_drill_before_a_fault(cli, backup, habit):
    done, faults = drill(cli, habit, 2, "--when", "mid-save")
    assert pickle.loads(backup.read_bytes())["step"] in (4, 8)
    assert not faults and f"saved to {backup}" in done.errors[0]


def test_logs_and_samples_elsewhere_are_neither_cut_nor_taken_for_checkpoints(cli):
    _, [fault] = drill(cli, "logs", 0, "--when", "mid-save")
    assert (fault["outcome"], fault["step"], fault["resumed_from_step"]) == ("resumed", 8, 4)
    assert (cli.folder / "sample.png").stat().st_size == 700_000


@pytest.mark.parametrize("habit", ["link", thorough("symlink")])
def test_a_host_without_libseccomp_refuses_a_link(cli, backup, habit):
    backup.write_bytes(REAL)
    (cli.folder / "libseccomp.so.2").touch()
    done, _ = drill(cli, habit, 2, env={"LD_LIBRARY_PATH": str(cli.folder)}, cold=True)
    assert backup.read_bytes() == REAL and "is linked both in {folder}" in done.errors[0]


@pytest.mark.thorough
def test_a_host_without_libseccomp_says_what_was_not_checked(cli):
    (cli.folder / "libseccomp.so.2").touch()
    how = {"env": {"LD_LIBRARY_PATH": str(cli.folder)}, "cold": True}
    done, _ = drill(cli, "none", 0, "--when", "step", **how)
    assert "subprocesses write were not checked" in done.stdout
