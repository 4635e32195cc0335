"""The collectives that ranks coordinate with. They run over gloo, so ranks can share a GPU."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from ckptbench.errors import RankError, as_lost_peer, host_failure
from ckptbench.rank.engines.translation import translating

T = TypeVar("T")

# The leader finds hangs. A timeout here could not name the rank, and would end a slow save.
_FOREVER = timedelta(days=20)


class RankGroup:
    def __init__(self, handle: Any = None) -> None:
        self._handle = handle
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    @classmethod
    def join(
        cls, listen_fd: int | None = None, *, name: str = "ranks", gpu_id: str | None = None
    ) -> "RankGroup":
        """Set torch.distributed up from its usual variables. Its default group is the engine's.

        Rank 0 holds the meeting on `listen_fd`. Other processes of the same ranks meet there under
        another `name`. The default group gets NCCL too if every rank gives a `gpu_id` of its own.
        """
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        with _among_peers():
            server = dist.TCPStore(
                os.environ["MASTER_ADDR"],
                int(os.environ["MASTER_PORT"]),
                size,
                is_master=listen_fd is not None,
                timeout=_FOREVER,
                wait_for_workers=False,
                master_listen_fd=listen_fd,
            )
            store = dist.PrefixStore(name, server)
            nccl = gpu_id and _all_differ(store, gpu_id, size) and dist.is_nccl_available()
            backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=size, timeout=_FOREVER
            )
        return cls().twin()

    def twin(self) -> "RankGroup":
        """Make another group of the same ranks, for another thread's collectives."""
        with _among_peers():
            return RankGroup(dist.new_group(backend="gloo", timeout=_FOREVER))

    def barrier(self) -> None:
        with _among_peers():
            dist.barrier(self._handle)

    def clock(self) -> float:
        """Read the time when all ranks are here. None goes on before all have read theirs."""
        self.barrier()
        now_s = time.monotonic()
        self.barrier()
        return now_s

    def any(self, flag: bool) -> bool:
        """Tell every rank whether any of them has set the flag."""
        flags = torch.tensor([int(flag)])
        with _among_peers():
            dist.all_reduce(flags, group=self._handle)
        return bool(flags.item())

    def gather(self, value: T) -> list[T]:
        """Bring every rank's value to rank 0. The others get an empty list."""
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        with _among_peers():
            dist.gather_object(value, values or None, dst=0, group=self._handle)
        return values

    def scatter(self, values: list[T]) -> T:
        """Give each rank its own item of rank 0's list."""
        own: list[Any] = [None]
        with _among_peers():
            dist.scatter_object_list(own, values or None, src=0, group=self._handle)
        return cast(T, own[0])

    def from_first(self, value: T) -> T:
        """Give every rank the value of rank 0."""
        values = [value]
        with _among_peers():
            dist.broadcast_object_list(values, src=0, group=self._handle)
        return values[0]

    def all_gather(self, value: T) -> list[T]:
        """Give every rank the values of all."""
        return self.from_first(self.gather(value))

    def begin_passing(self, tensors: Mapping[int, torch.Tensor]) -> Callable[[], None]:
        """Start to send each tensor from the rank that is its key to all. Returns the wait."""
        with _among_peers():
            works = [
                dist.broadcast(tensor, rank, group=self._handle, async_op=True)
                for rank, tensor in tensors.items()
            ]

        def wait() -> None:
            with _among_peers():
                for work in works:
                    work.wait()

        return wait


def _all_differ(store: dist.Store, own: str, size: int) -> bool:
    """Tell whether no two ranks give the same value. The last one to come decides for all."""
    store.add("repeats", int(store.add(f"seen/{own}", 1) > 1))
    if store.add("arrived", 1) == size:
        store.set("differ", str(store.add("repeats", 0) == 0))
    return store.get("differ") == b"True"


def _among_peers() -> AbstractContextManager[None]:
    """Report a failed collective as the loss of a peer, unless this host lacks something."""
    return translating(RuntimeError, _collective_failure)


def _collective_failure(error: RuntimeError) -> RankError:
    return host_failure(error) or as_lost_peer(error)
