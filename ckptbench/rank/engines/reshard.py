"""Read a rank's shards out of safetensors files that other ranks wrote, by ranges."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ckptbench.rank.state.state import State
from ckptbench.transfer.extents import Extent, Memory, PlainMemory
from ckptbench.transfer.store import OpenStore
from ckptbench.workloads.image import FileImage, image_of
from ckptbench.workloads.model import ModelWork
from ckptbench.workloads.shards import Shard


class _Piece(NamedTuple):
    file: FileImage
    memory: Memory
    start: int
    size_bytes: int
    file_offset: int


class Resharder:
    def __init__(self, saved: ModelWork, state: State, store: OpenStore) -> None:
        self._arena, self._store = state.arena, store
        wanted = {shard.name: (shard, start) for shard, start in state.layout.placed_shards()}
        plans = saved.files_with(shard for shard, _ in wanted.values())
        self.sources = [image_of(plan) for plan in plans]
        self._headers = [bytearray(len(file.header)) for file in self.sources]
        self._pieces = [
            _Piece(file, PlainMemory(memoryview(header)), 0, len(header), 0)
            for file, header in zip(self.sources, self._headers, strict=True)
        ]
        for file in self.sources:
            for stored, offset in file.shards:
                if stored.name in wanted:
                    self._pieces += self._cut(file, stored, offset, *wanted[stored.name])

    def extents(self, key_of: Callable[[FileImage], str]) -> list[Extent]:
        return [Extent(key_of(piece.file), *piece[1:]) for piece in self._pieces]

    def holders(self, shard: Shard) -> list[FileImage]:
        return [
            file
            for file in self.sources
            if any(each.name == shard.name and each.overlap(shard) for each in file.plan.shards)
        ]

    def wrong_headers(self) -> list[FileImage]:
        pairs = zip(self.sources, self._headers, strict=True)
        return [file for file, header in pairs if header != file.header]

    def _cut(
        self, file: FileImage, stored: Shard, offset: int, own: Shard, start: int
    ) -> Iterator[_Piece]:
        if not (shared := stored.overlap(own)):
            return
        source, target, box = stored.rectangle(), own.rectangle(), shared.rectangle()
        offset += (box.first_row - source.first_row) * source.width_bytes
        start += (box.first_row - target.first_row) * target.width_bytes
        if source.width_bytes == target.width_bytes == box.width_bytes:
            yield _Piece(file, self._arena, start, box.rows * box.width_bytes, offset)
            return
        # Whole stored rows are read, since a request for each row would cost far more.
        skip = box.column_bytes - source.column_bytes
        indent = box.column_bytes - target.column_bytes
        rows = self._arena.span(start, box.rows * target.width_bytes).view(box.rows, -1)
        batch = self._store.part_bytes // source.width_bytes
        for row in range(0, box.rows, batch or 1):
            at = offset + row * source.width_bytes
            if batch:
                into = rows[row : row + batch, indent : indent + box.width_bytes]
                columns = _Columns(self._store, into, skip)
                yield _Piece(file, columns, 0, len(into) * source.width_bytes, at)
            else:
                place = start + row * target.width_bytes + indent
                yield _Piece(file, self._arena, place, box.width_bytes, at + skip)


class _Columns:
    """Takes whole stored rows in one request, and keeps some of their columns."""

    def __init__(self, store: OpenStore, into: torch.Tensor, skip: int) -> None:
        self._store, self._into, self._skip = store, into, skip

    @contextmanager
    def writing(self, start: int, size: int) -> Iterator[memoryview]:
        with self._store.buffers.borrowed(size, self._store.part_bytes) as buffer:
            yield buffer
            rows = torch.frombuffer(buffer, dtype=torch.uint8).view(len(self._into), -1)
            self._into.copy_(rows[:, self._skip : self._skip + self._into.shape[1]])

    reading = writing
