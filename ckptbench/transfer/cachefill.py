"""Read files of a folder through the page cache, with many threads and no read-ahead."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ckptbench.backends.base import too_short
from ckptbench.backends.local import posix
from ckptbench.transfer.store import OpenStore
from ckptbench.units import MIB

_BLOCK_BYTES = 4 * MIB
_FILES_AT_ONCE = 64


class Span(NamedTuple):
    path: Path
    offset: int
    size_bytes: int
    into: memoryview | None = None
    """With none, the bytes are wanted only in the page cache."""


def prefetch(store: OpenStore, spans: Sequence[Span], position: int, readers: int) -> None:
    """Read one rank's share of what all the readers on its host are about to map."""
    blocks = list(_blocks(spans))
    first, end = (len(blocks) * number // readers for number in (position, position + 1))
    read_exactly(store, blocks[first:end])


def read_exactly(store: OpenStore, spans: Sequence[Span]) -> None:
    files = [(path, list(own)) for path, own in groupby(_blocks(spans), lambda span: span.path)]
    for first in range(0, len(files), _FILES_AT_ONCE):
        with ExitStack() as stack:
            tasks = []
            for path, blocks in files[first : first + _FILES_AT_ONCE]:
                opening = partial(os.open, path, os.O_RDONLY)
                descriptor = store.backend.request("open", path.name, opening)
                stack.callback(os.close, descriptor)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
                tasks += [partial(_read, store, descriptor, block) for block in blocks]
            store.workers.run(tasks)


def _read(store: OpenStore, descriptor: int, block: Span) -> None:
    def read(into: memoryview) -> None:
        if posix.read_buffered(descriptor, into, block.offset) < len(into):
            raise too_short(block.offset + len(into))

    with ExitStack() as stack:
        into = block.into or stack.enter_context(
            store.buffers.borrowed(block.size_bytes, _BLOCK_BYTES)
        )
        store.backend.request("read", block.path.name, partial(read, into), len(into))


def _blocks(spans: Sequence[Span]) -> Iterator[Span]:
    for path, offset, size_bytes, into in spans:
        for done in range(0, size_bytes, _BLOCK_BYTES):
            size = min(_BLOCK_BYTES, size_bytes - done)
            yield Span(path, offset + done, size, into and into[done : done + size])
