"""Reused memory for parts that cannot move in place."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptbench.units import MIB
from ckptbench.workloads.image import PAGE_BYTES, round_up


class Buffers:
    """Page-aligned, and kept, since the first touch of memory is slower than most storage."""

    def __init__(self, *, has_huge_pages: bool = False) -> None:
        """With huge pages, a disk gets each `O_DIRECT` read as one piece of memory."""
        self._has_huge_pages = has_huge_pages
        self._free: list[memoryview] = []

    def take(self, size_bytes: int) -> memoryview:
        """Take a buffer of at least that size."""
        try:
            while len(buffer := self._free.pop()) < size_bytes:
                pass
        except IndexError:
            length = round_up(max(size_bytes, 1), 2 * MIB if self._has_huge_pages else PAGE_BYTES)
            memory = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
            if self._has_huge_pages:
                with suppress(OSError):
                    memory.madvise(mmap.MADV_HUGEPAGE)
            buffer = memoryview(memory)
        return buffer

    def give_back(self, buffer: memoryview) -> None:
        self._free.append(buffer)

    @contextmanager
    def borrowed(self, size_bytes: int, capacity_bytes: int) -> Iterator[memoryview]:
        buffer = self.take(max(size_bytes, capacity_bytes))
        try:
            yield buffer[:size_bytes]
        finally:
            self.give_back(buffer)
