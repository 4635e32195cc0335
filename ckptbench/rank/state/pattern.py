"""The bytes of every tensor: a pure function of seed, name, global position and step.

A byte is `base(seed, name, position) XOR mask(seed, step, position % PERIOD_BYTES)`, so that a
step is one XOR in place. Kept checkpoints are verified against this, so it must never change.
"""

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from ckptbench.units import KIB
from ckptbench.workloads.dtypes import DTYPES
from ckptbench.workloads.shards import Shard

Bytes = NDArray[np.uint8]

# Just under a page, so that every page holds a stamp, and in no phase with any block size.
PERIOD_BYTES = 4088
_BLOCK_BYTES = 256 * KIB
_STAMP_BYTES = 16
_WEIGHT_STDEV = 0.02
# The type whose most significant byte stands for each floating-point type's.
_FLOATS = {"float64": "<f8", "float32": "<f4", "bfloat16": "<f4", "float16": "<f2"}


@dataclass(frozen=True)
class Pattern:
    seed: int
    kind: str

    def chunks(self, shard: Shard, step: int) -> Iterator[tuple[int, Bytes]]:
        """Yield a shard's bytes in pieces, each with its offset in the shard."""
        box = shard.rectangle()
        if box.contiguous:
            position, end = box.position, box.position + shard.size_bytes
            while position < end:
                size = min(end - position, _BLOCK_BYTES - position % _BLOCK_BYTES)
                yield position - box.position, self._within_block(shard, step, position, size)
                position += size
            return
        batch = max(1, 16 * _BLOCK_BYTES // box.stride_bytes)
        for row in range(0, box.rows, batch):
            rows = min(batch, box.rows - row)
            start = (box.first_row + row, *[0] * (len(shard.shape) - 1))
            band = Shard(shard.name, shard.dtype, shard.shape, start, (rows, *shard.shape[1:]))
            whole = np.concatenate([piece for _, piece in self.chunks(band, step)])
            columns = slice(box.column_bytes, box.column_bytes + box.width_bytes)
            yield row * box.width_bytes, whole.reshape(rows, -1)[:, columns].ravel()

    def mask(self, dtype: str, step: int) -> Bytes:
        """Give one period of a step's mask."""
        return _mask(self, dtype, step)[:PERIOD_BYTES]

    def _within_block(self, shard: Shard, step: int, position: int, size: int) -> Bytes:
        if self.kind == "zeros":
            data = self._stamps(shard.name, position, size)
        else:
            block, skip = divmod(position, _BLOCK_BYTES)
            data = _random(f"{self.seed}/{shard.name}/{block}", skip + size)[skip:]
            if self.kind == "weights" and shard.dtype in _FLOATS:
                item = DTYPES[shard.dtype].size_bytes
                tops = data[item - 1 :: item]
                tops[:] = _top_bytes(shard.dtype).take(tops)
        if shard.dtype == "bool":
            data &= 1
        phase = position % PERIOD_BYTES
        data ^= _mask(self, shard.dtype, step)[phase : phase + size]
        return data

    def _stamps(self, name: str, position: int, size: int) -> Bytes:
        first, skip = divmod(position, PERIOD_BYTES)
        count = -(-(skip + size) // PERIOD_BYTES)
        periods = np.zeros((count, PERIOD_BYTES // 8), "<u8")
        key = _random(f"{self.seed}/{name}/stamp", 8).view("<u8")
        periods[:, 0] = np.arange(first, first + count, dtype="<u8") + key
        return periods.view(np.uint8).ravel()[skip : skip + size]


@functools.lru_cache(maxsize=32)
def _mask(pattern: Pattern, dtype: str, step: int) -> Bytes:
    """Make a step's mask, repeated so that it covers a block from any phase."""
    mask = _random(f"{pattern.seed}/step/{step}", PERIOD_BYTES)
    if pattern.kind == "zeros":
        mask[_STAMP_BYTES:] = 0
    elif pattern.kind == "weights" and dtype in _FLOATS:
        item = DTYPES[dtype].size_bytes
        mask[item - 1 :: item] &= 0x80  # A step may turn a weight's sign, but keeps its scale.
    if dtype == "bool":
        mask &= 1
    return np.tile(mask, _BLOCK_BYTES // PERIOD_BYTES + 2)


@functools.cache
def _top_bytes(dtype: str) -> Bytes:
    """Maps a random byte to the sign and exponent of a normally distributed weight."""
    normal = NormalDist(0, _WEIGHT_STDEV)
    values = np.array([normal.inv_cdf((n + 0.5) / 256) for n in range(256)], _FLOATS[dtype])
    return values.view(np.uint8).reshape(256, -1)[:, -1].copy()


def _random(key: str, size_bytes: int) -> Bytes:
    """numpy promises a stable stream for a bit generator's raw output, and for nothing else."""
    words = np.frombuffer(hashlib.blake2b(key.encode(), digest_size=32).digest(), "<u8")
    generator = _generator()
    generator.state = {
        "bit_generator": "SFC64",
        "state": {"state": words},
        "has_uint32": 0,
        "uinteger": 0,
    }
    raw = generator.random_raw(-(-size_bytes // 8))
    return raw.astype("<u8", copy=False).view(np.uint8)[:size_bytes]


@functools.cache
def _generator() -> np.random.SFC64:
    """Making one costs more than a small tensor's bytes. Only the trainer's thread uses it."""
    return np.random.SFC64(0)
