"""A process's line to the drill. Each message waits for its answer, so a fault has an exact moment.

Each message has a connection of its own, since threads and signal handlers send them too.
"""

from __future__ import annotations

import ctypes
import json
import os
import signal
import socket
from typing import Any

from .handlers import reraise_if_from_a_handler

ADDRESS_FILE = "drill-address"
"""A file in the spool, with the name of the drill's socket."""


class DrillLine:
    def __init__(self, spool: str) -> None:
        with open(os.path.join(spool, ADDRESS_FILE)) as file:
            self._address = "\0" + file.read()
        self._lifeline: tuple[int, os.stat_result] | None = None
        """A connection whose end tells the drill of this process's end."""
        self.is_cut = False
        self.owes_error = False
        """The drill has asked for an exception."""

    @property
    def is_used(self) -> bool:
        return self._lifeline is not None

    def start_afresh(self) -> None:
        """A forked process must not keep its parent's lifeline open."""
        if self._lifeline and self._holds_lifeline():
            os.close(self._lifeline[0])
        self._lifeline = None

    def tell(self, message: dict[str, Any]) -> None:
        try:
            if not self._holds_lifeline():
                descriptor = self._connect({"kind": "lifeline"}).detach()
                self._lifeline = descriptor, os.fstat(descriptor)
            with self._connect(message) as connection, connection.makefile("rb") as answers:
                answer = json.loads(answers.readline())
        except (OSError, ValueError) as error:
            reraise_if_from_a_handler(error)
            self.is_cut = True
            return
        self.owes_error |= answer["raises"]
        if answer["is_limited"]:
            # The drill limits the size of our files. Python ignores the signal that follows, and
            # its own action would dump a core.
            libc = ctypes.CDLL(None)
            libc.signal(signal.SIGXFSZ, libc._exit)

    def _holds_lifeline(self) -> bool:
        """The job may have closed that descriptor, and have a file of its own under its number."""
        if not self._lifeline:
            return False
        descriptor, status = self._lifeline
        path = f"/proc/self/fd/{descriptor}"
        return os.path.exists(path) and os.path.samestat(os.stat(path), status)

    def _connect(self, message: dict[str, Any]) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        connection.connect(self._address)
        line = json.dumps({**message, "pid": os.getpid()}, default=str)
        connection.sendall(line.encode() + b"\n", socket.MSG_NOSIGNAL)
        return connection
