"""Ranged reads of a user's files. Links are followed, as a Hugging Face cache has nothing else."""

import errno
import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

from ckptbench.backends.base import too_short
from ckptbench.backends.local import posix
from ckptbench.integrity.parts import Damage, Read
from ckptbench.transfer.buffers import Buffers
from ckptbench.transfer.store import OpenStore
from ckptbench.units import MIB
from ckptbench.workloads.image import PAGE_BYTES, round_up

_LEAST_DIRECT_BYTES = MIB // 4


class Reader:
    def __init__(self, store: OpenStore) -> None:
        self.store = store
        self.chunk_bytes = 4 * MIB if store.file_system else 8 * MIB
        """Each thread holds a buffer of about this size."""
        self._buffers = Buffers(has_huge_pages=bool(store.file_system))
        self._cores = threading.Semaphore(len(os.sched_getaffinity(0)))
        """Cached data is only copied. More threads than cores would just evict the CPU's caches."""

    def of(self, name: str) -> Read:
        return partial(self._bytes, name)

    @contextmanager
    def view(self, name: str, start: int, end: int) -> Iterator[memoryview]:
        """Lend a range that begins at a page, and is no longer than a chunk and two pages."""
        mount, size_bytes = self.store.file_system, end - start
        may_bypass = bool(mount and not mount.kind.is_fuse) and size_bytes >= _LEAST_DIRECT_BYTES
        is_cached = may_bypass and self._is_cached(name, start, size_bytes)
        capacity_bytes = self.chunk_bytes + 2 * PAGE_BYTES
        with (
            self._cores if is_cached else nullcontext(),
            self._buffers.borrowed(capacity_bytes, capacity_bytes) as buffer,
        ):
            if mount:
                self._from_file(name, start, end, buffer, is_direct=may_bypass and not is_cached)
            else:
                self.store.backend.get(name, start, buffer[:size_bytes])
            yield buffer[:size_bytes]

    def _bytes(self, name: str, offset: int, size_bytes: int) -> bytes:
        data = memoryview(bytearray(size_bytes))
        if data and self.store.file_system:
            self._from_file(name, offset, offset + size_bytes, data, is_direct=False)
        elif data:
            self.store.backend.get(name, offset, data)
        return bytes(data)

    @contextmanager
    def _opened(self, name: str) -> Iterator[int]:
        assert self.store.file_system
        descriptor = os.open(self.store.file_system.path(name), os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _is_cached(self, name: str, offset: int, size_bytes: int) -> bool:
        with suppress(OSError), self._opened(name) as descriptor:
            return posix.is_mostly_cached(descriptor, offset, size_bytes)
        return False

    def _from_file(
        self, name: str, start: int, end: int, into: memoryview, *, is_direct: bool
    ) -> None:
        size_bytes = end - start

        def read() -> None:
            try:
                with self._opened(name) as descriptor:
                    done = _read_direct(descriptor, into, start, size_bytes) if is_direct else 0
                    done += posix.read_buffered(descriptor, into[done:size_bytes], start + done)
            except OSError as error:
                if error.errno in (errno.EIO, errno.EBADMSG):
                    raise Damage("unreadable", f"cannot be read: {error.strerror}") from None
                raise
            if done < size_bytes:
                raise too_short(end)

        self.store.backend.request("read", name, read, size_bytes)


def _read_direct(descriptor: int, into: memoryview, offset: int, size_bytes: int) -> int:
    """Read with `O_DIRECT`, which is faster and evicts nothing of a running job's. It may fail."""
    done = 0
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        done = os.preadv(descriptor, [into[: round_up(size_bytes, PAGE_BYTES)]], offset)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    return done
