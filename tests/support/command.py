"""Run the real command, as a user would."""

import json
import os
import random
import resource
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import warm

ROOT = Path(__file__).parents[2]
TINY = ("--workload", "gb", "--size-per-rank", "256KiB", "--step-time", "0", "--device", "cpu")
MODEL = ("--workload", "llama-tiny", "--scale", "0.01", "--step-time", "0", "--device", "cpu")
ONCE = ("--iterations", "1", "--warmup", "0")


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


class Process:
    """A started command. Its output goes to files, so that a test can look while it runs."""

    def __init__(self, module, arguments, folder, env, under=(), cold=False, host=None):
        self._tag = random.SystemRandom().randrange(2**50, 2**60)
        self._out, self._err = (folder / f".{self._tag}.{name}" for name in ("out", "err"))
        cold = (
            cold or under or any(name.startswith("PYTHON") for name in env.keys() - {"PYTHONPATH"})
        )
        env = {**os.environ, "PYTHONPATH": str(ROOT), "COLUMNS": "200", **env}
        arguments = list(map(str, arguments))
        with self._out.open("w") as out, self._err.open("w") as err:
            if cold:
                self.popen = subprocess.Popen(
                    [*map(str, under), sys.executable, "-m", module, *arguments],
                    cwd=folder,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                )
                with suppress(PermissionError):  # It has become another user's already.
                    resource.prlimit(self.popen.pid, warm.TAG_LIMIT, (self._tag, -1))
            else:
                if host:
                    del env["GLOO_SOCKET_IFNAME"]
                marks = self._tag, host and host.pid
                self.popen = warm.start(module, arguments, folder, env, (out, err), *marks)

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def errors(self):
        return [line for line in self.stderr.splitlines() if line.startswith("error: ")]

    def finish(self, code=0):
        """With no `code`, any will do."""
        assert code in (self.popen.wait(500), None), self.stdout[-2000:] + self.stderr
        return self

    def wait_for(self, text):
        wait_until(lambda: text in self.stderr or self.popen.poll() is not None)
        assert text in self.stderr, self.stderr

    def family(self):
        """Every live process that the command started, even an orphan."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.rlimit(warm.TAG_LIMIT)[0] == self._tag and process.status() != "zombie":
                    found.append(process)
        return found

    def rank(self, number):
        name = f"ckpt-rank-{number}"
        return wait_until(lambda: next((p for p in self.family() if p.name() == name), None))

    def assert_nothing_left(self):
        wait_until(lambda: not self.family(), timeout_s=10)


class Ckptbench:
    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for started in self._started:
            if started.popen.poll() is None:
                started.popen.kill()
                started.popen.wait()

    def start(self, *arguments, env=None, module="ckptbench", **how):
        """It starts a new interpreter if `cold`, `under` a wrapper, or with a Python variable."""
        self._started.append(Process(module, arguments, self.folder, env or {}, **how))
        return self._started[-1]

    def __call__(self, *arguments, code=0, **options):
        return self.start(*arguments, **options).finish(code)
