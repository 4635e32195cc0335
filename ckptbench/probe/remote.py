"""Bring a process that a launcher has started on another host under the drill's control."""

from __future__ import annotations

import json
import os
import sys

from . import process

INVITATION_FILE = "drill-invitation"
"""A file in the spool, which tells how to start an agent and where that finds the drill."""


def start_again_under_an_agent(spool: str) -> None:
    """Replace this process with an agent, which runs the same command again. It may also return.

    That happens when the process first imports torch, and so before it has done any work.
    """
    path = os.path.join(spool, INVITATION_FILE)
    if not os.path.exists(path):
        return
    invitation = json.loads(process.read(path))
    if not _descends_from(*invitation["drill"]):
        arguments = process.read("/proc/self/cmdline").split("\0")[1:-1]
        agent = invitation["agent"]
        os.execv(agent[0], [*agent, path, sys.executable, *arguments])


def _descends_from(pid: int, ticks: str, host: str) -> bool:
    if os.uname().nodename != host or process.start_ticks(pid) != ticks:
        return False
    ancestor = os.getppid()
    while ancestor not in (0, pid):
        fields = process.stat_fields(ancestor)
        ancestor = int(fields[1]) if fields else 0
    return ancestor == pid
