"""What readers and writers share: a position, and the first storage error that they met."""

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Protocol, runtime_checkable


@runtime_checkable
class HasOwnStreams(Protocol):
    """A backend whose own file objects frameworks write and read, in place of ours."""

    def own_stream(self, key: str, mode: str) -> AbstractContextManager[IO[bytes]]: ...


class Stream(io.RawIOBase):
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
