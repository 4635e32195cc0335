"""Tell the hang watch of progress that is made by code which reports none."""

import os
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from ckptbench import host
from ckptbench.backends.base import Backend
from ckptbench.errors import StorageError
from ckptbench.units import KIB

_LOOKS_PER_TIMEOUT = 6
# A process that only logs, or polls its peers, moves less than this.
IDLE_BYTES_PER_S = 8 * KIB
# In the kernel's `tcp_info`: the bytes that the peer has acknowledged, and those received.
_TCP_BYTES = struct.Struct("120xQQ")


@contextmanager
def watching(backend: Backend, folder: str) -> Iterator[None]:
    """Inside this, the meter ticks while this rank's processes move bytes, or the folder grows.

    It looks only a few times in each hang timeout, so that it costs a save nothing.
    """
    over, every_s = threading.Event(), backend.config.hang_timeout_s / _LOOKS_PER_TIMEOUT

    def watch() -> None:
        moved, files = 0, None
        while not over.wait(every_s):
            before, moved = moved, _moved_bytes()
            if abs(moved - before) > IDLE_BYTES_PER_S * every_s:
                backend.meter.tick()
                continue
            with suppress(StorageError):
                if files != (files := backend.unmetered().listing(folder)):
                    backend.meter.tick()
            moved = _moved_bytes()

    threading.Thread(target=watch, name="activity", daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _moved_bytes() -> int:
    """Count what this process and its children have read and written, by any means."""
    own, total = psutil.Process(), socket_bytes()
    for process in (own, *own.children(recursive=True)):
        with suppress(*host.UNREADABLE):
            io = process.io_counters()
            total += io.read_chars + io.write_chars + io.read_bytes + io.write_bytes
    with suppress(*host.UNREADABLE), open("/proc/thread-self/io") as counters:
        return total - int(counters.readline().split()[1])  # This thread's reads of /proc.
    return total


def socket_bytes() -> int:
    total = 0
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError, struct.error):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTES.size)
                total += sum(_TCP_BYTES.unpack(info))
    return total
