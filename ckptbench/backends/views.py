"""File objects over a piece of memory, for SDKs that want a stream."""

import io
from collections.abc import Callable
from typing import Any


class ViewReader(io.RawIOBase):
    """Hands out slices of the memory itself, so that the socket sends them with no copy."""

    def __init__(self, view: memoryview, on_progress: Callable[[], None]) -> None:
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
        end = len(self._view) if size is None or size < 0 else self._position + size
        piece = self._view[self._position : end]
        self._position += len(piece)
        self._on_progress()
        return piece

    def readinto(self, buffer: Any) -> int:
        piece = self.read(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)


class ViewWriter:
    """Fills the memory from its start, and counts what was offered, even past its end."""

    def __init__(self, view: memoryview, on_progress: Callable[[], None]) -> None:
        self._view, self._on_progress = view, on_progress
        self.offered_bytes = 0

    def write(self, data: bytes) -> int:
        room = self._view[self.offered_bytes : self.offered_bytes + len(data)]
        room[:] = memoryview(data)[: len(room)]
        self.offered_bytes += len(data)
        self._on_progress()
        return len(data)
