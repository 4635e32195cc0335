"""What all streams share: a position, and the first storage error that they met."""

import io
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Stream(io.RawIOBase):
    position = 0
    error: BaseException | None = None

    def tell(self) -> int:
        return self.position

    @contextmanager
    def first_error_wins(self) -> Iterator[None]:
        """torch's C++ code swallows a stream's error, and raises another or none."""
        try:
            yield
        except Exception:
            if not self.error:
                raise
        if self.error:
            raise self.error


class Writer(_Stream):
    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        if self.error:
            raise self.error
        try:
            self.append(view)
        except Exception as error:
            self.error = error
            raise
        self.position += len(view)
        return len(view)

    @abstractmethod
    def append(self, data: memoryview) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def abort(self) -> None: ...


class Reader(_Stream):
    size_bytes: int

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(offset + (0, self.position, self.size_bytes)[whence], 0)
        return self.position

    def readall(self) -> bytes:
        return self.read(max(self.size_bytes - self.position, 0))

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self.size_bytes - self.position, 0)]
        try:
            if view:
                self.fill(view)
        except Exception as error:
            self.error = self.error or error
            raise
        self.position += len(view)
        return len(view)

    @abstractmethod
    def fill(self, into: memoryview) -> None:
        """From the position on."""

    def done_with(self, offset: int) -> None:
        """Nothing before this will be read again."""
        return
