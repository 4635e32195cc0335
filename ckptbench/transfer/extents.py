"""Ranges of memory that go to or come from files, and how they are cut into parts."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

from ckptbench.units import GIB


class Memory(Protocol):
    """Bytes that can be shown to the host one range at a time."""

    def reading(self, start: int, size: int) -> AbstractContextManager[memoryview]: ...

    def writing(self, start: int, size: int) -> AbstractContextManager[memoryview]: ...


class PlainMemory:
    def __init__(self, view: memoryview) -> None:
        self.view = view

    def reading(self, start: int, size: int) -> AbstractContextManager[memoryview]:
        return nullcontext(self.view[start : start + size])

    writing = reading


class Extent(NamedTuple):
    """A range of memory and its file. A write covers the whole file; a read may start inside."""

    key: str
    memory: Memory
    start: int
    size_bytes: int
    file_offset: int = 0


def largest_part_bytes(part_bytes: int) -> int:
    """Add the remainder that one request may take on, where S3's 5 GiB leave room for it."""
    return part_bytes if part_bytes > 4 * GIB else part_bytes + part_bytes // 64


def cut_into_parts(size_bytes: int, part_bytes: int, last_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield each part's offset and size. The last, of up to `last_bytes`, takes the remainder."""
    offset = 0
    while size_bytes - offset > last_bytes:
        yield offset, part_bytes
        offset += part_bytes
    if size_bytes > offset:
        yield offset, size_bytes - offset
