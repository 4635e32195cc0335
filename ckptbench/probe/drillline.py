"""A process's line to the drill. Each message waits for its answer, so a fault has an exact moment.

Each message has a connection of its own, since threads and signal handlers send them too.
"""

from __future__ import annotations

import ctypes
import json
import os
import resource
import signal
import socket
import sys
from typing import Any

ADDRESS_FILE = "drill-address"
"""A file in the spool, with the name of the drill's socket."""


class DrillLine:
    def __init__(self, spool: str) -> None:
        with open(os.path.join(spool, ADDRESS_FILE)) as file:
            self._address = "\0" + file.read()
        self._lifeline: socket.socket | None = None
        self._usual_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        self._limit_bytes: int | None = None
        self._limit_in_a_folder: dict[str, Any] | None = None
        self._sees_openings = False
        self.is_cut = False
        self.owes_error = False
        """The drill has asked for an exception."""

    @property
    def is_used(self) -> bool:
        return self._lifeline is not None

    def start_afresh(self) -> None:
        """A forked process must not keep its parent's line open, nor its limit."""
        if self._lifeline:
            self._lifeline.close()
        self._lifeline = None
        self._take_limit(None)

    def tell(self, message: dict[str, Any]) -> None:
        try:
            if not self._lifeline:  # Its end tells the drill of this process's end.
                self._lifeline = self._connect({"kind": "lifeline"})
            with self._connect(message) as connection, connection.makefile("rb") as answers:
                answer = json.loads(answers.readline())
        except (OSError, ValueError):
            self.is_cut = True
            return
        self.owes_error |= answer["raises"]
        self._take_limit(answer["limit"])

    def _connect(self, message: dict[str, Any]) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        connection.connect(self._address)
        connection.sendall(json.dumps(message).encode() + b"\n")
        return connection

    def _take_limit(self, limit: dict[str, Any] | None) -> None:
        if not limit or not limit["folder"]:
            self._limit_in_a_folder = None
            self._limit_files(limit["offset_bytes"] if limit else None)
            return
        self._limit_in_a_folder = limit
        if not self._sees_openings:
            self._sees_openings = True
            sys.addaudithook(self._note_opening)

    def _note_opening(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A limit would cut any file, so it must be off while the job writes one elsewhere."""
        limit = self._limit_in_a_folder
        if event != "open" or not limit:
            return
        path, _, flags = arguments
        if not isinstance(path, int) and flags & (os.O_WRONLY | os.O_RDWR):
            is_inside = os.path.realpath(os.fsdecode(path)).startswith(limit["folder"] + os.sep)
            self._limit_files(limit["offset_bytes"] if is_inside else None)

    def _limit_files(self, limit_bytes: int | None) -> None:
        """Have the kernel end this process when it writes past that offset of any file.

        That cuts a write in C++ or Rust at an exact byte, and runs no handler of the job's.
        """
        if limit_bytes == self._limit_bytes:
            return
        self._limit_bytes = limit_bytes
        soft, hard = self._usual_limits
        if limit_bytes is not None:
            libc = ctypes.CDLL(None)
            libc.signal(signal.SIGXFSZ, libc._exit)  # The signal's own action would dump a core.
            soft = limit_bytes
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
