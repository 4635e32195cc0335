"""File objects on any store, for the frameworks that want one.

On a file system they are plain buffered files, as in a user's own script. Elsewhere their parts
move in parallel, as a good connector's do.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, cast

from ckptbench.backends.local import LocalBackend
from ckptbench.backends.localfile import FileReader, FileWriter
from ckptbench.backends.ranges import RangeReader
from ckptbench.backends.store import Store
from ckptbench.backends.stream import Reader, Writer
from ckptbench.backends.uploads import PartWriter
from ckptbench.units import KIB

_BUFFER_BYTES = 64 * KIB


@contextmanager
def writing(store: Store, key: str, expected_bytes: int = 0) -> Iterator[IO[bytes]]:
    """The file is durable when this ends well. `store.backend.seal` does the same for its name."""
    raw: Writer
    if isinstance(store.backend, LocalBackend):
        raw = FileWriter(store, store.backend, key)
    else:
        raw = PartWriter(store, key, expected_bytes)
    stream = _KeptOpen(raw, _BUFFER_BYTES)
    try:
        with raw.first_error_wins():
            yield stream
            stream.flush()
        raw.finish()
    except BaseException:
        raw.abort()
        raise
    finally:
        raw.close()


@contextmanager
def reading(
    store: Store, key: str, ranges: Sequence[tuple[int, int]] | None = None
) -> Iterator[IO[bytes]]:
    """`ranges`, as offsets and sizes in order, are all that will be read. By default, the whole."""
    raw: Reader
    if isinstance(store.backend, LocalBackend):
        raw = FileReader(store, store.backend, key)
    else:
        raw = RangeReader(store, key, ranges)
    with raw, raw.first_error_wins():
        yield cast(IO[bytes], raw)


class _KeptOpen(io.BufferedWriter):
    """A framework's `close` must not decide whether a file counts as written."""

    def close(self) -> None:
        return
