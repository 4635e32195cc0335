"""The collectives that ranks coordinate with. They run over gloo, so ranks can share a GPU."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch.distributed as dist

from ckptbench.errors import PeerLostError
from ckptbench.launch.link import Link

T = TypeVar("T")

# The leader finds hangs. A timeout here could not name the rank, and would end a slow save.
_FOREVER = timedelta(days=20)


class Group:
    def __init__(self, handle: Any = None) -> None:
        self._handle = handle
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    @classmethod
    def join(cls, link: Link) -> "Group":
        seat = link.seat
        with _among_peers():
            store = dist.TCPStore(
                os.environ["MASTER_ADDR"],
                int(os.environ["MASTER_PORT"]),
                seat.world_size,
                is_master=seat.rank == 0,
                timeout=_FOREVER,
                wait_for_workers=False,
                master_listen_fd=link.listen_fd,
            )
            dist.init_process_group(
                "gloo", store=store, rank=seat.rank, world_size=seat.world_size, timeout=_FOREVER
            )
        return cls().twin()  # The default group is left to the engines.

    def twin(self) -> "Group":
        """The same ranks, for another thread's collectives."""
        with _among_peers():
            return Group(dist.new_group(backend="gloo", timeout=_FOREVER))

    def barrier(self) -> None:
        with _among_peers():
            dist.barrier(self._handle)

    def clock(self) -> float:
        """The time when all ranks were here. None goes on before all have read their clocks."""
        self.barrier()
        now_s = time.monotonic()
        self.barrier()
        return now_s

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        with _among_peers():
            dist.gather_object(value, values or None, dst=0, group=self._handle)
        return values

    def scatter(self, values: list[T]) -> T:
        """To each rank its own of rank 0's values."""
        own: list[Any] = [None]
        with _among_peers():
            dist.scatter_object_list(own, values or None, src=0, group=self._handle)
        return cast(T, own[0])

    def from_first(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        values = [value]
        with _among_peers():
            dist.broadcast_object_list(values, src=0, group=self._handle)
        return values[0]


@contextmanager
def _among_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(f"it lost the other ranks: {str(error).splitlines()[0]}") from error
