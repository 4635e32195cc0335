"""One large file in GCS: its parts go up as objects, which compose then joins."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence

from ckptbench.backends.base import Backend, Upload

MAX_COMPOSE_SOURCES = 32

Compose = Callable[[str, Sequence[str], int], Sequence[str]]
"""Joins objects into one of a given size, and returns the sources that are still there."""


class Composite(Upload):
    """Parts are temporary objects beside the file, so that whatever removes it removes them."""

    def __init__(self, backend: Backend, compose: Compose, key: str) -> None:
        self._backend, self._send_compose, self._key = backend, compose, key
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._temporary: dict[str, int] = {}
        """The size of each temporary object that may exist."""
        self._landed = 0
        self._loose: dict[int, dict[int, str]] = defaultdict(dict)
        """The parts that have landed, by the group that one compose takes."""
        self._joined: dict[int, str] = {}

    def put(self, index: int, offset: int, data: memoryview) -> None:
        """A group is joined as it fills, beside the uploads, unless it may be the whole file."""
        part = self._new_key("part", len(data))
        self._backend.put(part, data)
        with self._lock:
            self._landed += 1
            self._loose[index // MAX_COMPOSE_SOURCES][index] = part
            full = [n for n, parts in self._loose.items() if len(parts) == MAX_COMPOSE_SOURCES]
            alone = self._landed == MAX_COMPOSE_SOURCES
            taken = {} if alone else {group: self._loose.pop(group) for group in full}
        for group, parts in taken.items():
            self._joined[group] = self._join(_in_order(parts))

    def finish(self) -> Sequence[str]:
        groups = {n: [key] for n, key in self._joined.items()}
        groups |= {n: _in_order(parts) for n, parts in self._loose.items()}
        sources = [key for n in sorted(groups) for key in groups[n]]
        while len(sources) > MAX_COMPOSE_SOURCES:
            starts = range(0, len(sources), MAX_COMPOSE_SOURCES)
            sources = [self._join(sources[start : start + MAX_COMPOSE_SOURCES]) for start in starts]
        self._compose(self._key, sources)
        return list(self._temporary)

    def abort(self) -> None:
        self._backend.delete(list(self._temporary))

    def _join(self, sources: list[str]) -> str:
        joined = self._new_key("join", sum(self._temporary[source] for source in sources))
        self._compose(joined, sources)
        return joined

    def _compose(self, key: str, sources: list[str]) -> None:
        size_bytes = sum(self._temporary[source] for source in sources)
        for deleted in {*sources} - {*self._send_compose(key, sources, size_bytes)}:
            del self._temporary[deleted]

    def _new_key(self, kind: str, size_bytes: int) -> str:
        key = f"{self._key}.{kind}-{next(self._numbers):05}"
        self._temporary[key] = size_bytes
        return key


def _in_order(keys: dict[int, str]) -> list[str]:
    return [keys[number] for number in sorted(keys)]
