"""Kill a drill at random moments, and hold each recovery against a listing of the storage.

`python -m tests.support.soak 20` kills each strategy that often, on a folder and on S3. Names of
backends and strategies after the number pick some.
"""

import itertools
import random
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ckptbench.planning.targets import Target
from ckptbench.specs.strategies import STRATEGIES
from tests.support import servers
from tests.support.command import Ckptbench, wait_until

WORK = ("--workload", "mixed", "--size-per-rank", "24MiB", "--part-size", "5MiB", "--step-time", 0)
ENDLESS = ("--steps", 10**6, "--save-every", 1, "--keep-last", 2, "--max-restarts", 10**6)


def committed(target):
    keys = servers.contents(target)
    return [int(m[1]) for key in keys if (m := re.search(r"step-(\d+)/manifest.json$", key))]


def soak(cli, target, strategy, kills, seed):
    """A victim is a rank, a writer or the whole command. Returns the torn saves that were met."""
    rng, torn = random.Random(seed), 0
    drill = cli.start(
        "drill", *servers.flags(target), *WORK, *ENDLESS, "--strategy", strategy, "--keep-data"
    )
    wait_until(lambda: committed(target))
    run, case = next(key for key in servers.contents(target) if "step-" in key).split("/")[:2]
    location = target.child(f"{run}/{case}").place
    for _ in range(kills):
        victims = [p for p in drill.family() if p.name().startswith(("ckpt-rank", "ckpt-writer"))]
        victim = rng.choice([*sorted(victims, key=psutil.Process.name), None])
        time.sleep(rng.uniform(0, 0.4))
        newest, resumes = max(committed(target)), _resumes(drill)
        if victim:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        else:
            drill.popen.kill()
            drill.assert_nothing_left()
            torn += drill.stderr.count("never committed")
            drill, resumes = cli.start("drill", "--resume", location, *servers.reach(target)), []
        wait_until(
            lambda d=drill, known=resumes: _resumes(d) != known or d.popen.poll() is not None
        )
        assert len(_resumes(drill)) == len(resumes) + 1, drill.stderr
        assert _resumes(drill)[-1] >= newest, f"step {newest} was lost\n{drill.stderr}"
        assert "corrupt" not in drill.stderr and "wrong" not in drill.stderr, drill.stderr
    drill.popen.terminate()
    drill.finish(143)
    cli("restore", location, *servers.reach(target), "--no-save")
    cli("clean", target.place, *servers.reach(target), "--all", "--yes")
    assert servers.contents(target) == {}
    return torn + drill.stderr.count("never committed")


def _resumes(drill):
    return [int(step) for step in re.findall(r"resumed from step (\d+)\n", drill.stderr)]


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        Ckptbench(Path(folder)) as command,
        servers.s3() as s3,
    ):
        targets = Target(name="local", backend="local", place=f"{folder}/target"), s3
        cases = list(itertools.product(targets, STRATEGIES))
        for number, (place, name) in enumerate(cases):
            if not set(sys.argv[2:]) <= {place.backend, name}:
                continue
            count = int(sys.argv[1])
            met = soak(command, place, name, count, seed=number)
            print(
                f"{place.backend} {name}: {count} kills, {met} torn saves passed over", flush=True
            )
