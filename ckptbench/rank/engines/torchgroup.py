"""torch.distributed, which starts only for the engines and the ways of reading that call it."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ckptbench.errors import RankError, as_lost_peer, host_failure
from ckptbench.rank.engines.translation import translating

# The coordinator finds hangs. A timeout here could not name the rank, and would end a slow save.
_FOREVER = timedelta(days=20)


def meet(listen_fd: int | None = None) -> Any:
    """Connect to the store at which ranks find each other. Rank 0 holds it on `listen_fd`."""
    # Before 2.8 the libuv backend, which is the default, refuses a socket that already listens.
    backend = {"use_libuv": False} if "2.4" <= torch.__version__ < "2.8" else {}
    with among_peers():
        return dist.TCPStore(
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            int(os.environ["WORLD_SIZE"]),
            is_master=listen_fd is not None,
            timeout=_FOREVER,
            wait_for_workers=False,
            master_listen_fd=listen_fd,
            **backend,
        )


def start_torch(meeting: Any, *, name: str = "ranks", gpu_id: str | None = None) -> None:
    """Set the default group up, on gloo so that ranks can share a GPU.

    Other processes of the same ranks meet under another `name`. The group gets NCCL too if every
    rank gives a `gpu_id` of its own.
    """
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with among_peers():
        store = dist.PrefixStore(name, meeting)
        nccl = gpu_id and _all_differ(store, gpu_id, size) and dist.is_nccl_available()
        backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_FOREVER)


def begin_passing(tensors: Mapping[int, torch.Tensor], group: Any = None) -> Callable[[], None]:
    """Start to send each tensor from the rank that is its key to all. Returns the wait."""
    with among_peers():
        works = [dist.broadcast(each, rank, group, async_op=True) for rank, each in tensors.items()]

    def wait() -> None:
        with among_peers():
            for work in works:
                work.wait()

    return wait


def among_peers() -> AbstractContextManager[None]:
    """Report a failed collective as the loss of a peer, unless this host lacks something."""
    return translating(RuntimeError, _collective_failure)


def _collective_failure(error: RuntimeError) -> RankError:
    return host_failure(error) or as_lost_peer(error)


def _all_differ(store: dist.Store, own: str, size: int) -> bool:
    """Tell whether no two ranks give the same value. The last one to come decides for all."""
    store.add("repeats", int(store.add(f"seen/{own}", 1) > 1))
    if store.add("arrived", 1) == size:
        store.set("differ", str(store.add("repeats", 0) == 0))
    return store.get("differ") == b"True"
