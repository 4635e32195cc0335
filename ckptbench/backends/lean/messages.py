"""One request of the lean client, and its answer."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptbench.backends.base import too_short
from ckptbench.backends.http.ranges import check_range
from ckptbench.errors import StorageError, TransientError
from ckptbench.units import MIB

_MOST_TEXT_BYTES = MIB
_ABORT = 0
"""What a write callback returns to make libcurl end the transfer."""


class Wanted(NamedTuple):
    """A range of an object, and the memory for it."""

    offset: int
    into: memoryview


class Request(NamedTuple):
    method: str
    path: str
    headers: Mapping[str, str]
    body: memoryview | None = None
    wanted: Wanted | None = None
    keys: tuple[str, str] | None = None
    """The access key's id and secret, with which libcurl signs it."""

    @property
    def size_bytes(self) -> int:
        return len(self.wanted.into if self.wanted else self.body or b"")


class Answer:
    """Takes in what libcurl receives. A range goes straight into the caller's memory."""

    def __init__(self, wanted: Wanted | None) -> None:
        self._wanted = wanted
        self._into: Any = None
        self._text = bytearray()
        self.status = 0
        self.head = bytearray()
        """The status line and the headers."""
        self.received_bytes = 0
        self.is_too_long = False

    @property
    def text(self) -> str:
        """Its body, unless that went into the caller's memory."""
        return self._text.decode(errors="replace")

    def header(self, name: str) -> str | None:
        found = re.search(f"\n{name}:([^\r\n]*)".encode(), self._last_head(), re.I)
        return found[1].strip().decode("latin-1") if found else None

    def write(self, chunk: memoryview) -> int | None:
        """libcurl calls this, with the GIL, for every 16 KiB."""
        if self._into is None:
            self._into = self._wanted.into if self._wanted and self._has_payload() else self._text
        end = self.received_bytes + len(chunk)
        if end > (_MOST_TEXT_BYTES if self._into is self._text else len(self._into)):
            self.is_too_long = True
            return _ABORT
        self._into[self.received_bytes : end] = chunk
        self.received_bytes = end
        return None

    def check(self) -> None:
        """Raise if a good status came with other bytes than those that were asked for."""
        if not self._wanted or self.status >= 300:
            if self.is_too_long:
                raise TransientError("the answer is far too long")
            return
        offset, into = self._wanted
        if self.status not in (200, 206):
            raise TransientError(
                f"the store answered a read with the status {self.status}, and no data"
            )
        check_range(self.header("content-range"), offset, len(into))
        is_from_the_start = self.status == 200 and offset and self.received_bytes != len(into)
        if self.is_too_long or is_from_the_start:
            raise StorageError("the store ignored the range that was asked for")
        if self.received_bytes < len(into):
            if not (self.header("content-length") or self.header("transfer-encoding")):
                raise TransientError("the answer ended early")
            raise too_short(offset + len(into))

    def _has_payload(self) -> bool:
        return self._last_head().startswith((b"200", b"206"), len("HTTP/1.1 "))

    def _last_head(self) -> bytearray:
        """An interim answer, or a proxy's, may have come before it."""
        end_of_earlier = self.head.rfind(b"\r\n\r\nHTTP/")
        return self.head if end_of_earlier < 0 else self.head[end_of_earlier + 4 :]
