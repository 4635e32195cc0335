"""One large file on a file system, written part by part."""

import mmap
from collections.abc import Callable, Sequence
from functools import partial

from ckptbench.backends.base import Upload
from ckptbench.backends.local import posix
from ckptbench.backends.local.files import PosixFiles
from ckptbench.errors import StorageError


class FileUpload(Upload):
    """Whole pages go direct, in parallel. What is left over goes through the cache at the end."""

    def __init__(self, backend: PosixFiles, key: str, size_bytes: int | None) -> None:
        self._backend, self._key = backend, key
        self._fd: int | None = backend.create(key, direct=not backend.ordered_parts)
        self._tails: list[tuple[int, bytes]] = []
        try:
            self._direct = self._call("allocate", self._prepare, size_bytes)
        except StorageError:
            self.abort()
            raise

    def put(self, index: int, offset: int, data: memoryview) -> None:
        self._call("write", self._write, data, offset, size_bytes=len(data))

    def finish(self) -> Sequence[str]:
        assert self._fd is not None
        for offset, tail in self._tails:
            self._call(
                "write", self._backend.write_tail, memoryview(tail), offset, size_bytes=len(tail)
            )
        self._backend.sync(self._key, self._fd)
        self._close()
        return ()

    def abort(self) -> None:
        self._close()
        self._backend.delete([self._key])

    def _close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            self._backend.close(self._key, fd)

    def _call(
        self, op: str, call: Callable[..., object], *arguments: object, size_bytes: int = 0
    ) -> object:
        return self._backend.request(op, self._key, partial(call, self._fd, *arguments), size_bytes)

    def _prepare(self, fd: int, size_bytes: int | None) -> bool:
        if self._backend.ordered_parts:
            return False
        if size_bytes:
            posix.preallocate(fd, size_bytes)
        return posix.is_direct(fd)

    def _write(self, fd: int, data: memoryview, offset: int) -> None:
        bulk = len(data) - len(data) % mmap.PAGESIZE if self._direct else len(data)
        if not self._direct or posix.aligned_bytes(data, offset):
            self._backend.write_all(fd, data[:bulk], offset)
        else:
            bounce = posix.bounce_buffer()
            for start in range(0, bulk, len(bounce)):
                size = min(len(bounce), bulk - start)
                bounce[:size] = data[start : start + size]
                self._backend.write_all(fd, bounce[:size], offset + start)
        if bulk < len(data):
            self._tails.append((offset + bulk, bytes(data[bulk:])))
