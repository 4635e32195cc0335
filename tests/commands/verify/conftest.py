import json
import os
import subprocess
import sys
import time

import pytest

from tests.support.command import ROOT


@pytest.fixture(scope="session")
def stack_job(tmp_path_factory):
    """Runs one of `stackjobs.JOBS`, and gives its ranks' digests, or `None` if it failed."""
    log = tmp_path_factory.mktemp("stacks") / "log"
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.stackjobs"],
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as server,
    ):

        def run(name, folder, checkpoint=None):
            request = [name, str(folder), checkpoint and str(checkpoint)]
            print(json.dumps(request), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        run.log = log
        yield run


@pytest.fixture
def age():
    """Makes all below a folder an hour older, so that nothing looks as if it were being written."""

    def make_older(folder, seconds=3600):
        for path in (path for path in folder.rglob("*") if path.is_file()):
            if (changed_s := path.stat().st_mtime) > time.time() - seconds / 2:
                os.utime(path, (changed_s - seconds,) * 2)

    return make_older
