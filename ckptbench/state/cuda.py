"""The only code that needs a GPU."""

from collections.abc import Iterable

import torch

from ckptbench.errors import UsageError
from ckptbench.state.arena import Copy
from ckptbench.units import format_size


class CudaDevice:
    def __init__(self, local_rank: int) -> None:
        self._device = torch.device("cuda", local_rank % torch.cuda.device_count())
        self.name = str(self._device)
        self.uuid = str(torch.cuda.get_device_properties(self._device).uuid)
        self._pinned: list[torch.Tensor] = []
        torch.cuda.set_device(self._device)
        torch.zeros(1, device=self._device)  # Makes the context, before idle memory is read.

    def allocate(self, size_bytes: int) -> torch.Tensor:
        try:
            return torch.empty(size_bytes, dtype=torch.uint8, device=self._device)
        except torch.cuda.OutOfMemoryError:
            raise UsageError(f"{self.name} has no room for {format_size(size_bytes)}") from None

    def pin(self, memory: torch.Tensor) -> None:
        """Pin memory in place. torch's pinned allocator would round it up to a power of two."""
        status = int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.numel(), 0))
        if status:
            size = format_size(memory.numel())
            raise UsageError(f"cannot pin {size} of host memory (CUDA error {status})")
        self._pinned.append(memory)  # Registered memory must stay mapped.

    def new_lane(self) -> "SideStream":
        return SideStream(self._device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self._device)


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        # A blocking event sleeps, where a stream's own wait would spin on a core that I/O needs.
        self._arrived = torch.cuda.Event(blocking=True)

    def copy(self, copies: Iterable[Copy]) -> None:
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            for source, destination in copies:
                destination.copy_(source, non_blocking=True)
            self._arrived.record(self._stream)
        self._arrived.synchronize()
