"""One start of the user's command: its processes, its output and its messages."""

import json
import os
import secrets
import selectors
import signal
import socket
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Self

import msgspec
import psutil

from ckptbench import host
from ckptbench.commands.drill.job import subreaper
from ckptbench.commands.drill.job.guard import Guard
from ckptbench.commands.drill.job.messages import Message, Waiting
from ckptbench.commands.drill.job.outside import Outside
from ckptbench.commands.drill.job.syscalls import Listener
from ckptbench.errors import UsageError
from ckptbench.probe.drillline import ADDRESS_FILE

_KEPT_OUTPUT_BYTES, _SHOWN_LINES = 2**16, 20
_CREDENTIALS = struct.Struct("3i")
_FREEZE_S, _END_S = 2.0, 30.0


class Start:
    """It signals only the descendants of its own subreaper, and leaves none of them."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], spool: Path, outside: Outside
    ) -> None:
        self.exit_code: int | None = None
        self._errors: dict[int, str] = {}
        self._at_work: set[int] = set()
        """The processes that have loaded, stepped or saved."""
        self.live_pids: set[int] = set()
        """Those of its processes that have sent a message, and not ended."""
        self._output = b""
        self._inbox: deque[Waiting] = deque()
        self._sockets: list[socket.socket] = []
        self._exited: set[int] = set()
        self._without_lifeline: set[int] = set()
        self._selector = selectors.DefaultSelector()
        name = f"ckptbench-{secrets.token_hex(8)}"
        (spool / ADDRESS_FILE).write_text(name)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{name}")
        self._listener.listen(socket.SOMAXCONN)
        self._to_subreaper, subreapers_end = socket.socketpair()
        self.began_s = time.monotonic()
        with subreapers_end:
            self._subreaper = subprocess.Popen(
                [sys.executable, "-P", "-m", subreaper.__name__, *command],
                env=environment,
                stdin=subreapers_end.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        _, descriptors, _, _ = socket.recv_fds(self._to_subreaper, 1, 1)
        self.outside = outside
        self.guard: Guard | None = None
        """There is none on a host that cannot pause the job's system calls."""
        if descriptors:
            self.guard = Guard(Listener(descriptors[0]), outside, self.files_being_written)
        assert self._subreaper.stdout
        self._selector.register(self._subreaper.stdout, selectors.EVENT_READ, self._read_output)
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._selector.register(self._to_subreaper, selectors.EVENT_READ, self._read_exit_code)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.freeze()  # No process must see another one die, and react.
        self._to_subreaper.close()
        with suppress(subprocess.TimeoutExpired):
            self._subreaper.wait(_END_S)
        if self.guard:
            self.guard.close()
        assert self._subreaper.stdout
        self._selector.close()
        self._subreaper.stdout.close()
        for each in (*self._sockets, self._listener):
            each.close()

    @property
    def error(self) -> str | None:
        """The first exception that ended a process, and by preference one that was at work.

        An idle helper may fail because its rank did, and tell it sooner.
        """
        at_work = [error for pid, error in self._errors.items() if pid in self._at_work]
        return next(iter(at_work or self._errors.values()), None)

    @property
    def output(self) -> str:
        """The last lines that it printed."""
        return "\n".join(self._output.decode(errors="replace").splitlines()[-_SHOWN_LINES:])

    def next(self, timeout_s: float) -> Waiting | None:
        if not self._inbox:
            for key, _ in self._selector.select(timeout_s):
                key.data()
            self._note_deaths()
        return self._inbox.popleft() if self._inbox else None

    def processes(self, root: int | None = None) -> list[psutil.Process]:
        """List the job's processes, or one of them with its descendants."""
        with suppress(psutil.Error):
            own = psutil.Process(self._subreaper.pid).children(recursive=True)
            if root is None:
                return own
            for process in own:
                if process.pid == root:
                    return [process, *process.children(recursive=True)]
        return []

    def freeze(self) -> None:
        """Stop all its processes, and wait until none runs."""
        with self.between_writes():
            deadline_s = time.monotonic() + _FREEZE_S
            while (running := [p for p in self.processes() if _runs(p)]) and (
                time.monotonic() < deadline_s
            ):
                send(running, signal.SIGSTOP)
                time.sleep(0.001)

    def between_writes(self) -> AbstractContextManager[None]:
        """A process that is signalled in this context leaves no file outside half written."""
        return self.guard.between_writes() if self.guard else nullcontext()

    def files_being_written(self) -> set[str]:
        """List the files that it has open for writing, but not to append to."""
        return {path for each in self.processes() for path in host.files_being_written(each.pid)}

    def _read_output(self) -> None:
        assert self._subreaper.stdout
        if data := os.read(self._subreaper.stdout.fileno(), _KEPT_OUTPUT_BYTES):
            self._output = (self._output + data)[-_KEPT_OUTPUT_BYTES:]
        else:
            self._selector.unregister(self._subreaper.stdout)

    def _read_exit_code(self) -> None:
        self._selector.unregister(self._to_subreaper)
        self.exit_code = int(self._to_subreaper.recv(64) or -signal.SIGKILL)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        self._sockets = [*(each for each in self._sockets if each.fileno() >= 0), connection]
        credentials = connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        pid, user, _ = _CREDENTIALS.unpack(credentials)
        if user != os.getuid() and not self.processes(pid):
            connection.close()
            return
        receive = partial(self._receive, connection, pid, bytearray())
        self._selector.register(connection, selectors.EVENT_READ, receive)

    def _receive(self, connection: socket.socket, pid: int, line: bytearray) -> None:
        data = connection.recv(2**16)
        line += data
        if data and not line.endswith(b"\n"):
            return
        self._selector.unregister(connection)
        if not data:
            connection.close()
            return
        message = msgspec.convert(json.loads(line), Message)
        pid = message.pid if pid == os.getpid() else pid  # gVisor names us as every peer.
        if pid not in self.live_pids and not self.processes(pid):
            connection.close()
            if not pid or psutil.pid_exists(pid):
                raise UsageError(
                    "the job trains in a process that its command did not start, as under srun or "
                    "in a container, so the drill cannot strike it. Run the drill in there"
                )
            return
        message.pid, message.at_s = pid, time.monotonic()
        if message.kind == "lifeline":
            self.live_pids.add(pid)
            ended = partial(self._note_end, connection, pid)
            self._selector.register(connection, selectors.EVENT_READ, ended)
            return
        if message.kind == "exit":
            self._exited.add(pid)
            if message.error:
                self._errors[pid] = message.error
        else:
            self._at_work.add(pid)
        self._inbox.append(Waiting(message, connection))

    def _note_end(self, lifeline: socket.socket, pid: int) -> None:
        self._selector.unregister(lifeline)
        self._without_lifeline.add(pid)

    def _note_deaths(self) -> None:
        """A process may also have closed its lifeline, with all its other descriptors."""
        for pid in set(filter(host.is_ending, self._without_lifeline)):
            self._without_lifeline.remove(pid)
            self.live_pids.discard(pid)
            if pid not in self._exited:
                died = Message(kind="died", pid=pid, at_s=time.monotonic())
                self._inbox.append(Waiting(died, None))


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _runs(process: psutil.Process) -> bool:
    try:
        return process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
