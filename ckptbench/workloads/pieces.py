"""A user's files as pieces to load: tensors, or runs of plain bytes."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from msgspec import structs

from ckptbench.errors import DataError
from ckptbench.units import MIB
from ckptbench.workloads.dtypes import DTYPES
from ckptbench.workloads.shards import Shard
from ckptbench.workloads.tensors import Named, tp_dim_of

_LENGTH_BYTES, _MOST_HEADER_BYTES, _MOST_DIMENSIONS = 8, 100 * MIB, 64
_DTYPE_NAMES = {dtype.safetensors: name for name, dtype in DTYPES.items()}


_PLAIN_READERS = ("bytes", "safetensors")


class Piece(NamedTuple):
    file: str
    reader: Literal["bytes", "safetensors", "dcp"]
    box: Shard
    offset: int

    @property
    def needs_library(self) -> bool:
        """Whether it cannot be read as the plain bytes at its offset."""
        return self.reader not in _PLAIN_READERS

    @property
    def is_plain_tensor(self) -> bool:
        """Whether its file's header names it, so that a library can map it."""
        return self.reader != "bytes" and not self.needs_library

    @property
    def size_bytes(self) -> int:
        return self.box.size_bytes


def plain_piece(file: str, offset: int, size_bytes: int) -> Piece:
    return Piece(file, "bytes", Shard.whole("", "uint8", (size_bytes,)), offset)


def safetensors_pieces(
    file: str, size_bytes: int, read: Callable[[int, int], bytes]
) -> list[Piece]:
    """List a file's tensors in its own order. `read` takes an offset and a size."""
    start, pieces = safetensors_header(file, size_bytes, read)
    end = max((piece.offset + piece.size_bytes for piece in pieces), default=start)
    if end > size_bytes:
        raise DataError(f"it is cut off: it has {size_bytes:,} bytes, and its header needs {end:,}")
    return pieces


def safetensors_header(
    file: str, size_bytes: int, read: Callable[[int, int], bytes]
) -> tuple[int, list[Piece]]:
    """Give the offset at which the data begins, and the tensors that the header names."""
    length = int.from_bytes(read(0, min(_LENGTH_BYTES, size_bytes)), "little")
    start = _LENGTH_BYTES + length
    try:
        fits = length <= _MOST_HEADER_BYTES and start <= size_bytes
        entries = json.loads(read(_LENGTH_BYTES, length) if fits else b"")
        entries.pop("__metadata__", None)
        pieces = [_tensor(file, name, entry, start) for name, entry in entries.items()]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DataError("it has no safetensors header; it may be a Git LFS pointer") from None
    return start, sorted(pieces, key=lambda piece: (piece.offset, piece.size_bytes))


def _tensor(file: str, name: str, entry: dict[str, Any], start: int) -> Piece:
    first, end = entry["data_offsets"]
    shape = tuple(entry["shape"])
    numbers = (*shape, first, end, end - first)
    if len(shape) > _MOST_DIMENSIONS or any(
        type(n) is not int or not 0 <= n < 2**63 for n in numbers
    ):
        raise ValueError(name)
    if entry["dtype"] not in _DTYPE_NAMES:  # Such as a 4-bit float.
        return plain_piece(file, start + first, end - first)
    box = Shard.whole(name, _DTYPE_NAMES[entry["dtype"]], shape)
    if box.size_bytes != end - first:
        raise ValueError(name)
    return Piece(file, "safetensors", box, start + first)


def split(pieces: Iterable[Piece], most_bytes: int) -> Iterator[Piece]:
    """Cut large pieces by their rows. The libraries would read a whole tensor for each part."""
    for piece in pieces:
        box = piece.box
        if piece.size_bytes <= most_bytes or piece.needs_library or not box.size:
            yield piece
            continue
        row_bytes = piece.size_bytes // box.size[0]
        most_rows = max(most_bytes // row_bytes, 1)
        for row in range(0, box.size[0], most_rows):
            part = _along(box, 0, row, min(row + most_rows, box.size[0]))
            yield Piece(piece.file, "bytes", part, piece.offset + row * row_bytes)


def slice_of(piece: Piece, position: int, parts: int) -> Shard | None:
    """Give the part of a piece that one of the ranks of `--tp` holds."""
    box = piece.box
    dim = tp_dim_of(Named(box.name, box.dtype, box.shape))
    if dim is None or parts == 1:
        return box
    each = math.ceil(box.shape[dim] / parts)
    whole = Shard.whole(box.name, box.dtype, box.shape)
    return box.overlap(_along(whole, dim, position * each, (position + 1) * each))


def grouped(pieces: Iterable[Piece], most_bytes: float) -> Iterator[list[Piece]]:
    """Put neighbours together, up to a size."""
    group: list[Piece] = []
    size_bytes = 0
    for piece in pieces:
        if group and size_bytes + piece.size_bytes > most_bytes:
            yield group
            group, size_bytes = [], 0
        group.append(piece)
        size_bytes += piece.size_bytes
    if group:
        yield group


def _along(box: Shard, dim: int, first: int, end: int) -> Shard:
    start, size = list(box.start), list(box.size)
    start[dim], size[dim] = box.start[dim] + first, end - first
    return structs.replace(box, start=tuple(start), size=tuple(size))
