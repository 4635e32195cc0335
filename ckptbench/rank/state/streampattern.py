"""The bytes of a streamed file: a pure function of seed, step, file name and offset.

Each block is one pool of random words, XOR a key of its own. The pool stays in a core's cache, so
this is about as fast as a copy. Kept checkpoints are verified against it, so it must never change.
"""

import ctypes
import hashlib
import threading

import numpy as np

from ckptbench.rank.state.pattern import Bytes
from ckptbench.units import KIB

BLOCK_BYTES = 256 * KIB
_WORDS = BLOCK_BYTES // 8
_WORD = np.dtype("<u8")
# SplitMix64's constants. It maps a file's blocks to keys that all differ.
_STRIDE, _MIXERS = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_MASK = 2**64 - 1
# What is compared at once: little enough for a core's cache.
_CHECK_BYTES = 4 * BLOCK_BYTES

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
_per_thread = threading.local()


class StreamPattern:
    """The bytes of one step. Any thread may use it, and the work is done outside the GIL."""

    def __init__(self, seed: int, step: int) -> None:
        self._prefix = f"stream/{seed}/{step}"
        self._pool = np.frombuffer(
            hashlib.shake_128(self._prefix.encode()).digest(BLOCK_BYTES), _WORD
        )

    def fill(self, name: str, offset: int, into: Bytes) -> None:
        self._fill(self._file_key(name), offset, into)

    def difference(self, name: str, offset: int, data: Bytes) -> int | None:
        """Find the first byte of `data` that is not the pattern's."""
        if not hasattr(_per_thread, "expected"):
            _per_thread.expected = np.empty(_CHECK_BYTES, np.uint8)
        file_key, start, scratch = self._file_key(name), 0, _per_thread.expected
        ours, theirs = scratch.ctypes.data, data.ctypes.data
        while start < len(data):
            size = min(_CHECK_BYTES - (offset + start) % BLOCK_BYTES, len(data) - start)
            self._fill(file_key, offset + start, scratch[:size])
            if _memcmp(ours, theirs + start, size):
                return start + int((scratch[:size] != data[start : start + size]).argmax())
            start += size
        return None

    def _file_key(self, name: str) -> int:
        digest = hashlib.blake2b(f"{self._prefix}/{name}".encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little")

    def _fill(self, file_key: int, offset: int, into: Bytes) -> None:
        while len(into):
            block, skip = divmod(offset, BLOCK_BYTES)
            if not skip and (count := len(into) // BLOCK_BYTES):
                size = count * BLOCK_BYTES
                keys = np.array([[_key(file_key, block + n)] for n in range(count)], _WORD)
                np.bitwise_xor(self._pool, keys, into[:size].view(_WORD).reshape(count, _WORDS))
            else:
                size = min(BLOCK_BYTES - skip, len(into))
                words = self._pool[skip // 8 : -(-(skip + size) // 8)]
                piece = words ^ np.uint64(_key(file_key, block))
                into[:size] = piece.astype(_WORD, copy=False).view(np.uint8)[skip % 8 :][:size]
            offset, into = offset + size, into[size:]


def _key(file_key: int, block: int) -> int:
    key = (file_key + block * _STRIDE) & _MASK
    for shift, factor in _MIXERS:
        key = ((key ^ key >> shift) * factor) & _MASK
    return key ^ key >> 31
