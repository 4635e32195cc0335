"""The memory that holds a rank's files: on the host, or on a device behind pinned buffers."""

import ctypes
import mmap
import os
import queue
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import torch

from ckptbench.backends.store import PlainMemory
from ckptbench.planning.image import PAGE_BYTES, round_up
from ckptbench.units import MIB

_TOUCH_BYTES = 64 * MIB


class HostArena(PlainMemory):
    """Page-aligned, as direct I/O needs, and touched, so that no measured copy pays for faults."""

    def __init__(
        self, size_bytes: int, on_progress: Callable[[], None] = lambda: None, shared_fd: int = -1
    ) -> None:
        """With `shared_fd`, every process that maps that file sees the same memory."""
        self.size_bytes = size_bytes
        length = round_up(max(size_bytes, 1), PAGE_BYTES)
        if shared_fd >= 0:
            os.ftruncate(shared_fd, length)
        memory = mmap.mmap(
            shared_fd, length, mmap.MAP_PRIVATE if shared_fd < 0 else mmap.MAP_SHARED
        )
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        super().__init__(memoryview(memory))
        self.tensor = torch.frombuffer(memory, dtype=torch.uint8)
        for piece in self.tensor.split(_TOUCH_BYTES):
            piece[::PAGE_BYTES] = 0
            on_progress()

    def copy_to(self, snapshot: "HostArena") -> None:
        ctypes.memmove(snapshot.tensor.data_ptr(), self.tensor.data_ptr(), snapshot.size_bytes)

    def settle(self) -> None:
        return


class Lane(Protocol):
    """A queue of copies beside the device's compute, such as a CUDA stream."""

    def copy(self, source: torch.Tensor, destination: torch.Tensor) -> None:
        """Returns when the bytes have arrived."""


class Accelerator(Protocol):
    """All that differs between a GPU and the stand-in that the CPU tests use."""

    name: str

    def allocate(self, size_bytes: int) -> torch.Tensor: ...

    def pin(self, memory: torch.Tensor) -> None: ...

    def new_lane(self) -> Lane: ...

    def synchronize(self) -> None: ...

    def peak_bytes(self) -> int: ...


class DeviceArena:
    """Each I/O thread borrows a pinned buffer and a lane, so copies overlap with other I/O."""

    def __init__(self, device: Accelerator, size_bytes: int, buffer_bytes: int, count: int) -> None:
        self.size_bytes = size_bytes
        self.tensor = device.allocate(size_bytes)
        self._device = device
        self._snapshot_lane = device.new_lane()
        self._free: queue.SimpleQueue[tuple[HostArena, Lane]] = queue.SimpleQueue()
        for _ in range(count):
            buffer = HostArena(buffer_bytes)
            device.pin(buffer.tensor)
            self._free.put((buffer, device.new_lane()))

    @contextmanager
    def reading(self, start: int, size: int) -> Iterator[memoryview]:
        with self._borrow(size) as (buffer, lane):
            lane.copy(self.tensor[start : start + size], buffer.tensor[:size])
            yield buffer.view[:size]

    @contextmanager
    def writing(self, start: int, size: int) -> Iterator[memoryview]:
        with self._borrow(size) as (buffer, lane):
            yield buffer.view[:size]
            lane.copy(buffer.tensor[:size], self.tensor[start : start + size])

    def copy_to(self, snapshot: HostArena) -> None:
        size = snapshot.size_bytes
        self._snapshot_lane.copy(self.tensor[:size], snapshot.tensor[:size])

    def settle(self) -> None:
        """Lanes do not wait for compute, so whatever changes the tensor ends with this."""
        self._device.synchronize()

    @contextmanager
    def _borrow(self, size: int) -> Iterator[tuple[HostArena, Lane]]:
        loan = self._free.get()
        try:
            assert size <= loan[0].size_bytes
            yield loan
        finally:
            self._free.put(loan)


Arena = HostArena | DeviceArena
