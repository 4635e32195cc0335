"""Give DCP's own writer process a store of its own, and a line back to its rank."""

import multiprocessing
import os
import tempfile
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from ckptbench import host
from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target
from ckptbench.rank.engines.dcp.storage import StoreWriter
from ckptbench.transfer.injector import arm
from ckptbench.transfer.remotemeter import RemoteMeter, serve_meter
from ckptbench.transfer.store import OpenStore, open_store

# The worker has only host tensors. With a look-ahead, DCP would make a context on GPU 0 there.
_NO_GPU_COPIES = 0

_worker_store: OpenStore | None = None


class WorkerWriter(StoreWriter):
    """A writer that the rank makes with no store, and that takes the worker's on arrival."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.fs.store = settle(self)


def settle(writer: Any) -> OpenStore:
    """Fit a writer to the worker in which it has arrived. Returns the worker's store."""
    assert _worker_store
    writer.per_thread_copy_ahead = _NO_GPU_COPIES
    return _worker_store


def start_worker(store: OpenStore, config: Config, group: Any) -> RemoteMeter:
    """Start DCP's writer process with a tiny first save, since that takes seconds."""
    os.environ["DCP_USE_PREFIX_STORE"] = "1"  # Or it would open a port of its own to the network.
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        first = _FirstWriter(folder, sync_files=False, per_thread_copy_ahead=_NO_GPU_COPIES)
        first.greeting = _Greeting(theirs, store.backend.target, config)
        saving = dcp.async_save(
            {f"rank {dist.get_rank()}": 0},
            storage_writer=first,
            process_group=group,
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
        )
        assert isinstance(saving, Future)
        saving.result()
    theirs.close()
    return RemoteMeter(ours, store.meter)


class _FirstWriter(dcp.FileSystemWriter):
    greeting: "_Greeting"


class _Greeting:
    def __init__(self, line: Connection, target: Target, config: Config) -> None:
        self._arguments = line, target, config

    def __reduce__(self) -> tuple[Any, ...]:
        return _settle_in, self._arguments


def _settle_in(line: Connection, target: Target, config: Config) -> None:
    global _worker_store
    host.set_process_name(f"ckpt-writer-{dist.get_rank()}")
    _worker_store = open_store(target, config)
    _worker_store.connect()
    _worker_store.meter.trace = config.trace
    arm(_worker_store.meter, config.inject, dist.get_rank())
    serve_meter(line, _worker_store.meter)
