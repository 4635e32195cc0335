"""A seekable file object that reads from any store, for the frameworks that want one.

On a file system it is a plain buffered file, as in a user's own script. On an object store it
fetches the blocks ahead in parallel, as a good connector does.
"""

import bisect
import io
import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, cast

from ckptbench.backends.base import too_short
from ckptbench.backends.local import LocalBackend, posix
from ckptbench.transfer.store import OpenStore
from ckptbench.transfer.stream import HasOwnStreams, Stream
from ckptbench.units import KIB

_READ_AHEAD_BYTES = 8 * KIB
# A zip file's reader starts with several small reads near its end.
_STRAY_BYTES = 64 * KIB


@contextmanager
def open_reader(
    store: OpenStore, key: str, ranges: Sequence[tuple[int, int]] | None = None
) -> Iterator[IO[bytes]]:
    """Open a file. `ranges`, as offsets and sizes in order, promise what will be read."""
    if isinstance(store.backend, HasOwnStreams):
        with store.backend.own_stream(key, "rb") as own:
            yield own
        return
    raw: Reader
    if store.file_system:
        raw = FileReader(store, store.file_system, key)
    else:
        raw = RangeReader(store, key, ranges)
    with raw, raw.first_error_wins():
        yield cast(IO[bytes], raw)


class Reader(Stream):
    size_bytes: int

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(offset + (0, self.position, self.size_bytes)[whence], 0)
        return self.position

    def readall(self) -> bytes:
        return self.read(max(self.size_bytes - self.position, 0))

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self.size_bytes - self.position, 0)]
        try:
            if view:
                self.fill(view)
        except Exception as error:
            self.error = self.error or error
            raise
        self.position += len(view)
        return len(view)

    @abstractmethod
    def fill(self, into: memoryview) -> None:
        """Fill `into` with the bytes from the current position on."""

    def done_with(self, offset: int) -> None:
        """Note that nothing before this offset will be read again."""
        return


class FileReader(Reader):
    """Small reads share a small buffer, as in Python's own files."""

    _fd = -1

    def __init__(self, store: OpenStore, backend: LocalBackend, key: str) -> None:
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


class RangeReader(Reader):
    def __init__(
        self, store: OpenStore, key: str, ranges: Sequence[tuple[int, int]] | None
    ) -> None:
        self._store, self._key = store, key
        self._window: dict[int, Future[memoryview]] = {}
        self.size_bytes = store.backend.size(key)
        whole = [(0, self.size_bytes)]
        self._blocks = list(_blocks(ranges or whole, store.part_bytes, self.size_bytes))
        self._starts = [start for start, _ in self._blocks]
        # Within a range, a reader peeks at the end first. Only a long read shows its progress.
        self._advance_from_bytes = store.part_bytes if ranges else 0
        self._next = 0
        self._stray, self._stray_at = memoryview(b""), 0
        self.done_with(0)

    def fill(self, into: memoryview) -> None:
        position, advances = self.position, len(into) >= self._advance_from_bytes
        while into:
            index = bisect.bisect_right(self._starts, position) - 1
            if index in self._window and position < sum(self._blocks[index]):
                if advances:
                    self.done_with(position)
                start, size = self._blocks[index]
                source = self._window[index].result()[position - start : size]
            else:
                source = self._out_of_turn(position, len(into))
            count = min(len(source), len(into))
            into[:count] = source[:count]
            into, position = into[count:], position + count

    def done_with(self, offset: int) -> None:
        while self._next < len(self._blocks):
            if len(self._window) >= self._store.workers.count:
                oldest = next(iter(self._window))
                if sum(self._blocks[oldest]) > offset:
                    return
                self._store.buffers.give_back(self._window.pop(oldest).result())
            block = self._blocks[self._next]
            self._window[self._next] = self._store.workers.pool.submit(self._fetch_block, *block)
            self._next += 1

    def close(self) -> None:
        for future in wait(self._window.values()).done:
            if not future.exception():
                self._store.buffers.give_back(future.result())
        self._window = {}
        super().close()

    def _fetch_block(self, start: int, size: int) -> memoryview:
        buffer = self._store.buffers.take(self._store.part_bytes)
        self._get(start, buffer[:size])
        return buffer

    def _out_of_turn(self, position: int, size: int) -> memoryview:
        if not 0 <= position - self._stray_at < len(self._stray):
            end = min(
                position + max(min(size, self._store.part_bytes), _STRAY_BYTES), self.size_bytes
            )
            self._stray_at = max(min(position, end - _STRAY_BYTES), 0)
            self._stray = memoryview(bytearray(end - self._stray_at))
            self._get(self._stray_at, self._stray)
        return self._stray[position - self._stray_at :]

    def _get(self, start: int, into: memoryview) -> None:
        self._store.announce(self._key, writing=False, size_bytes=len(into))
        self._store.backend.get(self._key, start, into)


def _blocks(ranges: Sequence[tuple[int, int]], most: int, limit: int) -> Iterator[tuple[int, int]]:
    """Neighbouring ranges join, and are then cut into requests."""
    joined: list[list[int]] = []
    for start, size in ranges:
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], start + size)
        else:
            joined.append([start, start + size])
    for start, end in joined:
        end = min(end, limit)
        yield from ((offset, min(most, end - offset)) for offset in range(start, end, most))
