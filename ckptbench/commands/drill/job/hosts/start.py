"""One start of the user's command on this host: its processes, its output and its messages."""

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
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import msgspec
import psutil
from msgspec import Struct

from ckptbench import host
from ckptbench.commands.drill.job.folder import FolderView
from ckptbench.commands.drill.job.hosts import gpus, subreaper
from ckptbench.commands.drill.job.hosts.guard import Guard, process_of
from ckptbench.commands.drill.job.hosts.outside import Outside, size_of
from ckptbench.commands.drill.job.hosts.scratch import Scratch
from ckptbench.commands.drill.job.hosts.syscalls import Listener, Syscall
from ckptbench.commands.drill.job.messages import FileCall, Limit, Message, Waiting
from ckptbench.errors import UsageError
from ckptbench.probe.drillline import ADDRESS_FILE
from ckptbench.probe.process import stat_fields
from ckptbench.units import MIB

_KEPT_OUTPUT_BYTES, _SHOWN_LINES = 2**16, 20
_CREDENTIALS = struct.Struct("3i")
_FREEZE_S, _END_S = 2.0, 300.0


ORDERS = (
    *("set_training", "hold_file_calls", "files_being_written", "written_elsewhere"),
    *("is_writing_outside", "process_count", "freeze", "limit", "kill", "kill_all"),
    *("give_notice", "any_is_busy", "any_handles_sigterm", "close"),
)
"""The methods that the coordinator may call from another host."""


class Status(Struct, kw_only=True):
    exit_code: int | None = None
    error: str | None = None
    """The first exception that ended a process, and by preference one that was at work."""
    is_error_at_work: bool = False
    """An idle helper may fail because its rank did, and tell it sooner."""
    output: str = ""
    """The last lines that it printed, once it has ended."""
    live_pids: list[int] = []
    """Those of its processes that have sent a message, and not ended."""
    is_guarded: bool = True
    victim: str | None = None


class Start:
    """It signals only the descendants of its own subreaper, and leaves none of them."""

    def __init__(
        self,
        command: Sequence[str],
        scratch: Scratch,
        folder: FolderView,
        *,
        is_a_task: bool = False,
    ) -> None:
        """A launcher's task keeps its own output, and its descriptors for MPI."""
        self._scratch, self._folder, self._outside = scratch, folder, Outside(folder, scratch)
        self._exit_code: int | None = None
        self._errors: dict[int, str] = {}
        self._at_work: set[int] = set()
        """The processes that have loaded, stepped or saved."""
        self._ranks: dict[int, int] = {}
        self._live_pids: set[int] = set()
        self._logs: set[str] = set()
        """The files that were open after the first step."""
        self._output = b""
        self._inbox: deque[Waiting] = deque()
        self._sockets: list[socket.socket] = []
        self._exited: set[int] = set()
        self._without_lifeline: set[int] = set()
        self._selector = selectors.DefaultSelector()
        name = f"ckptbench-{secrets.token_hex(8)}"
        (scratch.spool / ADDRESS_FILE).write_text(name)
        scratch.local.mkdir(parents=True, exist_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{name}")
        self._listener.listen(socket.SOMAXCONN)
        self._to_subreaper, subreapers_end = socket.socketpair()
        self.began_s = time.monotonic()
        with subreapers_end:
            self._subreaper = subprocess.Popen(
                [sys.executable, "-P", "-m", subreaper.__name__, *command],
                env=scratch.environment,
                stdin=subreapers_end.fileno(),
                stdout=None if is_a_task else subprocess.PIPE,
                stderr=None if is_a_task else subprocess.STDOUT,
                close_fds=not is_a_task,
                start_new_session=True,
            )
        _, descriptors, _, _ = socket.recv_fds(self._to_subreaper, 1, 1)
        self._guard: Guard | None = None
        """There is none on a host that cannot pause the job's system calls."""
        if descriptors:
            self._guard = Guard(Listener(descriptors[0]), self._outside, self.files_being_written)
        self._held_calls: deque[tuple[Syscall, FileCall]] = deque()
        self._held_count = os.eventfd(0)
        if self._subreaper.stdout:
            self.watch(self._subreaper.stdout, self._read_output)
        self.watch(self._listener, self._accept)
        self.watch(self._to_subreaper, self._read_exit_code)
        self.watch(self._held_count, self._take_held_calls)

    def close(self, loses_local_disk: bool) -> bool:
        """Kill what is left. Returns whether all of it has ended, and has released its GPUs."""
        self.freeze()
        killed = {each.pid for each in self._processes()}
        self._to_subreaper.close()
        deadline_s = time.monotonic() + _END_S
        with suppress(subprocess.TimeoutExpired):
            self._subreaper.wait(_END_S)
        has_ended = self._subreaper.returncode is not None and gpus.await_release(
            killed | self._at_work, deadline_s
        )
        if self._guard:
            self._guard.close()
        self._selector.close()
        os.close(self._held_count)
        for each in filter(None, (*self._sockets, self._listener, self._subreaper.stdout)):
            each.close()
        if loses_local_disk:
            self._scratch.lose_local_disk()
        return has_ended

    @property
    def status(self) -> Status:
        if self._guard and self._guard.failure:
            raise self._guard.failure
        at_work = [error for pid, error in self._errors.items() if pid in self._at_work]
        return Status(
            exit_code=self._exit_code,
            error=next(iter(at_work or self._errors.values()), None),
            is_error_at_work=bool(at_work),
            output="" if self._exit_code is None else self.output,
            live_pids=sorted(self._live_pids),
            is_guarded=self._guard is not None,
            victim=self._guard.victim if self._guard else None,
        )

    @property
    def output(self) -> str:
        return "\n".join(self._output.decode(errors="replace").splitlines()[-_SHOWN_LINES:])

    def watch(self, source: Any, on_readable: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, on_readable)

    def unwatch(self, source: Any) -> None:
        self._selector.unregister(source)

    def deliver(self, waiting: Waiting) -> None:
        self._inbox.append(waiting)

    def next(self, timeout_s: float) -> Waiting | None:
        if not self._inbox:
            for key, _ in self._selector.select(timeout_s):
                key.data()
            self._note_deaths()
        return self._inbox.popleft() if self._inbox else None

    def set_training(self, is_training: bool) -> None:
        self._outside.is_training = is_training
        self._logs = self._logs or self.files_being_written()

    def hold_file_calls(self, holds: bool) -> None:
        """Have each change in the folder wait for an answer, as a message does."""
        if self._guard:
            self._guard.is_held = self._hold if holds else lambda _: False

    def files_being_written(self) -> set[str]:
        """List the files that it has open for writing, but not to append to."""
        return {path for each in self._processes() for path in host.files_being_written(each.pid)}

    def written_elsewhere(self, weight_bytes: int) -> str | None:
        """Look for a checkpoint that goes elsewhere, by a route that the probe does not know."""
        with self._between_writes():
            if self._guard:
                return self._outside.written_checkpoint(weight_bytes)
            paths = filter(self._outside.holds, self.files_being_written() - self._logs)
            return next((path for path in paths if size_of(path) >= MIB), None)

    def is_writing_outside(self) -> bool:
        return bool(self._guard and self._guard.is_writing_outside())

    def process_count(self) -> int:
        return len(self._processes())

    def freeze(self) -> None:
        """Stop all its processes, and wait until none runs."""
        with self._between_writes():
            deadline_s = time.monotonic() + _FREEZE_S
            while (running := [p for p in self._processes() if _runs(p)]) and (
                time.monotonic() < deadline_s
            ):
                _send(running, signal.SIGSTOP)
                time.sleep(0.001)

    def limit(self, pids: list[int], limit: Limit | None) -> None:
        if self._guard:
            for pid in pids:
                self._guard.limit(pid, limit)

    def kill(self, pids: list[int]) -> None:
        """Kill these with their descendants."""
        with self._between_writes():
            _send((each for pid in pids for each in self._processes(pid)), signal.SIGKILL)

    def kill_all(self) -> None:
        self.freeze()
        _send(self._processes(), signal.SIGKILL)

    def give_notice(self, ranks: list[int], to_all_processes: bool) -> None:
        """Send SIGTERM to all, as Slurm does, or only to the first, as Kubernetes does.

        The kernel drops a signal for a container's first process if that has no handler for it.
        """
        with self._between_writes():
            processes = self._processes()
            first = [each for each in processes[:1] if host.catches(each.pid, signal.SIGTERM)]
            _send(processes if to_all_processes else first, signal.SIGTERM)

    def forward(self, number: int) -> None:
        _send(self._processes()[:1], number)

    def any_is_busy(self, pids: list[int]) -> bool:
        return any(host.is_busy(each.pid) for pid in pids for each in self._processes(pid))

    def any_handles_sigterm(self, pids: list[int]) -> bool:
        return any(host.catches(pid, signal.SIGTERM) for pid in pids)

    def _processes(self, root: int | None = None) -> list[psutil.Process]:
        """List the job's processes, or one of them with its descendants."""
        with suppress(psutil.Error):
            own = psutil.Process(self._subreaper.pid).children(recursive=True)
            if root is None:
                return own
            for process in own:
                if process.pid == root:
                    return [process, *process.children(recursive=True)]
        return []

    def _between_writes(self) -> AbstractContextManager[None]:
        """A process that is signalled in this context leaves no file outside half written."""
        return self._guard.between_writes() if self._guard else nullcontext()

    def _hold(self, call: Syscall) -> bool:
        names = [self._folder.name_of(path) for path in call.paths]
        is_above = call.kind == "sync" and all(self._folder.place.startswith(p) for p in call.paths)
        if not call.kind or not (is_above or any(name is not None for name in names)):
            return False
        shown = [
            "" if is_above else path if name is None else name
            for name, path in zip(names, call.paths, strict=True)
        ]
        self._held_calls.append((call, FileCall(kind=call.kind, names=shown, flags=call.flags)))
        os.eventfd_write(self._held_count, 1)
        return True

    def _take_held_calls(self) -> None:
        guard = self._guard
        assert guard
        for _ in range(os.eventfd_read(self._held_count)):
            call, described = self._held_calls.popleft()
            pid = process_of(call.thread)
            while pid > 1 and pid not in self._ranks:  # A rank's subprocess writes for that rank.
                pid = int((stat_fields(pid) or ["", "0"])[1])
            message = Message(
                kind="file",
                file=described,
                pid=pid,
                rank=self._ranks.get(pid, 0),
                at_s=time.monotonic(),
            )
            self.deliver(Waiting(message, partial(_release, guard, call)))

    def _read_output(self) -> None:
        assert self._subreaper.stdout
        if data := os.read(self._subreaper.stdout.fileno(), _KEPT_OUTPUT_BYTES):
            self._output = (self._output + data)[-_KEPT_OUTPUT_BYTES:]
        else:
            self._selector.unregister(self._subreaper.stdout)

    def _read_exit_code(self) -> None:
        self._selector.unregister(self._to_subreaper)
        self._exit_code = int(self._to_subreaper.recv(64) or -signal.SIGKILL)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        self._sockets = [*(each for each in self._sockets if each.fileno() >= 0), connection]
        credentials = connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        pid, user, _ = _CREDENTIALS.unpack(credentials)
        if user != os.getuid() and not self._processes(pid):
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
        if pid not in self._live_pids and not self._processes(pid):
            connection.close()
            if not pid or psutil.pid_exists(pid):
                raise UsageError(
                    "the job trains in a process that its command did not start, as in a "
                    "container, so the drill cannot reach it. Run the drill in there"
                )
            return
        message.pid, message.at_s = pid, time.monotonic()
        if message.kind == "lifeline":
            self._live_pids.add(pid)
            ended = partial(self._note_end, connection, pid)
            self._selector.register(connection, selectors.EVENT_READ, ended)
            return
        if message.kind == "exit":
            self._exited.add(pid)
            if message.error:
                self._errors[pid] = message.error
        else:
            self._at_work.add(pid)
        self._ranks[pid] = message.rank
        message.is_elsewhere = bool(
            message.place and not self._outside.is_the_drills(message.place)
        )
        self.deliver(Waiting(message, partial(_answer, connection)))

    def _note_end(self, lifeline: socket.socket, pid: int) -> None:
        self._selector.unregister(lifeline)
        self._without_lifeline.add(pid)

    def _note_deaths(self) -> None:
        """A process may also have closed its lifeline, with all its other descriptors."""
        for pid in set(filter(host.is_ending, self._without_lifeline)):
            self._without_lifeline.remove(pid)
            self._live_pids.discard(pid)
            if pid not in self._exited:
                died = Message(kind="died", pid=pid, at_s=time.monotonic())
                self._inbox.append(Waiting(died, None))


def _answer(connection: socket.socket, is_limited: bool, raises: bool) -> None:
    with connection, suppress(OSError):
        connection.sendall(
            msgspec.json.encode({"is_limited": is_limited, "raises": raises}) + b"\n"
        )


def _release(guard: Guard, call: Syscall, *_: bool) -> None:
    guard.release(call)


def _send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _runs(process: psutil.Process) -> bool:
    try:
        return process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
