"""Streams on a mounted file system: one descriptor, through the page cache."""

import os
from contextlib import suppress
from functools import partial

from ckptbench.backends import posix
from ckptbench.backends.base import too_short
from ckptbench.backends.local import LocalBackend
from ckptbench.backends.store import Store
from ckptbench.backends.stream import Reader, Writer
from ckptbench.errors import StorageError
from ckptbench.units import KIB

_READ_AHEAD_BYTES = 8 * KIB


class FileWriter(Writer):
    def __init__(self, store: Store, backend: LocalBackend, key: str) -> None:
        self._store, self._backend, self._key = store, backend, key
        self._fd: int | None = backend.create(key)

    def append(self, data: memoryview) -> None:
        assert self._fd is not None
        for start in range(0, len(data), self._store.part_bytes):
            part = data[start : start + self._store.part_bytes]
            self._store.announce(self._key, writing=True, size_bytes=len(part))
            write = partial(posix.write_all, self._fd, part, self.position + start)
            self._backend.request("write", self._key, write, len(part))

    def finish(self) -> None:
        assert self._fd is not None
        self._backend.sync(self._key, self._fd)
        self._release()

    def abort(self) -> None:
        with suppress(StorageError):
            self._release()

    def _release(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            self._backend.close(self._key, fd)


class FileReader(Reader):
    """Small reads share a small buffer, as in Python's own files."""

    _fd = -1

    def __init__(self, store: Store, backend: LocalBackend, key: str) -> None:
        self._store, self._backend, self._key = store, backend, key
        self._fd = backend.request("open", key, partial(backend.open_to_read, key))
        self.size_bytes = os.fstat(self._fd).st_size
        self._held, self._held_at = memoryview(b""), 0

    def fill(self, into: memoryview) -> None:
        if len(into) >= _READ_AHEAD_BYTES:
            for start in range(0, len(into), self._store.part_bytes):
                self._read(into[start : start + self._store.part_bytes], self.position + start)
            return
        if not 0 <= self.position - self._held_at <= len(self._held) - len(into):
            size = min(_READ_AHEAD_BYTES, self.size_bytes - self.position)
            self._held, self._held_at = memoryview(bytearray(size)), self.position
            self._read(self._held, self.position)
        into[:] = self._held[self.position - self._held_at :][: len(into)]

    def close(self) -> None:
        if self._fd >= 0 and not self.closed:
            os.close(self._fd)
        super().close()

    def _read(self, into: memoryview, offset: int) -> None:
        def read() -> None:
            if posix.read_buffered(self._fd, into, offset) < len(into):
                raise too_short(offset + len(into))

        self._store.announce(self._key, writing=False, size_bytes=len(into))
        self._backend.request("read", self._key, read, len(into))
