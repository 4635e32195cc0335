"""The launcher for this host: one agent, as a child of the coordinator."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO

import msgspec

from ckptbench.launch.fleet import Fleet, Node
from ckptbench.launch.launcher import Launcher
from ckptbench.launch.network import LOOPBACK
from ckptbench.launch.wire import Channel, tail_of
from ckptbench.planning.secrets import Secrets

_BOOT = """\
import pkgutil, sys
entry, argument, parent, *sys.path[:] = sys.argv[1:]
from ckptbench import host
host.die_with_parent(int(parent))
pkgutil.resolve_name(entry)(argument)
"""
# Thread pools do not survive a fork, and would compete with the I/O.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


_SECRETS = "CKPTBENCH_AGENT_SECRETS"


def inherited_secrets() -> Secrets:
    """Take the secrets from the agent's environment, as other users could read an argument."""
    return msgspec.json.decode(os.environ.pop(_SECRETS, "{}"), type=Secrets)


class AgentProcess:
    """Calls `entry` with one argument, in a child that has this process's packages."""

    def __init__(
        self,
        entry: str,
        argument: str,
        secrets: Secrets,
        fds: tuple[int, ...] = (),
        env: Mapping[str, str] = {},
    ) -> None:
        env = {**env, _SECRETS: msgspec.json.encode(secrets).decode()}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = self._start(entry, argument, fds, {**ONE_THREAD, **env}, self._log)

    @staticmethod
    def _start(
        entry: str, argument: str, fds: tuple[int, ...], env: Mapping[str, str], log: IO[bytes]
    ) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-c", _BOOT, entry, argument, str(os.getpid()), *sys.path],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=fds,
            env={**os.environ, **env},
            start_new_session=True,  # Ctrl-C reaches the coordinator alone, which stops the rest.
        )

    def log(self) -> str:
        return tail_of(self._log.fileno())

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._log.close()


def start_agent(secrets: Secrets, *, shared: bool = False) -> tuple[AgentProcess, socket.socket]:
    """Start an agent on this host. With `shared`, other hosts can reach its rank 0."""
    ours, theirs = socket.socketpair()
    entry = f"ckptbench.rank.agent:serve_{'cluster' if shared else 'host'}"
    env = {} if shared else {"GLOO_SOCKET_IFNAME": "lo"}
    with theirs:
        return AgentProcess(entry, str(theirs.fileno()), secrets, (theirs.fileno(),), env), ours


class LocalLauncher(Launcher):
    @contextmanager
    def fleet(self, ranks: int | None = None) -> Iterator[Fleet]:
        """Start the agent, and return while it loads torch."""
        agent, connection = start_agent(self.secrets)
        try:
            yield Fleet("local", [Node(Channel(connection), LOOPBACK, log=agent.log)], self.secrets)
        finally:
            connection.close()
            agent.close()
