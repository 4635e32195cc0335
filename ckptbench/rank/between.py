"""`--between`: run the user's own command on each host, untimed, before a load."""

import subprocess
import tempfile
from typing import Any

from ckptbench.errors import CommandError
from ckptbench.launch.wire import tail_of
from ckptbench.rank.bench import Bench
from ckptbench.units import format_duration


def run_between(bench: Bench) -> None:
    job = bench.job
    if not job.between:
        return
    bench.group.barrier()
    if job.hosts.index(job.hosts[bench.rank]) == bench.rank:
        bench.link.excuse(2 * job.config.hang_timeout_s)
        _run(job.between, job.config.hang_timeout_s)
        bench.link.excuse(0)
    bench.group.barrier()


def _run(command: str, timeout_s: float) -> None:
    """Run a command with its output in a file. What it leaves running would hold a pipe open."""
    with tempfile.TemporaryFile() as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        try:
            code = subprocess.run(command, shell=True, timeout=timeout_s, **streams).returncode
        except subprocess.TimeoutExpired:
            failure = f"did not end in {format_duration(timeout_s)} (--hang-timeout)"
        else:
            if code == 0:
                return
            failure = f"exited with code {code}"
        raise CommandError(f"--between {failure}", output=tail_of(log.fileno()))
