"""What a tensor's bytes can show with no checksum: NaN, and data that was never written."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy

from ckptbench.integrity.parts import Damage, Read, Tensor
from ckptbench.units import KIB, format_size
from ckptbench.workloads.dtypes import DTYPES

BLOCK_BYTES = 4 * KIB
"""File systems lose data in whole blocks of this size, or of a multiple."""

_NATIVE_FLOATS = {"float64": "f8", "float32": "f4", "complex64": "f4"}
_LARGEST_BITS = {
    "float16": ("2", 0x7C00),
    "bfloat16": ("2", 0x7F80),
    "float8_e5m2": ("1", 0x7C),
    "float8_e4m3fn": ("1", 0x7E),
}
"""For the types that NumPy lacks or is slow at, the width and the largest bits that are no NaN."""
_NO_MODEL_STATE = re.compile(
    r"^(callbacks|loops|metrics?|history|logs?)[./]|(loss(es)?|metrics?|scores?|padding)$"
)
_LEAST_ROW, _LEAST_WINDOW, _USUAL_WINDOW, _MOST_WINDOW = 64, 32, 256, 2**16
_LEAST_ZEROS_IN_A_ROW, _MOST_RUNS, _LEAST_BLANK_BYTES = 16, 32, 64 * KIB

Run = tuple[int, int]
"""The start and the end of some zeros."""


def must_be_numbers(tensor: Tensor) -> bool:
    """A scalar or a metric may well be NaN. Weights and an optimizer's moments may not."""
    is_float = tensor.dtype in _NATIVE_FLOATS or tensor.dtype in _LARGEST_BITS
    return is_float and bool(tensor.shape) and not _NO_MODEL_STATE.search(tensor.name)


def has_nan(data: memoryview, dtype: str) -> bool:
    """A maximum needs no temporary array, and passes a NaN on. Infinity is no NaN."""
    if dtype in _NATIVE_FLOATS:
        return math.isnan(numpy.frombuffer(data, _NATIVE_FLOATS[dtype]).max(initial=0))
    width, largest = _LARGEST_BITS[dtype]
    sign = 1 << (8 * int(width) - 1)
    positive = numpy.frombuffer(data, f"i{width}").max(initial=0)
    return bool(
        positive > largest or numpy.frombuffer(data, f"u{width}").max(initial=0) > sign | largest
    )


def zero_blocks(data: memoryview, offset: int) -> Iterator[Run]:
    """Find the runs of blocks that hold only zeros. `offset` is that of a block."""
    words = numpy.frombuffer(data[: len(data) - len(data) % BLOCK_BYTES], "u8")
    blocks = words.reshape(-1, BLOCK_BYTES // 8)
    if blocks[:, 0].all():
        return
    is_zero = numpy.concatenate(([False], blocks.max(axis=1) == 0, [False]))
    edges = (offset + BLOCK_BYTES * numpy.flatnonzero(is_zero[1:] != is_zero[:-1])).tolist()
    yield from zip(edges[::2], edges[1::2], strict=True)


def check_zeros(
    runs: Iterable[Run], tensors: Sequence[Tensor], size_bytes: int, read: Read
) -> None:
    """Raise if a run of zeros is data that was never written, and not a part of the values.

    Zeros that training leaves fill whole tensors or rows, as those of a bias or an unused embedding
    do. Lost data begins or ends in the middle of a row of ordinary values.
    """
    tensors = sorted(each for each in tensors if each.size_bytes)
    longest = sorted(_joined(runs), key=lambda run: run[0] - run[1])[:_MOST_RUNS]
    for start, end in (_extended(run, size_bytes, read) for run in longest if tensors):
        blank = f"has {format_size(end - start)} of zeros"
        is_all = start <= tensors[0].offset and end >= tensors[-1].offset + tensors[-1].size_bytes
        if (
            is_all
            and end - start >= _LEAST_BLANK_BYTES
            and len(tensors[0].shape) + len(tensors) > 2
        ):
            raise Damage("unwritten", f"{blank} in place of all its tensors")
        for edge, side in ((start, -1), (end, 1)):
            tensor = tensors[max(bisect_right(tensors, edge, key=lambda t: t.offset) - 1, 0)]
            if _is_torn(tensor, edge, side, (start, end), read):
                raise Damage("unwritten", f"{blank} at {tensor.name}, which were never written")


def _joined(runs: Iterable[Run]) -> list[Run]:
    joined: list[Run] = []
    for start, end in sorted(runs):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _extended(run: Run, size_bytes: int, read: Read) -> Run:
    """Follow a run of blocks to its first and last zero."""
    start, end = run
    before = read(start - BLOCK_BYTES, BLOCK_BYTES) if start else b""
    after = read(end, min(BLOCK_BYTES, size_bytes - end)) if end < size_bytes else b""
    return start - len(before) + len(before.rstrip(b"\0")), end + len(after) - len(
        after.lstrip(b"\0")
    )


def _is_torn(tensor: Tensor, edge: int, side: int, run: Run, read: Read) -> bool:
    """Judge one edge of a run. `side` is -1 if the values lie before it, and 1 if after it."""
    item_bytes = DTYPES[tensor.dtype].size_bytes
    count, row = tensor.size_bytes // item_bytes, _row_of(tensor.shape)
    # A value's own bytes may be zero too, so the run holds only the values that it covers whole.
    index = (edge - tensor.offset + (item_bytes - 1 if side < 0 else 0)) // item_bytes
    if not 0 < index < count or not row:
        return False
    zeros_in_row = side * index % row
    is_at_a_block = _is_near_a_block(edge, item_bytes)
    if row < count:
        is_odd = zeros_in_row >= (1 if is_at_a_block else _LEAST_ZEROS_IN_A_ROW)
    else:  # A flat buffer has rows that cannot be seen.
        other = run[0] if side > 0 else run[1]
        leaves_it = not tensor.offset < other < tensor.offset + tensor.size_bytes
        is_odd = is_at_a_block and (leaves_it or _is_near_a_block(other, item_bytes))
    wanted = min(max(row if row < count else 0, _USUAL_WINDOW), _MOST_WINDOW)
    first, last = (
        (max(index - wanted, 0), index) if side < 0 else (index, min(index + wanted, count))
    )
    if not is_odd or last - first < _LEAST_WINDOW:
        return False
    data = read(tensor.offset + first * item_bytes, (last - first) * item_bytes)
    return _are_ordinary(numpy.frombuffer(data, f"u{item_bytes}"))


def _row_of(shape: Sequence[int]) -> int:
    """Count the values in the last dimensions that together are long enough for a row."""
    row = 1
    for size in reversed(shape):
        row *= size
        if row >= _LEAST_ROW:
            break
    return row


def _is_near_a_block(offset: int, item_bytes: int) -> bool:
    return min(offset % BLOCK_BYTES, -offset % BLOCK_BYTES) < item_bytes


def _are_ordinary(values: Any) -> bool:
    """Those of a mask or a sparse matrix are not."""
    is_dense = numpy.count_nonzero(values) >= 0.99 * len(values)
    return bool(is_dense and len(numpy.unique(values)) >= _LEAST_WINDOW // 2)
