"""A rank's GPU. Every call of ours to CUDA is here."""

import os
import sys
import threading
import weakref
from collections.abc import Iterable

import torch

from ckptbench.errors import RankError, UsageError, first_line, gpu_failure
from ckptbench.rank.state.gpuid import uuid_of
from ckptbench.units import format_size

_DEVICE_TYPE = "cuda"

Copy = tuple[torch.Tensor, torch.Tensor]
"""A source and its destination."""


class CudaDevice:
    """A rank's GPU, to which the constructor binds this process and every later thread."""

    def __init__(self, local_rank: int) -> None:
        try:
            self.index = local_rank % max(torch.cuda.device_count(), 1)
            self.device = torch.device(_DEVICE_TYPE, self.index)
            torch.cuda.set_device(self.index)
            self.allocate(1)  # Makes the context, before idle memory is read.
        except RuntimeError as error:
            cause = RankError(f"it cannot use its GPU: {first_line(error)}")
            raise gpu_failure(error) or cause from error
        self.name = f"cuda:{self.index}"
        self.uuid = uuid_of(self.index)
        self._runtime = torch.cuda.cudart()
        self._pid = os.getpid()
        threading.setprofile(self._bind_thread)

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, device=self.device)

    def pin(self, memory: torch.Tensor, owner: object) -> None:
        """Pin memory in place for as long as its owner lives.

        torch's pinned allocator would round its size up to a power of two.
        """
        status = int(self._runtime.cudaHostRegister(memory.data_ptr(), memory.numel(), 0))
        if status:
            size = format_size(memory.numel())
            raise UsageError(f"cannot pin {size} of host memory (CUDA error {status})")
        # The finalizer holds the memory, which must stay mapped while it is registered.
        weakref.finalize(owner, self._unpin, memory).atexit = False

    def await_all(self) -> None:
        torch.cuda.synchronize(self.index)

    def await_compute(self) -> None:
        """Wait for this thread's stream, and not for a snapshot that is copied beside it."""
        torch.cuda.current_stream(self.index).synchronize()

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.index)

    def _unpin(self, memory: torch.Tensor) -> None:
        if os.getpid() == self._pid:
            self._runtime.cudaHostUnregister(memory.data_ptr())

    def _bind_thread(self, *_: object) -> None:
        """Run first in each new thread, a framework's too, which would otherwise use GPU 0."""
        sys.setprofile(None)
        if os.getpid() == self._pid:  # A forked writer may start threads, and must not use CUDA.
            torch.cuda.set_device(self.index)


class CopyStream:
    """A queue of copies that runs beside the GPU's compute, and does not wait for it."""

    def __init__(self, gpu: CudaDevice) -> None:
        self._stream = torch.cuda.Stream(gpu.index)
        # A blocking event sleeps, where a stream's own wait would spin on a core that I/O needs.
        self._arrived = torch.cuda.Event(blocking=True)

    def copy(self, copies: Iterable[Copy]) -> None:
        """Make the copies, and return when all their bytes have arrived."""
        with torch.cuda.stream(self._stream):
            for source, destination in copies:
                destination.copy_(source, non_blocking=True)
        self._arrived.record(self._stream)
        self._arrived.synchronize()


def hide_gpus() -> None:
    """Keep this process off the GPUs. DCP uses any that it sees, even for tensors on the host."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
