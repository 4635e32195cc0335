"""A seekable file over ranged reads, for the standard library's parsers."""

import io

from ckptbench.integrity.parts import MOST_HEADER_BYTES, Damage, Read
from ckptbench.units import KIB

BLOCK_BYTES = 64 * KIB


def with_cached_ends(read: Read, size_bytes: int, start: int = 0) -> Read:
    """Serve all small reads near a range's two ends with one request for each end."""
    end = start + size_bytes
    blocks = [(start, min(start + BLOCK_BYTES, end)), (max(end - BLOCK_BYTES, start), end)]
    held: dict[int, bytes] = {}

    def cached(offset: int, count: int) -> bytes:
        for first, last in blocks:
            if first <= offset and offset + count <= last:
                if first not in held:
                    held[first] = read(first, last - first)
                return held[first][offset - first : offset - first + count]
        return read(offset, count)

    return cached


class RangedFile(io.RawIOBase):
    """It shows one range of a file as a file of its own."""

    def __init__(self, read: Read, size_bytes: int, start: int = 0) -> None:
        self._read, self._size_bytes, self._start, self._position = read, size_bytes, start, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size_bytes)[whence]
        if position < 0:
            raise OSError("negative seek position")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size_bytes - self._position, 0)
        count = left if size < 0 else min(size, left)
        if count > MOST_HEADER_BYTES:
            raise Damage("structure", f"is refused: its header claims {count:,} bytes")
        data = self._read(self._start + self._position, count) if count else b""
        self._position += count
        return data
