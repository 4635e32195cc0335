"""Send a process's events to the observer, in datagrams on a Unix socket.

Each send opens a socket of its own and closes it, so the job may close or reuse any descriptor.
"""

from __future__ import annotations

import hashlib
import os
import socket
import sys
import threading
from collections import deque
from contextlib import closing, suppress
from typing import Any

from . import process
from .handlers import reraise_if_from_a_handler
from .spoolfile import Event, encoded, mark_as_cut

CHUNK_BYTES = 2**16
_MOST_QUEUED = 20_000
_SEND_TIMEOUT_S, _CLOSING_S = 0.02, 2.0
_NAMESPACES = ("mnt", "pid", "time", "uts", "user")
_START_OBSERVER = """\
import os, sys
if os.fork():
    os._exit(0)
sys.path[0] = sys.argv[1]
from ckptbench_probe import observer
observer.main(sys.argv[1], int(sys.argv[2]))
"""


class Sender:
    def __init__(self, archive: str) -> None:
        """`archive` is the copy of the probe, which lies in the spool and has a recorder's name."""
        self._archive = archive
        self._name = f"{os.path.splitext(os.path.basename(archive))[0]}-{os.urandom(8).hex()}"
        self._address = ""
        self._queue: deque[Event] = deque()
        self._unsent = memoryview(b"")
        self._sending = threading.Lock()
        self._timeout_s = _SEND_TIMEOUT_S
        self.has_failed = False

    def put(self, event: Event) -> None:
        """Any thread may call this, and so may a signal handler that interrupts a call of it."""
        if self.has_failed:
            return
        self._queue.append(event)
        if len(self._queue) > _MOST_QUEUED:
            self._fail()
        while self._queue and not self.has_failed and self._sending.acquire(blocking=False):
            try:
                if not self._send(self._timeout_s):
                    return
            finally:
                self._sending.release()

    def close(self) -> None:
        """Wait until the events are in the spool, since a container ends with its job."""
        if self._address and not self.has_failed:
            self._timeout_s = _CLOSING_S
            self.put({"kind": "closing"})
            if self._queue or self._unsent:
                self._fail()
            else:
                await_spool(self._address, _CLOSING_S, self._name)
            self._address = ""

    def _send(self, timeout_s: float) -> bool:
        """Returns false if the observer is behind. The job then waits for it no more."""
        try:
            if not self._address:
                self._begin()
            with closing(_connected(self._address, timeout_s)) as line:
                while self._unsent or self._queue:
                    if not self._unsent:
                        events = [self._queue.popleft() for _ in range(len(self._queue))]
                        self._unsent = memoryview(encoded(events))
                    line.send(self._name.encode() + b"\n" + self._unsent[:CHUNK_BYTES])
                    self._unsent = self._unsent[CHUNK_BYTES:]
        except OSError as error:
            reraise_if_from_a_handler(error)
            if not isinstance(error, (socket.timeout, BlockingIOError)):
                self._fail()
            self._timeout_s = 0.0
            return False
        self._timeout_s = _SEND_TIMEOUT_S
        return True

    def _begin(self) -> None:
        self._address = start_observer(self._archive)
        self._queue.appendleft(process.described())
        # A process that `multiprocessing` has forked ends with no `atexit`.
        utilities: Any = sys.modules.get("multiprocessing.util")
        if utilities:
            utilities.Finalize(None, self.close, exitpriority=-100)

    def _fail(self) -> None:
        self.has_failed = True
        self._queue.clear()
        mark_as_cut(os.path.join(os.path.dirname(self._archive), self._name))


def start_observer(archive: str) -> str:
    """Give the address of the observer that shares this process's view, and start it if need be.

    A recorder calls this first, so a job starts one only on another host or in a container.
    """
    links = [f"/proc/self/ns/{name}" for name in _NAMESPACES]
    view = [archive, os.getuid(), *(os.readlink(link) for link in links if os.path.exists(link))]
    address = "\0ckptbench-" + hashlib.blake2b(ascii(view).encode(), digest_size=16).hexdigest()
    with closing(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)) as inbox:
        inbox.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        try:
            inbox.bind(address)
        except OSError as error:
            reraise_if_from_a_handler(error)
            return address
        _spawn(archive, inbox)
    return address


def await_spool(address: str, timeout_s: float, name: str = "") -> None:
    """Wait until the observer has written all that one process has sent, or with no name, all."""
    with suppress(OSError), closing(_connected(address, timeout_s)) as line:
        line.bind("")
        line.send(name.encode() + b"\n")
        line.recv(1)


def _connected(address: str, timeout_s: float) -> socket.socket:
    line = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        line.settimeout(timeout_s)
        line.connect(address)
    except BaseException:
        line.close()
        raise
    return line


def _spawn(archive: str, inbox: socket.socket) -> None:
    """The observer forks at once, so that it is no child for which the job might wait."""
    if "python" not in os.path.basename(sys.executable):
        raise OSError("Python is embedded in another program, which must not run again")
    needed = ("PYTHONHOME", "LD_LIBRARY_PATH")
    pid = os.posix_spawn(
        sys.executable,
        [sys.executable, "-S", "-c", _START_OBSERVER, archive, str(os.getpid())],
        {name: os.environ[name] for name in needed if name in os.environ},
        file_actions=[
            (os.POSIX_SPAWN_DUP2, inbox.fileno(), 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ],
        setsigmask=range(1, 32),  # A scheduler's SIGTERM comes just before the job's last save.
    )
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)
