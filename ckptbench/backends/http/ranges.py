"""Check that the answer to a ranged GET holds the bytes that were asked for."""

import re

from ckptbench.backends.base import too_short
from ckptbench.errors import StorageError

_RANGE = re.compile(r"bytes=(\d+)-(\d*)")
_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,20})-(\d{1,20})(?:/(\d{1,20}|\*))?", re.I)


def check_range(content_range: str | None, offset: int, size_bytes: int) -> None:
    """Raise unless a `Content-Range`, if the answer has one, names exactly these bytes."""
    if content_range and _end_of(content_range, offset, offset + size_bytes) < offset + size_bytes:
        raise too_short(offset + size_bytes)


def check_library_range(content_range: str | None, asked: str | None) -> None:
    """Check the answer to a library's own `Range` header, which may reach past the object's end."""
    if content_range and (match := _RANGE.fullmatch(asked or "")):
        _end_of(content_range, int(match[1]), int(match[2]) + 1 if match[2] else None)


def wrong_range(answered: str, offset: int, end: int | None) -> StorageError:
    asked = f"{offset}-{end - 1 if end else ''}"
    return StorageError(
        f"the store answered a GET of the bytes {asked} with the Content-Range '{answered:.80}'"
    )


def _end_of(content_range: str, offset: int, end: int | None) -> int:
    """Give where the answer ends. That may be before `end` only if the object ends there."""
    if match := _CONTENT_RANGE.fullmatch(content_range.strip()):
        first, answered_end, total = int(match[1]), int(match[2]) + 1, match[3] or "*"
        ends_the_object = total == "*" or int(total) == answered_end
        is_shorter = end is None or answered_end < end
        if first == offset and (answered_end == end or (is_shorter and ends_the_object)):
            return answered_end
    raise wrong_range(content_range, offset, end)
