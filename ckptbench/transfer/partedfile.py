"""Upload one large file in parts."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Protocol

from ckptbench.backends.base import Backend, Upload
from ckptbench.backends.retry import persist
from ckptbench.errors import StorageError
from ckptbench.specs.stores import Client
from ckptbench.transfer.extents import Extent, PlainMemory, cut_into_parts, largest_part_bytes
from ckptbench.transfer.workers import Task, Workers

Around = Callable[[], AbstractContextManager[None]]


class Destination(Protocol):
    """What an upload needs of an open store."""

    backend: Backend
    client: Client
    workers: Workers

    def part_bytes_for(self, size_bytes: int) -> int: ...

    def announce(self, key: str, *, writing: bool, size_bytes: int) -> None: ...


class PartedFile:
    """Its first task begins the upload and its last one finishes it, so that few are open."""

    def __init__(self, store: Destination, file: Extent, siblings: int) -> None:
        self._store, self._file = store, file
        self._connections = math.ceil(store.workers.count / siblings)
        step = store.part_bytes_for(file.size_bytes)
        most = largest_part_bytes(step) if store.backend.longer_last_part else step
        self._parts = list(cut_into_parts(file.size_bytes, step, most))
        self._left = len(self._parts)
        self._lock = threading.Lock()
        self._upload: Upload | None = None
        self._begun = False
        self.temporary_keys: Sequence[str] = ()

    def tasks(self, around: Around | None) -> list[Task]:
        tasks: list[Task] = [partial(self._put, index) for index in range(len(self._parts))]

        def in_order() -> None:
            with around() if around else nullcontext():
                for task in tasks:
                    task()

        def afresh() -> None:
            if self._upload:
                self._upload.abort()
            self._upload, self._begun, self._left = None, False, len(self._parts)
            in_order()

        backend = self._store.backend
        if self._store.client.retries_itself:
            # We cannot repeat one part of its upload, but we can repeat the file.
            return [partial(persist, backend, "put", self._file.key, afresh)]
        return [in_order] if around or backend.ordered_parts else tasks

    def abort(self) -> None:
        if self._upload:
            with suppress(StorageError):
                self._upload.abort()

    def _put(self, index: int) -> None:
        file, (offset, size) = self._file, self._parts[index]
        with self._lock:
            if not self._begun:
                self._begun = True
                begun = self._store.backend.begin(file.key, file.size_bytes)
                begun.connections = self._connections
                begun.parts_stay = isinstance(file.memory, PlainMemory)
                self._upload = begun
        if (upload := self._upload) is None:
            return  # The task that failed to begin it reports why.
        self._store.announce(file.key, writing=True, size_bytes=size)
        with file.memory.reading(file.start + offset, size) as view:
            upload.put(index, offset, view)
        with self._lock:
            self._left -= 1
            last = self._left == 0
        if last:
            self.temporary_keys = upload.finish()
            self._upload = None
