"""A stream to an object store: it fills parts, and uploads them while the next ones fill."""

from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress

from ckptbench.backends.base import Upload
from ckptbench.backends.store import Store
from ckptbench.backends.stream import Writer
from ckptbench.errors import StorageError


class PartWriter(Writer):
    def __init__(self, store: Store, key: str, expected_bytes: int) -> None:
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
