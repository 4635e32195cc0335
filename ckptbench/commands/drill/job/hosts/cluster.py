"""The hosts of a drill, and how their agents come to it.

Under a launcher such as srun, the probe turns each task into an agent. Around torchrun, the user
starts a drill on each host, and all but the first become agents.
"""

import hashlib
import json
import os
import re
import secrets
import select
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ckptbench.commands.drill.job.faults import JobCommand
from ckptbench.commands.drill.job.folder import FolderView
from ckptbench.commands.drill.job.hosts import agent
from ckptbench.commands.drill.job.hosts.job import Job
from ckptbench.commands.drill.job.hosts.peers import Peer
from ckptbench.commands.drill.job.hosts.scratch import Scratch
from ckptbench.commands.drill.job.hosts.start import Start
from ckptbench.errors import RankError, UsageError
from ckptbench.launch import network
from ckptbench.launch.allocation import AllocationMember
from ckptbench.probe.process import start_ticks
from ckptbench.probe.remote import INVITATION_FILE
from ckptbench.units import counted, format_duration

_REMOTE_LAUNCHER = re.compile(r"(^|[\s/;&|(])(srun|mpirun|mpiexec|prun|jsrun)(\.\w+)?(\s|$)")
_HOSTS = r"--(?:nnodes|num[-_]nodes|num[-_]machines)[= ](?:\d+:)?(\d+)"
_NUMBER = r"--(?:node|machine)[-_]rank[= ](\d+)"
_ADDRESS = r"--(?:master[-_]addr|main[-_]process[-_]ip|rdzv[-_]endpoint)[= ]([^\s:]+)"
_PORT = r"--(?:(?:master|main[-_]process)[-_]port[= ]|rdzv[-_]endpoint[= ][^\s:]+:)(\d+)"
_USUAL_PORT = 29500
_BOOT = "import sys; sys.path[:] = {paths!r}; import {module} as agent; agent.stand_in_for_a_task()"


class Meeting(NamedTuple):
    """Where the drills of several hosts find each other."""

    hosts: int
    is_first: bool
    addresses: tuple[str, ...]
    port: int
    """It is the one after the job's own."""

    @property
    def token(self) -> str:
        """It only keeps two drills apart. An agent runs its own command, and no other."""
        return hashlib.sha256(f"drill of {self.hosts} hosts".encode()).hexdigest()


def meeting_of(command: Sequence[str], member: AllocationMember | None) -> Meeting | None:
    """Find the other hosts' drills by the launcher that started them, or by torchrun's flags."""
    text = " ".join(command)
    if member and member.size > 1:
        addresses = (network.LOOPBACK,) if member.one_host else (member.master, *member.addresses)
        return Meeting(member.size, member.rank == 0, addresses, member.port + 1)
    hosts = int(_flag(_HOSTS, text, "PET_NNODES").rpartition(":")[2] or 1)
    if hosts < 2 or _REMOTE_LAUNCHER.search(text):
        return None
    if not (address := _flag(_ADDRESS, text, "PET_MASTER_ADDR", "MASTER_ADDR")):
        raise UsageError(
            f"the command asks for {hosts} hosts. Start a drill on each, and give torchrun "
            "--master-addr or --rdzv-endpoint, by which they find each other"
        )
    number = _flag(_NUMBER, text, "PET_NODE_RANK")
    port = int(_flag(_PORT, text, "PET_MASTER_PORT", "MASTER_PORT") or _USUAL_PORT) + 1
    return Meeting(hosts, number == "0" if number else _is_this_host(address), (address,), port)


def follow(meeting: Meeting, command: JobCommand, timeout_s: float) -> int:
    """Run this host's part of each trial. Returns the exit code of the first host's drill."""
    channel = agent.connect(meeting.addresses, meeting.port, meeting.token, timeout_s)
    with tempfile.TemporaryDirectory(prefix="drill", ignore_cleanup_errors=True) as spool:
        return agent.Agent(channel, Path(spool), command.words_for, is_a_task=False).serve()


@contextmanager
def gathered(meeting: Meeting | None, timeout_s: float, patience_s: float) -> Iterator[list[Peer]]:
    """Wait for the other hosts' drills."""
    peers: list[Peer] = []
    try:
        if meeting:
            _gather(meeting, peers, timeout_s, patience_s)
        yield peers
    finally:
        for peer in peers:
            peer.channel.close()


class Cluster:
    def __init__(
        self, command: JobCommand, shared: Path, peers: list[Peer], timeout_s: float
    ) -> None:
        """`shared` is a folder that all hosts see, and `peers` are the other hosts' drills."""
        self._command, self._peers, self._timeout_s = command, peers, timeout_s
        self._stack = ExitStack()
        own = spool = self._temporary(None, "drill")
        self._listener: socket.socket | None = None
        self._token = secrets.token_hex(16)
        is_in_slurm = int(os.environ.get("SLURM_JOB_NUM_NODES") or 0) > 1
        if not peers and (is_in_slurm or _REMOTE_LAUNCHER.search(command.text)):
            spool = self._temporary(shared, ".ckptbench-drill-")
            self._listener = self._stack.enter_context(network.listen(shared=True))
            self._invite(spool / INVITATION_FILE, own, self._listener.getsockname()[1])
        self._scratch, self._own, self._trials = Scratch(spool), own, 0

    def close(self) -> None:
        self._stack.close()

    def start(self, folder: FolderView, *, is_restart: bool) -> Job:
        self._trials += not is_restart
        self._scratch.local = self._own / f"t{self._trials}"
        local = str(self._scratch.local)
        words = self._command.words_for(folder.place, local, is_restart)
        job = Job(Start(words, self._scratch, folder))
        for peer in self._peers:
            peer.require_alive()
            job.add(
                peer,
                (folder.place, folder.is_bucket, is_restart, self._scratch.local.name),
                runs_the_command=True,
            )
        if listener := self._listener:

            def accept() -> None:
                if peer := Peer.accept(listener, self._token, self._timeout_s):
                    job.add(
                        peer,
                        (folder.place, folder.is_bucket, is_restart, local),
                        runs_the_command=False,
                    )

            job.watch(listener, accept)
        return job

    def _temporary(self, above: Path | None, prefix: str) -> Path:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=above)).resolve()
        self._stack.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def _invite(self, path: Path, scratch: Path, port: int) -> None:
        """Only this user can read it, as its folder is private."""
        paths = [os.path.abspath(each) for each in sys.path]
        invitation = {
            "drill": [os.getpid(), start_ticks(os.getpid()), socket.gethostname()],
            "agent": [sys.executable, "-I", "-c", _BOOT.format(paths=paths, module=agent.__name__)],
            "addresses": [*network.own_addresses(), network.LOOPBACK],
            "port": port,
            "token": self._token,
            "scratch": str(scratch),
        }
        path.write_text(json.dumps(invitation))


def _gather(meeting: Meeting, peers: list[Peer], timeout_s: float, patience_s: float) -> None:
    deadline_s = time.monotonic() + timeout_s
    try:
        listener = network.listen(meeting.port, shared=meeting.addresses != (network.LOOPBACK,))
    except OSError as error:
        raise UsageError(f"cannot listen on port {meeting.port}: {error.strerror}") from None
    with listener:
        while len(peers) < meeting.hosts - 1:
            if not select.select([listener], [], [], max(deadline_s - time.monotonic(), 0))[0]:
                raise RankError(
                    f"{counted(meeting.hosts - 1 - len(peers), 'host')} started no drill within "
                    f"{format_duration(timeout_s)} (--launch-timeout). Start one on each host"
                )
            peers += filter(None, [Peer.accept(listener, meeting.token, patience_s)])


def _flag(pattern: str, text: str, *variables: str) -> str:
    """torchrun also takes each of its flags from a variable."""
    found = re.search(pattern, text)
    return found[1] if found else next(filter(None, map(os.environ.get, variables)), "")


def _is_this_host(name: str) -> bool:
    with suppress(OSError):
        _, own = network.own_address_towards(name)
        return own in {
            each[4][0] for each in socket.getaddrinfo(name, None)
        } or network.is_loopback(own)
    return False
