"""DCP's own writer and reader on our streams, with what they lack: errors and a safe load."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any, cast

import torch
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    FileSystemReader,
    FileSystemWriter,
    LoadPlan,
    ReadItem,
    SavePlan,
)
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.planner import LoadItemType

from ckptbench.errors import DataError, StorageError
from ckptbench.rank.engines.base import parsing
from ckptbench.transfer.reading import Reader, open_reader
from ckptbench.transfer.store import OpenStore
from ckptbench.transfer.writing import open_writer
from ckptbench.workloads.dcp_metadata import METADATA, load_metadata

Name = str | os.PathLike[str]


class StoreFileSystem(FileSystem):
    """Shows a store to DCP as a file system whose paths are keys.

    Each folder is new, and our manifest commits it, so nothing is renamed.
    """

    def __init__(self, store: OpenStore | None) -> None:
        self.store = store
        self.errors: list[BaseException] = []
        self.written: list[str] = []
        self.expected_bytes = 0
        self.ranges: list[tuple[int, int]] | None = None

    @contextmanager
    def create_stream(self, path: Name, mode: str) -> Iterator[io.IOBase]:
        assert self.store
        key = str(path).removesuffix(".tmp")
        try:
            if "w" in mode:
                with open_writer(self.store, key, self.expected_bytes) as stream:
                    yield cast(io.IOBase, stream)
                self.written.append(key)
            else:
                with open_reader(self.store, key, self.ranges) as stream:
                    yield cast(io.IOBase, stream)
        except BaseException as error:
            self.errors.append(error)
            raise

    def seal(self) -> None:
        assert self.store
        self.store.backend.seal(self.written)

    def exists(self, path: Name) -> bool:
        return False

    def mkdir(self, path: Name) -> None:
        return

    def rename(self, path: Name, new_path: Name) -> None:
        self.seal()


class StoreWriter(FileSystemWriter):
    fs: StoreFileSystem

    def __init__(self, store: OpenStore | None, folder: str, threads: int) -> None:
        # Our streams sync. DCP's own sync of a stream with no descriptor is a machine-wide one.
        super().__init__(folder, thread_count=threads, sync_files=False)
        self.fs = StoreFileSystem(store)

    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        """Write, and raise any thread's error. DCP would lose it, and commit what is left."""
        tensors = (item.tensor_data for item in plan.items if item.tensor_data)
        sizes = (math.prod(each.chunk.sizes) * each.properties.dtype.itemsize for each in tensors)
        self.fs.expected_bytes = sum(sizes)
        written = super().write_data(plan, planner)
        if self.fs.errors:
            raise self.fs.errors[0]
        if len(written.wait()) != len(plan.items):
            raise StorageError("one of DCP's writer threads failed")
        self.fs.seal()
        return written


class StoreReader(FileSystemReader):
    fs: StoreFileSystem

    def __init__(self, store: OpenStore, folder: str) -> None:
        super().__init__(folder)
        self.fs = StoreFileSystem(store)
        self._store, self._folder = store, folder
        self._metadata: Any = None

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        if self._metadata is None:
            data = self._store.read_bytes(f"{self._folder}/{METADATA}")
            self._metadata = checked_metadata(data)
        return self._metadata

    def read_data(self, plan: LoadPlan, planner: Any) -> Any:
        """Read file by file. Our streams get the entries front to back, to fetch ahead."""
        by_file: dict[str, list[ReadItem]] = {}
        items = plan.items
        if not self._store.client.is_for_frameworks:
            items = sorted(items, key=lambda item: self._place(item).offset)
        for item in items:
            if item.type == LoadItemType.BYTE_IO and not isinstance(planner, SafeLoadPlanner):
                raise DataError(f"{METADATA} has a pickle where a tensor was saved")
            by_file.setdefault(self._place(item).relative_path, []).append(item)
        for name, items in by_file.items():
            self.fs.ranges = [(place.offset, place.length) for place in map(self._place, items)]
            with parsing(name):
                super().read_data(replace(plan, items=items), planner)
        return super().read_data(replace(plan, items=[]), planner)

    def _place(self, item: ReadItem) -> Any:
        return self.storage_data[item.storage_index]

    def _slice_file(self, file: Reader, sinfo: Any) -> IO[bytes]:
        if isinstance(file, Reader):
            file.done_with(sinfo.offset)
        return super()._slice_file(file, sinfo)


def checked_metadata(data: bytes) -> Any:
    with parsing(METADATA):
        metadata = load_metadata(data)
        for name in {place.relative_path for place in metadata.storage_data.values()}:
            if "/" in name or "\0" in name or not name.strip("."):
                raise DataError(f"{METADATA} names a file outside its folder: {name!r}")
    return metadata


class SafeLoadPlanner(DefaultLoadPlanner):
    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        """Load a pickled entry with `weights_only`. DCP would unpickle anything."""
        *above, last = self.mappings[read_item.dest_index.fqn]
        holder: Any = self.original_state_dict
        for key in above:
            holder = holder[key]
        holder[last] = torch.load(value, weights_only=True)
