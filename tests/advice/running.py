"""Write a job with advice pasted into it, and run, record or drill it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.advice.paste import pasted
from tests.support import servers

JOBS = Path(__file__).parent / "jobs"
IN_FULL = os.environ.get("ADVICE_IN_FULL") == "true"
"""Drill every combination, with every fault. That takes hours."""
ENV = {"OMP_NUM_THREADS": "1"}


def written(folder, script, lines=(), name="job", package="lightning.pytorch"):
    for shared in ("training.py", "continuing.py"):
        shutil.copy(JOBS / shared, folder)
    source = (JOBS / f"{script}_job.py").read_text().replace("lightning.pytorch", package)
    (folder / f"{name}.py").write_text(pasted(source, lines))
    return folder / f"{name}.py"


def reaching(s3):
    if not s3:
        return ENV
    keys = {
        f"AWS_{name.upper()}": s3.options[name] for name in ("access_key_id", "secret_access_key")
    }
    return ENV | keys | {"AWS_ENDPOINT_URL": s3.endpoint_url}


def run(job, *arguments, s3=None, fails=False):
    command = [sys.executable, job, *map(str, arguments)]
    how = {"capture_output": True, "text": True, "timeout": 500}
    done = subprocess.run(command, cwd=job.parent, env=os.environ | reaching(s3), **how)
    assert bool(done.returncode) == fails, done.stderr[-4000:]
    return done


def drill(cli, job, habits, when=None, s3=None, code=0):
    """Returns the finished command and its faults. With no moment it tries all."""
    options = ("--target", s3.place, *servers.reach(s3)) if s3 else ("--target", "target")
    if when:
        options += ("--when", when, *(("--fault", "power-cut") if when == "after-save" else ()))
    if "LightningModule" in job.read_text():  # It trains on its step's number, and on no batch.
        options += ("--allow", "data,random-state")
    command = (sys.executable, job, "{folder}", 24, *habits)
    done = cli("drill", "-v", "-o", "drill.json", *options, "--", *command, env=ENV, code=code)
    return done, json.loads((cli.folder / "drill.json").read_text())["cases"][0]["drill"]["faults"]


def assert_passes_the_drill(cli, job, habits, moments, s3=None):
    """Each rank of the job checks its own values after the restart."""
    for when in [None] if IN_FULL else moments:
        done, faults = drill(cli, job, habits, when, s3)
        assert faults, done.stdout
        for fault in faults:
            assert fault["outcome"] == "resumed" and fault["resumed_from_step"], done.stdout
            assert not fault["was_lucky"], done.stdout


def printed_code(output):
    """Cut the code out of what a command printed."""
    return [line[2:] for line in output.splitlines() if line.startswith("  ") or not line]
