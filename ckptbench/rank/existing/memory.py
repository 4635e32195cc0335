"""The memory that pieces are loaded into, and where each lies in it."""

import mmap
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ckptbench.rank.state.cuda import CudaDevice
from ckptbench.rank.state.state import SPOILED
from ckptbench.units import MIB
from ckptbench.workloads.dtypes import DTYPES
from ckptbench.workloads.image import round_up
from ckptbench.workloads.pieces import Piece, slice_of
from ckptbench.workloads.shards import Shard

_CHECKED_AT_ONCE_BYTES = 64 * MIB


class Placed(NamedTuple):
    piece: Piece
    box: Shard
    """The part of the piece that is held."""
    start: int

    @property
    def end(self) -> int:
        return self.start + self.box.size_bytes

    @property
    def within(self) -> tuple[slice, ...]:
        """The index of its part in the piece."""
        dims = zip(self.box.start, self.piece.box.start, self.box.size, strict=True)
        return tuple(slice(start - origin, start - origin + size) for start, origin, size in dims)


def place(pieces: Iterable[Piece], position: int = 0, parts: int = 1) -> list[Placed]:
    """Lay out one rank's slices end to end. By default it holds each piece whole."""
    placed: list[Placed] = []
    for piece in pieces:
        box = slice_of(piece, position, parts)
        if box and box.size_bytes:
            start = round_up(end_of(placed), DTYPES[box.dtype].size_bytes)
            placed.append(Placed(piece, box, start))
    return placed


def end_of(placed: Sequence[Placed]) -> int:
    return placed[-1].end if placed else 0


class Memory:
    def __init__(self, size_bytes: int, gpu: CudaDevice | None = None) -> None:
        self.gpu = gpu
        self.host: memoryview | None = None
        """The same bytes, unless they lie on a GPU."""
        if gpu:
            self.bytes = gpu.allocate(max(size_bytes, 1))
        else:
            self.host = memoryview(mmap.mmap(-1, max(size_bytes, 1), mmap.MAP_PRIVATE))
            self.bytes = torch.frombuffer(self.host, dtype=torch.uint8)
        self.spoil()

    def spoil(self) -> None:
        """Fill it, so that no earlier load can stand in for the next."""
        self.bytes.fill_(SPOILED)
        self.settle()

    def settle(self) -> None:
        if self.gpu:
            self.gpu.await_all()

    def tensor(self, placed: Placed) -> torch.Tensor:
        own = self.bytes[placed.start : placed.end]
        return own.view(getattr(torch, placed.box.dtype)).view(placed.box.size)

    def checksum(self, placed: Placed, so_far: int) -> int:
        for part in self.bytes[placed.start : placed.end].split(_CHECKED_AT_ONCE_BYTES):
            so_far = zlib.crc32(part.cpu().numpy(), so_far)
        return so_far
