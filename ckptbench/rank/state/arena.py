"""The memory that holds a rank's files: on the host, or on a device behind pinned buffers.

All arenas are addressed by the offsets of a `Layout`. One may be a single block, or have an
allocation for each tensor, as a real model does.
"""

import bisect
import ctypes
import mmap
import os
import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch

from ckptbench.rank.state.cuda import Copy, CopyStream, CudaDevice
from ckptbench.transfer.extents import PlainMemory
from ckptbench.units import MIB
from ckptbench.workloads.image import PAGE_BYTES, round_up

_TOUCH_BYTES = 64 * MIB

Region = tuple[int, int]
"""The offset and the size of one allocation."""


class Arena:
    """Host memory in separate allocations. The subclasses are a single block, and a device's."""

    def __init__(self, allocations: dict[int, torch.Tensor]) -> None:
        """`allocations` are tensors of bytes, by their offsets in order."""
        self._allocations = allocations
        self._starts = list(allocations)
        self.device = torch.device("cpu")

    @classmethod
    def on_host(cls, regions: Sequence[Region]) -> "Arena":
        return Arena({start: torch.empty(size, dtype=torch.uint8) for start, size in regions})

    def span(self, start: int, size: int) -> torch.Tensor:
        """View a range that lies within one allocation, as a tensor of bytes."""
        base = self._starts[bisect.bisect_right(self._starts, start) - 1]
        return self._allocations[base].narrow(0, start - base, size)

    def storage(self, start: int, size: int) -> torch.UntypedStorage:
        """Give a range a storage that holds nothing else."""
        span = self.span(start, size)
        whole, skip = span.untyped_storage(), int(span.storage_offset())
        return whole if whole.nbytes() == size else whole[skip : skip + size]

    def reading(self, start: int, size: int) -> AbstractContextManager[memoryview]:
        address = self.span(start, size).data_ptr()  # `numpy()` would fix the storage's size.
        return nullcontext(memoryview((ctypes.c_char * size).from_address(address)).cast("B"))

    def writing(self, start: int, size: int) -> AbstractContextManager[memoryview]:
        return self.reading(start, size)

    def copy_to(self, snapshot: "HostBlock") -> None:
        """Copy as much of the arena's start as the snapshot holds."""
        for source, destination in self._copies_to(snapshot):
            ctypes.memmove(destination.data_ptr(), source.data_ptr(), len(source))

    def overwrite(self, byte: int) -> None:
        for allocation in self._allocations.values():
            allocation.fill_(byte)
        self.settle()

    def settle(self) -> None:
        """Wait until every change to the memory has really been made."""

    def release(self) -> None:
        """Free the memory now, though an engine may still have tensors that refer to it."""
        for allocation in self._allocations.values():
            if (storage := allocation.untyped_storage()).resizable():
                storage.resize_(0)

    def _copies_to(self, snapshot: "HostBlock") -> Iterator[Copy]:
        for start, allocation in self._allocations.items():
            if (size := min(len(allocation), snapshot.size_bytes - start)) > 0:
                yield allocation[:size], snapshot.tensor[start : start + size]


class HostBlock(PlainMemory, Arena):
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
        self.tensor = torch.frombuffer(memory, dtype=torch.uint8)
        PlainMemory.__init__(self, memoryview(memory))
        Arena.__init__(self, {0: self.tensor})
        for piece in self.tensor.split(_TOUCH_BYTES):
            piece[::PAGE_BYTES] = 0
            on_progress()


class DeviceArena(Arena):
    """Each I/O thread borrows a pinned buffer and a stream, so copies overlap with other I/O."""

    def __init__(
        self, gpu: CudaDevice, regions: Sequence[Region], buffer_bytes: int, buffers: int
    ) -> None:
        super().__init__({start: gpu.allocate(size) for start, size in regions})
        self.gpu, self.device = gpu, gpu.device
        self._snapshot_stream = CopyStream(gpu)
        self._free: queue.SimpleQueue[tuple[HostBlock, CopyStream]] = queue.SimpleQueue()
        for _ in range(buffers):
            buffer = HostBlock(buffer_bytes)
            gpu.pin(buffer.tensor, owner=buffer)
            self._free.put((buffer, CopyStream(gpu)))

    @contextmanager
    def reading(self, start: int, size: int) -> Iterator[memoryview]:
        with self._borrow(size) as (buffer, stream):
            stream.copy([(self.span(start, size), buffer.tensor[:size])])
            yield buffer.view[:size]

    @contextmanager
    def writing(self, start: int, size: int) -> Iterator[memoryview]:
        with self._borrow(size) as (buffer, stream):
            yield buffer.view[:size]
            stream.copy([(buffer.tensor[:size], self.span(start, size))])

    def copy_to(self, snapshot: HostBlock) -> None:
        self._snapshot_stream.copy(self._copies_to(snapshot))

    def settle(self) -> None:
        """Copies do not wait for compute, so whatever changes the tensors ends with this."""
        self.gpu.await_all()

    @contextmanager
    def _borrow(self, size: int) -> Iterator[tuple[HostBlock, CopyStream]]:
        loan = self._free.get()
        try:
            assert size <= loan[0].size_bytes
            yield loan
        finally:
            self._free.put(loan)
