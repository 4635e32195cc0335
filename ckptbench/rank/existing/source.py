"""Read ranges of the user's files, in a folder or a bucket. Nothing here can write."""

import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch

from ckptbench.backends.base import too_short
from ckptbench.backends.local import posix
from ckptbench.errors import DataError, MissingError
from ckptbench.transfer.cachefill import Span, read_exactly
from ckptbench.transfer.extents import Extent, PlainMemory
from ckptbench.transfer.store import OpenStore
from ckptbench.units import MIB

_STEP_BYTES = 64 * MIB


class Range(NamedTuple):
    file: str
    offset: int
    start: int
    """Its place in the memory that it is read into."""
    size_bytes: int


class Source:
    def __init__(self, store: OpenStore) -> None:
        self.store = store
        self.root = Path(store.backend.target.place) if store.file_system else None
        self.has_hidden_pages = False
        """Whether the kernel has not told what stayed after an eviction."""

    def read(self, file: str, offset: int, size_bytes: int) -> bytes:
        data = bytearray(size_bytes)
        self.read_plainly([Range(file, offset, 0, size_bytes)], memoryview(data))
        return bytes(data)

    def read_plainly(self, ranges: Sequence[Range], memory: memoryview) -> None:
        """Read a folder front to back with one thread, and a bucket with many requests."""
        if not self.root:
            self.read_at_once(ranges, memory)
            return
        for file, own in groupby(_joined(ranges), key=lambda each: each.file):
            with self._opened(file) as descriptor:
                for part in _in_steps(own):
                    into = memory[part.start : part.start + part.size_bytes]
                    self._read(file, descriptor, part.offset, into)

    def read_mapped(self, ranges: Sequence[Range], memory: memoryview) -> None:
        for file, own in groupby(_joined(ranges), key=lambda each: each.file):
            with self._opened(file) as descriptor:
                size_bytes = os.fstat(descriptor).st_size
                for part in _in_steps(own):
                    if part.offset + part.size_bytes > size_bytes:
                        raise too_short(part.offset + part.size_bytes)
                    skip = part.offset % mmap.ALLOCATIONGRANULARITY
                    length, offset = skip + part.size_bytes, part.offset - skip
                    with mmap.mmap(descriptor, length, access=mmap.ACCESS_COPY, offset=offset) as m:
                        # torch copies without the GIL, which the heartbeat needs.
                        _tensor(memory, part.start, part.size_bytes).copy_(
                            _tensor(m, skip, part.size_bytes)
                        )
                    self.store.meter.tick()

    def read_at_once(self, ranges: Sequence[Range], memory: memoryview) -> None:
        """Read with many requests in flight, and no byte more than is asked for."""
        joined = _joined(ranges)
        if self.root:
            spans = [
                Span(self.root / file, offset, size, memory[start : start + size])
                for file, offset, start, size in joined
            ]
            read_exactly(self.store, spans)
        else:
            into = PlainMemory(memory)
            self.store.read([Extent(file, into, start, n, at) for file, at, start, n in joined])

    def evict(self, files: Iterable[str]) -> int:
        """Drop files from this host's page cache. Returns the bytes that stayed."""
        if not self.root:
            return 0
        stayed_bytes = 0
        for file in files:
            with self._opened(file) as descriptor:
                stayed_bytes += posix.evict(descriptor)
                self.has_hidden_pages |= posix.hides_its_pages(descriptor)
            self.store.meter.tick()
        return stayed_bytes

    def _read(self, file: str, descriptor: int, offset: int, into: memoryview) -> None:
        def read() -> None:
            if posix.read_buffered(descriptor, into, offset) < len(into):
                raise too_short(offset + len(into))

        self.store.backend.request("read", file, read, len(into))

    @contextmanager
    def _opened(self, file: str) -> Iterator[int]:
        """Links are followed, as a Hugging Face cache has nothing else."""
        assert self.root
        path = self.root / file
        try:
            descriptor = self.store.backend.request(
                "open", file, lambda: os.open(path, os.O_RDONLY)
            )
        except MissingError:
            raise DataError(f"{file}: it is missing") from None
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _tensor(memory: memoryview | mmap.mmap, start: int, size_bytes: int) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8, offset=start, count=size_bytes)


def _joined(ranges: Iterable[Range]) -> list[Range]:
    """Make one range of neighbours that follow each other in the file and in memory."""
    joined: list[Range] = []
    for each in (each for each in ranges if each.size_bytes):
        last = joined[-1] if joined else None
        if last and each[:3] == (last.file, *(at + last.size_bytes for at in last[1:3])):
            joined[-1] = last._replace(size_bytes=last.size_bytes + each.size_bytes)
        else:
            joined.append(each)
    return joined


def _in_steps(ranges: Iterable[Range]) -> Iterator[Range]:
    for file, offset, start, size_bytes in ranges:
        for done in range(0, size_bytes, _STEP_BYTES):
            yield Range(file, offset + done, start + done, min(_STEP_BYTES, size_bytes - done))
