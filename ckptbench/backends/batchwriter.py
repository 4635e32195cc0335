"""Write many small files in three passes: write all, start all on their way, then sync each.

The waits then overlap, and neighbours share their metadata's blocks. Each call is timed in place,
since `Backend.request` would cost a quarter as much as the call itself.
"""

import os
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from ckptbench.backends import posix
from ckptbench.backends.meter import Note

if TYPE_CHECKING:
    from ckptbench.backends.local import LocalBackend


def write_batch(backend: "LocalBackend", files: Iterable[tuple[str, memoryview]]) -> None:
    meter, thread, fsync = backend.meter, threading.get_ident(), backend.config.fsync
    opened: deque[tuple[str, int]] = deque()
    notes: list[Note] = []
    doing, note, op, key = meter.in_flight, notes.append, "", ""
    try:
        for key, data in files:
            doing[thread], start_s = ("create", key), monotonic()
            try:
                fd = os.open(backend.path(key), posix.CREATE, 0o666)
                note(("create", 0, start_s, start_s := monotonic(), thread))
            except OSError:
                fd, start_s = (
                    backend.create(key),
                    monotonic(),
                )  # It makes folders, or names why not.
            opened.append((key, fd))
            doing[thread] = (op := "write"), key
            posix.write_all(fd, data, 0)
            note((op, len(data), start_s, monotonic(), thread))
            meter.ticks, op = meter.ticks + 1, ""
        for _, fd in opened if fsync else ():
            posix.start_writeback(fd)
            meter.ticks += 1
        while opened:
            (key, fd), start_s = opened[0], monotonic()
            if fsync:
                doing[thread] = (op := "fsync"), key
                os.fsync(fd)
                note((op, 0, start_s, start_s := monotonic(), thread))
            doing[thread] = (op := "close"), key
            os.close(opened.popleft()[1])
            note((op, 0, start_s, monotonic(), thread))
            meter.ticks += 1
    except OSError as error:
        if not op:  # It came from the files' memory, and not from the storage.
            raise
        raise backend.failure(op, key, error) from error
    finally:
        doing.pop(thread, None)
        meter.record_all(notes)
        for _, fd in opened:
            with suppress(OSError):
                os.close(fd)
