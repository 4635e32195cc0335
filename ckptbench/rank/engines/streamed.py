"""`native` under `--stream`: make each part just before its write, and check it after its read."""

import functools
import json
import mmap
import queue
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from ckptbench.checkpoints.steps import step_of
from ckptbench.errors import UsageError
from ckptbench.planning.tuning import STREAM_BYTES
from ckptbench.rank.engines.base import Role, StepFolder
from ckptbench.rank.engines.native import NativeEngine, file_name
from ckptbench.rank.state.arena import Arena
from ckptbench.rank.state.state import SPOILED, State
from ckptbench.rank.state.streampattern import StreamPattern
from ckptbench.transfer.extents import Extent, largest_part_bytes
from ckptbench.transfer.store import OpenStore
from ckptbench.units import MIB, format_size
from ckptbench.workloads.image import image_of, round_up


class _File(NamedTuple):
    """All that is kept of a planned file."""

    name: str
    header: bytes
    size_bytes: int
    is_own: bool

    @property
    def payload_bytes(self) -> int:
        return self.size_bytes - len(self.header)

    def describe(self, offset: int) -> str:
        """Say what lies at an offset."""
        position = offset - len(self.header)
        for name, entry in json.loads(self.header[8:]).items():
            start, end = entry["data_offsets"]
            if start <= position < end:
                return f"the tensor {name} differs at byte {position - start:,}"
        return f"its header differs at byte {offset:,}"


class StreamedEngine(NativeEngine):
    def __init__(self, role: Role) -> None:
        super().__init__(role)
        images = map(image_of, role.work.each_file(role.rank))
        self._files = [
            _File(file_name(each), each.header, each.size_bytes, each.plan.writer == role.rank)
            for each in images
        ]
        self.loaded_bytes = sum(file.payload_bytes for file in self._files)
        self.saved_bytes = sum(file.payload_bytes for file in self._files if file.is_own)
        self._parts: _Parts | None = None
        self._wrong: dict[_File, int] = {}

    def prepare_write(self, source: Arena, store: OpenStore) -> None:
        self._parts_for(store)

    def prepare_read(self, state: State, folder: StepFolder) -> list[str]:
        self._parts_for(folder.store).spoil()
        self._wrong.clear()
        return [*(file.name for file in self._files), *self.trainer_files]

    def problems(self, state: State, step: int) -> dict[str, str]:
        wrong = {file.name: file.describe(offset) for file, offset in self._wrong.items()}
        return wrong | super().problems(state, step)

    def take_data_s(self) -> float:
        return self._parts.take_seconds() if self._parts else 0.0

    def extents_to_write(self, source: Arena, folder: StepFolder) -> list[Extent]:
        return self._extents([file for file in self._files if file.is_own], folder)

    def extents_to_read(self, state: State, folder: StepFolder) -> list[Extent]:
        return self._extents(self._files, folder)

    def _extents(self, files: list[_File], folder: StepFolder) -> list[Extent]:
        pattern = StreamPattern(self.config.seed, step_of(folder.key) or 0)
        shared = pattern, self._parts_for(folder.store), self._wrong
        return [
            Extent(folder.key_of(file.name), _Content(file, *shared), 0, file.size_bytes)
            for file in files
        ]

    def _parts_for(self, store: OpenStore) -> "_Parts":
        if self._parts is None:
            sizes = [file.size_bytes for file in self._files] or [1]
            part_bytes = min(max(sizes), largest_part_bytes(store.part_bytes_for(max(sizes))))
            requests = sum(-(-size // store.part_bytes) for size in sizes)
            self._parts = _Parts(max(min(store.workers.count, requests), 1), part_bytes)
        return self._parts


@functools.cache
def _memory() -> memoryview:
    """Map the room for all parts, once for each process. Only what is touched takes memory."""
    memory = mmap.mmap(-1, largest_part_bytes(STREAM_BYTES) + 4 * MIB, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


class _Parts:
    """The memory of the parts in flight. A thread waits while all of it is in use."""

    def __init__(self, most: int, size_bytes: int) -> None:
        size_bytes = round_up(size_bytes, mmap.PAGESIZE)
        if not (count := min(most, len(_memory()) // size_bytes)):
            raise UsageError(f"--stream cannot hold a part of {format_size(size_bytes)}")
        self._used = _memory()[: count * size_bytes]
        self._free: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        for start in range(0, len(self._used), size_bytes):
            self._free.put(self._used[start : start + size_bytes])
        self._seconds: dict[int, float] = {}
        self.spoil()

    def spoil(self) -> None:
        """Overwrite it all, or a read that brings nothing could pass for the last write."""
        np.frombuffer(self._used, np.uint8).fill(SPOILED)

    @contextmanager
    def borrowed(self, size_bytes: int) -> Iterator[memoryview]:
        view = self._free.get()
        try:
            yield view[:size_bytes]
        finally:
            self._free.put(view)

    def charge(self, since_s: float) -> None:
        """Count this thread's CPU time since then as the data's."""
        thread = threading.get_ident()
        self._seconds[thread] = self._seconds.get(thread, 0) + time.thread_time() - since_s

    def take_seconds(self) -> float:
        seconds, self._seconds = self._seconds, {}
        return sum(seconds.values())


class _Content(NamedTuple):
    """One file of one step, as the memory that a store writes from and reads into."""

    file: _File
    pattern: StreamPattern
    parts: _Parts
    wrong: dict[_File, int]
    """The first wrong offset of each file."""

    @contextmanager
    def reading(self, start: int, size: int) -> Iterator[memoryview]:
        with self.parts.borrowed(size) as view:
            since_s, header = time.thread_time(), self.file.header[start : start + size]
            self.pattern.fill(self.file.name, start, np.frombuffer(view, np.uint8))
            view[: len(header)] = header
            self.parts.charge(since_s)
            yield view

    @contextmanager
    def writing(self, start: int, size: int) -> Iterator[memoryview]:
        with self.parts.borrowed(size) as view:
            yield view
            since_s = time.thread_time()
            if (index := self._difference(start, view)) is not None:
                self.wrong[self.file] = min(start + index, self.wrong.get(self.file, sys.maxsize))
            self.parts.charge(since_s)

    def _difference(self, start: int, view: memoryview) -> int | None:
        header = self.file.header[start : start + len(view)]
        if bytes(view[: len(header)]) != header:
            return next(index for index, byte in enumerate(header) if view[index] != byte)
        payload = np.frombuffer(view[len(header) :], np.uint8)
        index = self.pattern.difference(self.file.name, start + len(header), payload)
        return None if index is None else len(header) + index
