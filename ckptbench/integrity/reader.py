"""Ranged reads of a user's files. Links are followed, as a Hugging Face cache has nothing else."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from ckptbench.backends.base import too_short
from ckptbench.backends.local import posix
from ckptbench.integrity.parts import Damage, Read
from ckptbench.transfer.store import OpenStore
from ckptbench.units import MIB
from ckptbench.workloads.image import PAGE_BYTES, round_up

_LEAST_DIRECT_BYTES = MIB // 4


class Reader:
    def __init__(self, store: OpenStore) -> None:
        self.store = store
        self.chunk_bytes = 4 * MIB if store.file_system else 8 * MIB
        """Each thread holds a buffer of about this size."""

    def of(self, name: str) -> Read:
        return partial(self._bytes, name)

    @contextmanager
    def view(self, name: str, start: int, end: int) -> Iterator[memoryview]:
        """Lend a range that begins at a page, and is no longer than a chunk and two pages."""
        capacity_bytes = self.chunk_bytes + 2 * PAGE_BYTES
        with self.store.buffers.borrowed(capacity_bytes, capacity_bytes) as buffer:
            if self.store.file_system:
                self._from_file(name, start, end, buffer, may_bypass=True)
            else:
                self.store.backend.get(name, start, buffer[: end - start])
            yield buffer[: end - start]

    def _bytes(self, name: str, offset: int, size_bytes: int) -> bytes:
        data = memoryview(bytearray(size_bytes))
        if data and self.store.file_system:
            self._from_file(name, offset, offset + size_bytes, data, may_bypass=False)
        elif data:
            self.store.backend.get(name, offset, data)
        return bytes(data)

    def _from_file(
        self, name: str, start: int, end: int, into: memoryview, *, may_bypass: bool
    ) -> None:
        mount, size_bytes = self.store.file_system, end - start
        assert mount
        may_bypass &= size_bytes >= _LEAST_DIRECT_BYTES and not mount.kind.is_fuse

        def read() -> None:
            descriptor = os.open(mount.path(name), os.O_RDONLY | os.O_NONBLOCK)
            try:
                is_cold = may_bypass and not posix.is_mostly_cached(descriptor, start, size_bytes)
                done = _read_direct(descriptor, into, start, size_bytes) if is_cold else 0
                done += posix.read_buffered(descriptor, into[done:size_bytes], start + done)
            except OSError as error:
                if error.errno in (errno.EIO, errno.EBADMSG):
                    raise Damage("unreadable", f"cannot be read: {error.strerror}") from None
                raise
            finally:
                os.close(descriptor)
            if done < size_bytes:
                raise too_short(end)

        mount.request("read", name, read, size_bytes)


def _read_direct(descriptor: int, into: memoryview, offset: int, size_bytes: int) -> int:
    """Read with `O_DIRECT`, which is faster and evicts nothing of a running job's. It may fail."""
    done = 0
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        done = os.preadv(descriptor, [into[: round_up(size_bytes, PAGE_BYTES)]], offset)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    return done
