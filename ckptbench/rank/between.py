"""`--between`: run the user's own command on each host, untimed, before a load."""

import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any

from ckptbench.errors import CommandError
from ckptbench.launch.link import Link
from ckptbench.launch.wire import tail_of
from ckptbench.rank.engines.group import RankGroup
from ckptbench.units import format_duration


def run_between(
    link: Link, group: RankGroup, command: str | None, hosts: Sequence[int], timeout_s: float
) -> None:
    if not command:
        return
    group.barrier()
    if hosts.index(hosts[group.rank]) == group.rank:
        link.excuse(2 * timeout_s)
        _run(command, timeout_s)
        link.excuse(0)
    group.barrier()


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
