"""Copy files from one store to another, part by part, through reused memory."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from ckptbench.transfer.extents import Extent, largest_part_bytes
from ckptbench.transfer.store import OpenStore


class _StoredFile:
    """A file on one store, as the memory that another writes from."""

    def __init__(self, store: OpenStore, key: str, part_bytes: int) -> None:
        self._store, self._key, self._part_bytes = store, key, part_bytes

    @contextmanager
    def reading(self, start: int, size: int) -> Iterator[memoryview]:
        with self._store.buffers.borrowed(size, self._part_bytes) as buffer:
            if size:
                self._store.announce(self._key, writing=False, size_bytes=size)
                self._store.backend.get(self._key, start, buffer)
            yield buffer

    writing = reading


def copy_files(
    source: OpenStore,
    destination: OpenStore,
    sizes: Mapping[str, int],
    renamed: Callable[[str], str] = str,
) -> None:
    part_bytes = largest_part_bytes(destination.part_bytes)
    files = [
        Extent(renamed(key), _StoredFile(source, key, part_bytes), 0, n) for key, n in sizes.items()
    ]
    mount = source.file_system
    destination.write(files, around=mount.holding if mount and source.in_order else None)
