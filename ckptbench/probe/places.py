"""Find where a call writes or reads, from its arguments."""

from __future__ import annotations

import io
import os
import re
from collections import OrderedDict
from contextlib import suppress
from typing import Any, Callable, Iterator

from .call import Given

_MOST_PLACES = 1024
_MARKER = re.compile(
    r"[._]*(latest(_checkpoint[a-z_]*)?|done|success|completed?|commit(ted)?|ready)(\.txt)?", re.I
)
_USER = re.compile(r"^[^/]*:.*@|^[^/?]*@", re.S)
"""A password may hold any character, so it ends only at the last `@`."""


class SavedPlaces:
    """The paths of the job's newest saves, and their folders."""

    def __init__(self) -> None:
        self._known: OrderedDict[str, None] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._known)

    def __contains__(self, path: str) -> bool:
        return path in self._known

    def add(self, path: str) -> None:
        for known in (path, os.path.dirname(path)):
            self._known[known] = None
            self._known.move_to_end(known)
        while len(self._known) > _MOST_PLACES:
            self._known.popitem(last=False)

    def is_near(self, path: str) -> bool:
        """Tell whether a path is that of a save, or lies in one or beside one."""
        return path in self._known or os.path.dirname(path) in self._known


def is_marker(path: str) -> bool:
    return bool(_MARKER.fullmatch(os.path.basename(path)))


def files_below(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the files in a folder and below it, or the one file that is at this path."""
    walked = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    for each in [path] if os.path.isfile(path) else walked:
        with suppress(FileNotFoundError):
            yield each, os.stat(each)


def is_url(place: str) -> bool:
    return "://" in place


def place_of(target: Any) -> str | None:
    """Give the absolute path or the URL of a path or an open file. Memory and pipes have none."""
    if target is None or isinstance(target, io.BytesIO):
        return None
    if isinstance(target, (str, bytes, os.PathLike)):
        return _absolute(os.fsdecode(target))
    if hasattr(target, "fs") and hasattr(target, "path"):  # fsspec
        return _absolute(target.fs.unstrip_protocol(target.path))
    if hasattr(target, "bucket") and hasattr(target, "key"):  # AWS's connector
        return f"s3://{target.bucket}/{target.key}"
    try:
        return path_of_descriptor(target.fileno())
    except (AttributeError, OSError, ValueError):
        return None


def path_of_descriptor(descriptor: int) -> str | None:
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    return path if path.startswith("/") and not path.endswith(" (deleted)") else None


def _absolute(text: str) -> str:
    """Resolve the links of the folder, as a descriptor's path has them, and drop credentials."""
    if text.startswith("file://"):
        text = text[len("file://") :]
    if is_url(text):
        return "::".join(map(_without_credentials, re.split(r"::(?=\w+://)", text)))
    folder, name = os.path.split(os.path.abspath(text))
    return os.path.join(os.path.realpath(folder), name)


def _without_credentials(url: str) -> str:
    scheme, separator, rest = url.partition("://")
    place = _USER.sub("", rest)
    if "?" in rest[: len(rest) - len(place)] and re.search("[=&]", place):
        place = "***"  # That `@` may have been in the query, and this is then the query's rest.
    return f"{scheme}{separator}{place.partition('?')[0]}".rstrip("/")


def argument(index: int, name: str) -> Callable[[Given], str | None]:
    return lambda given: place_of(given.get(index, name))


def of_written_stream(given: Given) -> str | None:
    stream = given.args[0]
    return place_of(stream) if "r" not in stream.mode and not stream.closed else None


def of_upload(given: Given) -> str | None:
    """Find the local file that `fsspec.asyn.sync` is about to put, if that is what it does."""
    if getattr(given.get(1, "func"), "__name__", "") not in ("_put", "_put_file"):
        return None
    return place_of(given.get(2, "lpath"))
