"""gVisor lacks some facts about the host, and words others in its own way."""

import json
import subprocess
import sys

import pytest

from tests.support.command import ONCE, ROOT, TINY
from tests.support.jobs import JOBS
from tests.support.needs import program, root, thorough


@pytest.mark.parametrize(
    "command",
    [
        (
            "run",
            *ONCE,
            "--ranks",
            4,
            "--engine",
            "native,safetensors",
            "--strategy",
            "sync,async-process",
        ),
        thorough(("run", *ONCE, "--engine", "torch,dcp", "--strategy", "async,staged")),
        thorough(("drill", "--steps", 6, "--save-every", 2, "--crash-at", 5)),
    ],
    ids=["run", "frameworks", "drill"],
)
def test_a_command_works_under_gvisor(command):
    """The sandbox has no network, and keeps what is written in its own memory."""
    root()
    sandbox = [program("runsc"), "--rootless", "--network=none", "do", f"--cwd={ROOT}"]
    ours = [
        sys.executable,
        "-m",
        "ckptbench",
        command[0],
        *TINY,
        *command[1:],
        "--no-save",
        "--json",
    ]
    done = subprocess.run([*sandbox, *map(str, ours)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    cases = json.loads(done.stdout)["cases"]
    assert all(case["status"] == "ok" and case["loads"] for case in cases)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("command", "folder", "words"),
    [
        (("record",), "/tmp", "3 checkpoints, one every 4 steps"),
        (("drill", "--when", "mid-save", "--target", "/tmp"), "{folder}", "were not checked"),
    ],
    ids=["record", "drill"],
)
def test_a_users_job_is_followed_under_gvisor(command, folder, words):
    root()
    sandbox = [program("runsc"), "--rootless", "--network=none", "do", f"--cwd={ROOT}"]
    job = [sys.executable, JOBS / "habits_job.py", folder]
    ours = [sys.executable, "-m", "ckptbench", *command, "-o", "/tmp/job.json", "--", *job]
    done = subprocess.run([*sandbox, *map(str, ours)], capture_output=True, text=True)
    assert done.returncode == 0 and words in " ".join((done.stdout + done.stderr).split())
