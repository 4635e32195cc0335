"""Record real jobs, and read what they timed themselves."""

import json
import sys
import textwrap

from tests.support.command import ROOT

JOBS = ROOT / "benchmarks/jobs"
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
TWO_RANKS = (*TORCHRUN, "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1")
LOOP = """\
import os, sys, time, threading, torch
torch.manual_seed(0)
model = torch.nn.Linear(1024, 1024)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
rank = int(os.environ.get("RANK", 0))
os.makedirs("out", exist_ok=True)

def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)

def before_step(step): pass
def at_end(): pass
{body}
for step in range(1, {steps} + 1):
    before_step(step)
    time.sleep({step_s})
    model(torch.ones(1024)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % {every} == 0:
        save(step)
at_end()
"""
MODEL_BYTES = 4 * (1024 * 1024 + 1024)


def loop(cli, body, steps=13, every=4, step_s=0.01, name="job.py"):
    """Write a plain training loop. `body` defines `save(step)`."""
    text = LOOP.format(body=textwrap.dedent(body), steps=steps, every=every, step_s=step_s)
    (cli.folder / name).write_text(text)
    return name


def recorded(cli, *command, output="job.json", **options):
    """Returns the finished command, and its one case."""
    env = {"OMP_NUM_THREADS": "1"} | options.pop("env", {})
    done = cli("record", "-v", "-o", output, "--", *command, env=env, **options)
    assert "could not be finished" not in done.stderr, done.stderr
    [case] = json.loads((cli.folder / output).read_text())["cases"]
    return done, case


def recorded_loop(cli, body, **shape):
    return recorded(cli, sys.executable, loop(cli, body, **shape))


def codes(case):
    return {warning["code"] for warning in case["warnings"]}


def message(case, code):
    [text] = [warning["message"] for warning in case["warnings"] if warning["code"] == code]
    return text


def bytes_in(*paths):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    return sum(file.stat().st_size for file in files)


def drilled(cli, *job, options=(), launcher=(sys.executable,), target="target", **how):
    """Drill one of the example jobs. Returns the finished command, and its faults."""
    script, *more = job
    command = (*launcher, JOBS / f"{script}_job.py", "{folder}", "--steps", 20, *more)
    words = ("drill", "-v", "--target", target, "-o", "drill.json", *options, "--", *command)
    done = cli(*words, env={"OMP_NUM_THREADS": "1"}, **how)
    done.assert_nothing_left()
    cases = json.loads((cli.folder / "drill.json").read_text())["cases"]
    return done, [fault for case in cases for fault in case["drill"]["faults"]]
