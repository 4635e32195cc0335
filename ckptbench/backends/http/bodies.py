"""HTTP bodies, straight from and into a piece of memory."""

import io
from collections.abc import Callable
from typing import Any

from ckptbench.backends.base import too_short
from ckptbench.errors import StorageError, TransientError
from ckptbench.units import MIB

_STEP_BYTES = MIB


class ViewReader(io.RawIOBase):
    """Hands out slices of the memory itself, so that the socket sends them with no copy."""

    def __init__(self, view: memoryview, on_progress: Callable[[int], None]) -> None:
        self._view, self._on_progress = view, on_progress
        self._position = 0

    def __len__(self) -> int:
        return len(self._view)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._view))[whence]
        return self._position

    def read(self, size: int | None = -1) -> Any:
        return self._take(len(self._view) if size is None or size < 0 else size)

    def readinto(self, buffer: Any) -> int:
        piece = self._take(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def _take(self, size: int) -> memoryview:
        piece = self._view[self._position : self._position + size]
        self._position += len(piece)
        self._on_progress(len(piece))
        return piece


class SocketBody(ViewReader):
    """For a sender that passes on whatever it is given: longer slices cost it less CPU."""

    def read(self, size: int | None = -1) -> Any:
        return super().read(max(size, _STEP_BYTES) if size and size > 0 else size)


def fill_from(
    body: Any, length: int | None, offset: int, into: memoryview, on_progress: Callable[[int], None]
) -> None:
    """Read the answer to a ranged request. `length` is what its header promises, if it does."""
    if length is not None and length < len(into):
        raise too_short(offset + len(into))
    if length is not None and length > len(into):
        raise StorageError("the store ignored the range that was asked for")
    done = 0
    while done < len(into):
        if not (count := body.readinto(into[done : done + _STEP_BYTES])):
            raise TransientError("the answer ended early")
        done += count
        on_progress(count)
