"""A file object that writes to any store, for the frameworks that want one.

On a file system it is a plain buffered file, as in a user's own script. On an object store it
uploads parts while the next ones fill, as a good connector does.
"""

import io
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

from ckptbench.backends.base import Upload
from ckptbench.backends.local import LocalBackend, posix
from ckptbench.errors import StorageError, UnreachableError
from ckptbench.transfer.store import OpenStore
from ckptbench.transfer.stream import HasOwnStreams, Stream
from ckptbench.units import KIB

_BUFFER_BYTES = 64 * KIB


@contextmanager
def open_writer(
    store: OpenStore, key: str, expected_bytes: int = 0, *, syncs: bool = True
) -> Iterator[IO[bytes]]:
    """Open a file, which is durable when the block ends well. `seal` then syncs its name.

    Without `syncs`, a file system may still hold it in memory then.
    """
    if isinstance(store.backend, HasOwnStreams):
        with store.backend.own_stream(key, "wb") as own:
            yield own
        return
    raw: Writer
    if store.file_system:
        raw = FileWriter(store, store.file_system, key, syncs)
    else:
        raw = PartWriter(store, key, expected_bytes)
    stream = _KeptOpen(raw, _BUFFER_BYTES)
    try:
        with raw.first_error_wins():
            yield stream
            stream.flush()
        raw.finish()
    except BaseException as error:
        if not isinstance(error, UnreachableError):
            raw.abort()
        raise
    finally:
        raw.close()


class Writer(Stream):
    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        if self.error:
            raise self.error
        try:
            self.append(view)
        except Exception as error:
            self.error = error
            raise
        self.position += len(view)
        return len(view)

    @abstractmethod
    def append(self, data: memoryview) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def abort(self) -> None: ...


class FileWriter(Writer):
    def __init__(self, store: OpenStore, backend: LocalBackend, key: str, syncs: bool) -> None:
        self._store, self._backend, self._key, self._syncs = store, backend, key, syncs
        self._fd: int | None = backend.create(key, direct=False)

    def append(self, data: memoryview) -> None:
        assert self._fd is not None
        for start in range(0, len(data), self._store.part_bytes):
            part = data[start : start + self._store.part_bytes]
            self._store.announce(self._key, writing=True, size_bytes=len(part))
            write = partial(posix.write_all, self._fd, part, self.position + start)
            self._backend.request("write", self._key, write, len(part))

    def finish(self) -> None:
        assert self._fd is not None
        if self._syncs:
            self._backend.sync(self._key, self._fd)
        self._release()

    def abort(self) -> None:
        with suppress(StorageError):
            self._release()
            self._backend.delete([self._key])

    def _release(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            self._backend.close(self._key, fd)


class PartWriter(Writer):
    def __init__(self, store: OpenStore, key: str, expected_bytes: int) -> None:
        self._store, self._key = store, key
        self._part_bytes = store.part_bytes_for(2 * expected_bytes)
        self._window = 1 if store.backend.ordered_parts else store.workers.count
        self._upload: Upload | None = None
        self._sending: deque[Future[None]] = deque()
        self._buffer, self._filled, self._index = store.buffers.take(self._part_bytes), 0, 0

    def append(self, data: memoryview) -> None:
        while data:
            if self._filled == self._part_bytes:
                self._send()
                self._buffer = self._store.buffers.take(self._part_bytes)
            count = min(len(data), self._part_bytes - self._filled)
            self._buffer[self._filled : self._filled + count] = data[:count]
            self._filled, data = self._filled + count, data[count:]

    def finish(self) -> None:
        if self._upload is None:
            self._store.announce(self._key, writing=True, size_bytes=self._filled)
            self._store.backend.put(self._key, self._buffer[: self._filled])
            self._store.buffers.give_back(self._buffer)
            return
        self._send()
        while self._sending:
            self._sending.popleft().result()
        for temporary in self._upload.finish():
            self._sending.append(
                self._store.workers.pool.submit(self._store.backend.delete, [temporary])
            )
        while self._sending:
            self._sending.popleft().result()

    def abort(self) -> None:
        wait(self._sending)
        if self._upload:
            with suppress(StorageError):
                self._upload.abort()

    def _send(self) -> None:
        upload = self._upload = self._upload or self._store.backend.begin(self._key, None)
        while self._sending and (len(self._sending) >= self._window or self._sending[0].done()):
            self._sending.popleft().result()
        part = upload, self._index, self._buffer, self._filled
        self._sending.append(self._store.workers.pool.submit(self._put, *part))
        self._filled, self._index = 0, self._index + 1

    def _put(self, upload: Upload, index: int, buffer: memoryview, size_bytes: int) -> None:
        self._store.announce(self._key, writing=True, size_bytes=size_bytes)
        upload.put(index, index * self._part_bytes, buffer[:size_bytes])
        self._store.buffers.give_back(buffer)


class _KeptOpen(io.BufferedWriter):
    """A framework's `close` must not decide whether a file counts as written."""

    def close(self) -> None:
        return
