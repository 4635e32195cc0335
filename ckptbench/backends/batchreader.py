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

from ckptbench.backends.base import BATCH_THREADS, SMALL_BYTES, Read
from ckptbench.backends.meter import Meter

# The numbers of io_setup, io_destroy, io_submit and io_getevents, for which libc has no function.
_CALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}.get(platform.machine())
_REQUEST = struct.Struct("<Q12xIQQq16x")  # struct iocb: tag, descriptor, buffer, size, offset
_EVENT = struct.Struct("<Q8xq8x")  # struct io_event: tag, result
_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECT | os.O_NONBLOCK
_PAGE = mmap.PAGESIZE

_syscall = ctypes.CDLL(None).syscall
_syscall.argtypes, _syscall.restype = [ctypes.c_long] * 6, ctypes.c_long


class BatchReader:
    """It has `BATCH_THREADS` queues, each with room for `most` reads of under `SMALL_BYTES`."""

    def __init__(self, folder: str, meter: Meter, most: int) -> None:
        self._folder, self._meter = folder, meter
        queues = [_Queue(most) for _ in range(BATCH_THREADS)]
        self.works = all(queue.context for queue in queues)
        """False where the kernel gives this process no queue."""
        self._free: SimpleQueue[_Queue] = SimpleQueue()
        for queue in queues:
            self._free.put(queue)

    def read(self, reads: Sequence[Read]) -> list[Read]:
        """Fill each read's memory. Returns those that failed, or that the kernel did not take."""
        queue = self._free.get()
        thread, fds, failed, notes = threading.get_ident(), [], [], []
        taken: list[tuple[Read, int, int]] = []
        self._meter.in_flight[thread] = "read", reads[0][0]
        start_s, used, folder = time.monotonic(), 0, self._folder
        pack, requests, address = _REQUEST.pack_into, queue.requests, queue.address
        try:
            for read in reads:
                key, offset, into = read
                try:
                    fd = os.open(f"{folder}/{key}", _FLAGS)
                except OSError:
                    failed.append(read)
                    continue
                fds.append(fd)
                skip, tag = offset % _PAGE, len(taken)
                size = (skip + len(into) + _PAGE - 1) // _PAGE * _PAGE
                pack(requests, tag * _REQUEST.size, tag, fd, address + used, size, offset - skip)
                taken.append((read, used + skip, skip))
                used += size
            waiting = queue.submit(len(taken))
            failed += [read for read, _, _ in taken[waiting:]]
            while waiting:
                events, end_s = queue.finished(waiting), time.monotonic()
                for tag, count in events:
                    read, start, skip = taken[tag]
                    if count - skip < (size := len(read[2])):
                        failed.append(read)
                    else:
                        read[2][:] = queue.buffer[start : start + size]
                        notes.append(("read", size, start_s, end_s, thread))
                waiting -= len(events)
        finally:
            del self._meter.in_flight[thread]
            self._meter.record_all(notes)
            for fd in fds:
                os.close(fd)
            self._free.put(queue)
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
