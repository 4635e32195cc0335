"""Write many small files in three passes: write all, start all on their way, then sync each.

The waits then overlap, and neighbours share their metadata's blocks. Between two system calls the
loops only read the clock. Python runs slowly just after a call, and holds up the other threads.
"""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from ckptbench.backends.local import posix
from ckptbench.backends.local.files import PosixFiles


def write_batch(backend: PosixFiles, files: Sequence[tuple[str, memoryview]]) -> None:
    batch = _Batch(backend, files)
    try:
        batch.write()
        batch.finish()
    except OSError as error:
        raise backend.failure(*backend.meter.in_flight[batch.thread], error) from error
    finally:
        backend.meter.in_flight.pop(batch.thread, None)
        for fd in batch.fds:
            with suppress(OSError):
                os.close(fd)


class _Batch:
    def __init__(self, backend: PosixFiles, files: Sequence[tuple[str, memoryview]]) -> None:
        self._backend, self._meter, self._files = backend, backend.meter, files
        self.thread = threading.get_ident()
        self.fds: list[int] = []
        """Those that are open."""

    def write(self) -> None:
        meter, thread, fds, flags = self._meter, self.thread, self.fds, posix.CREATE
        doing, paths = meter.in_flight, [self._backend.path(key) for key, _ in self._files]
        times_s = [monotonic()]
        for path, (key, data) in zip(paths, self._files, strict=True):
            doing[thread] = "create", key
            try:
                fd = os.open(path, flags, 0o666)
            except OSError:
                fd = self._backend.open_new(key)
            times_s.append(monotonic())
            fds.append(fd)
            doing[thread] = "write", key
            if (count := os.pwrite(fd, data, 0)) < len(data):
                posix.write_all(fd, data[count:], count)
            times_s.append(monotonic())
            meter.ticks += 1
        meter.record_all("create", times_s[0::2], times_s[1::2])
        meter.record_all("write", times_s[1::2], times_s[2::2], [len(d) for _, d in self._files])

    def finish(self) -> None:
        meter, thread, fds, fsync = self._meter, self.thread, self.fds, self._backend.config.fsync
        doing = meter.in_flight
        if fsync:
            posix.start_writeback(fds, meter.tick)
        fds.reverse()
        times_s = [monotonic()]
        for key, _ in self._files:
            if fsync:
                doing[thread] = "fsync", key
                os.fsync(fds[-1])
            times_s.append(monotonic())
            doing[thread] = "close", key
            os.close(fds.pop())
            times_s.append(monotonic())
            meter.ticks += 1
        if fsync:
            meter.record_all("fsync", times_s[0::2], times_s[1::2])
        meter.record_all("close", times_s[1::2], times_s[2::2])
