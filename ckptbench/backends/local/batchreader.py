"""Read many small files at once with Linux's asynchronous direct I/O.

A thread for each read would spend its time handing the GIL over.
"""

import ctypes
import mmap
import os
import platform
import struct
import threading
import time
import weakref
from collections.abc import Sequence
from queue import SimpleQueue

from ckptbench.backends.local.files import SMALL_BYTES
from ckptbench.backends.meter import Meter

# The numbers of io_setup, io_destroy, io_submit and io_getevents, for which libc has no function.
_CALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}.get(platform.machine())
_REQUEST = struct.Struct("<Q12xIQQq16x")  # struct iocb: tag, descriptor, buffer, size, offset
_EVENT = struct.Struct("<Q8xq8x")  # struct io_event: tag, result
_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECT | os.O_NONBLOCK
_PAGE = mmap.PAGESIZE

_syscall = ctypes.CDLL(None).syscall
_syscall.argtypes, _syscall.restype = [ctypes.c_long] * 6, ctypes.c_long

Read = tuple[str, int, memoryview]
"""A key, an offset in that file, and the memory to fill."""
READING_THREADS = 2
"""So many threads read batches. More would only take the GIL from each other."""


class BatchReader:
    """It has `READING_THREADS` queues, each with room for `most` reads of under `SMALL_BYTES`."""

    def __init__(self, folder: str, meter: Meter, most: int) -> None:
        self._folder, self._meter = folder, meter
        queues = [_Queue(most) for _ in range(READING_THREADS)]
        self.works = all(queue.context for queue in queues)
        """False where the kernel gives this process no queue."""
        self._free: SimpleQueue[_Queue] = SimpleQueue()
        for queue in queues:
            self._free.put(queue)

    def read(self, reads: Sequence[Read]) -> list[Read]:
        """Fill each read's memory. Returns those that failed, or that the kernel did not take."""
        queue, thread = self._free.get(), threading.get_ident()
        fds: list[int] = []
        opened: list[Read] = []
        failed: list[Read] = []
        self._meter.in_flight[thread] = "read", reads[0][0]
        start_s, folder = time.monotonic(), self._folder
        try:
            # The system calls come one after another, as in `batchwriter`.
            for path, read in [(f"{folder}/{read[0]}", read) for read in reads]:
                try:
                    fds.append(os.open(path, _FLAGS))
                    opened.append(read)
                except OSError:
                    failed.append(read)
            return failed + self._fill(queue, opened, fds, start_s)
        finally:
            del self._meter.in_flight[thread]
            for fd in fds:
                os.close(fd)
            self._free.put(queue)

    def _fill(
        self, queue: "_Queue", reads: list[Read], fds: list[int], start_s: float
    ) -> list[Read]:
        pack, requests, address = _REQUEST.pack_into, queue.requests, queue.address
        used, places = 0, []
        for tag, (_, offset, into) in enumerate(reads):
            skip = offset % _PAGE
            size = (skip + len(into) + _PAGE - 1) // _PAGE * _PAGE
            pack(requests, tag * _REQUEST.size, tag, fds[tag], address + used, size, offset - skip)
            places.append((into, used + skip, skip))
            used += size
        waiting, buffer = queue.submit(len(reads)), queue.buffer
        failed = reads[waiting:]
        while waiting:
            events, end_s, sizes = queue.finished(waiting), time.monotonic(), []
            for tag, count in events:
                into, start, skip = places[tag]
                if count - skip < (size := len(into)):
                    failed.append(reads[tag])
                else:
                    into[:] = buffer[start : start + size]
                    sizes.append(size)
            self._meter.record_all("read", [start_s] * len(sizes), [end_s] * len(sizes), sizes)
            waiting -= len(events)
        return failed


class _Queue:
    """A queue in the kernel, with the memory that its reads fill."""

    def __init__(self, most: int) -> None:
        context = ctypes.c_ulong()
        if _CALLS:
            _syscall(_CALLS[0], most, ctypes.addressof(context), 0, 0, 0)
        self.context = context.value
        self.buffer = memoryview(mmap.mmap(-1, most * (SMALL_BYTES + _PAGE), mmap.MAP_PRIVATE))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.buffer))
        self.requests = ctypes.create_string_buffer(most * _REQUEST.size)
        first = ctypes.addressof(self.requests)
        self._pointers = (ctypes.c_uint64 * most)(
            *range(first, first + len(self.requests), _REQUEST.size)
        )
        self._events = ctypes.create_string_buffer(most * _EVENT.size)
        if _CALLS and self.context:
            weakref.finalize(self, _syscall, _CALLS[1], self.context, 0, 0, 0, 0).atexit = False

    def submit(self, count: int) -> int:
        """Start the first reads in `requests`. Returns how many the kernel took."""
        assert _CALLS
        pointers = ctypes.addressof(self._pointers)
        return max(int(_syscall(_CALLS[2], self.context, count, pointers, 0, 0)), 0)

    def finished(self, most: int) -> list[tuple[int, int]]:
        """Wait for a read, or a signal. Gives the tag and the result of each that has ended."""
        assert _CALLS
        count = _syscall(_CALLS[3], self.context, 1, most, ctypes.addressof(self._events), 0)
        return list(_EVENT.iter_unpack(self._events[: max(count, 0) * _EVENT.size]))  # type: ignore[arg-type]
