"""Import Megatron-Core, and cover what differs between its releases, and between GPU and CPU."""

import gc
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystem

from ckptbench.errors import UsageError
from ckptbench.rank.engines.base import StepFolder
from ckptbench.rank.engines.dcp.storage import SafeLoadPlanner, StoreReader
from ckptbench.specs.engines import MEGATRON_RELEASES, MEGATRON_WRITERS

with warnings.catch_warnings(action="ignore"):
    from megatron.core import __version__

    _RELEASE = MEGATRON_RELEASES.check(__version__)

    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies import torch as torch_dist

__all__ = ["dist_checkpointing"]

HAS_OWN_QUEUE = MEGATRON_RELEASES.tested[_RELEASE] is None
"""Up to 0.16 every save is a request for its own queue. Later ones use nvidia-resiliency-ext's."""

_QUEUES = (
    "megatron.core.dist_checkpointing.strategies.async_utils"
    if HAS_OWN_QUEUE
    else "nvidia_resiliency_ext.checkpointing.async_ckpt.core"
)
_WORKER_LOOP = "async_loop" if HAS_OWN_QUEUE else "async_loop_for_daemon_worker"


def new_strategy() -> Any:
    """Make a save strategy with the release's default number of writers."""
    writers = MEGATRON_WRITERS if HAS_OWN_QUEUE else 1
    return torch_dist.TorchDistSaveShardedStrategy(
        "torch_dist", 1, thread_count=writers, cached_metadata=True
    )


def new_queue(*, persistent: bool, gpu_index: int | None) -> Any:
    """Make the queue of background saves. Its lasting worker gets this rank's GPU, if any."""
    try:
        queues = import_module(_QUEUES)
    except ImportError as error:
        raise UsageError(
            f"megatron-core {__version__} cannot save in the background: {error}"
        ) from None
    setattr(queues.PersistentAsyncCaller, _WORKER_LOOP, staticmethod(partial(_work, gpu_index)))
    return queues.AsyncCallsQueue(persistent=persistent)


def read_through(folder: StepFolder) -> None:
    """Have Megatron read through our store. Its own readers unpickle anything, unmetered."""
    store, key = folder.store, folder.key
    torch_dist._get_filesystem_reader = lambda *_, **__: StoreReader(store, key)
    dist_checkpointing.serialization._get_filesystem_reader = lambda *_, **__: _CommonStateReader(
        store, key
    )


def suit_a_mounted_bucket() -> None:
    """Let DCP finish `.metadata` with no rename. Our manifest commits the checkpoint."""

    def copy(_: object, path: Path, new_path: Path) -> None:
        Path(new_path).write_bytes(Path(path).read_bytes())
        Path(path).unlink()

    def create(_: object, path: Path, mode: str) -> IO[bytes]:
        # DCP syncs that file before it flushes it, and no write may follow a sync here.
        return open(path, mode, buffering=0 if str(path).endswith(".tmp") else -1)

    FileSystem.rename, FileSystem.create_stream = copy, create  # type: ignore[method-assign, assignment]


def stand_in_for_cuda() -> None:
    """Answer the calls that Megatron makes even where no tensor is on a GPU."""
    answers = {"synchronize": None, "current_device": "cpu", "set_device": None, "device_count": 1}
    for name, answer in (answers | {"is_available": False}).items():
        setattr(torch.cuda, name, lambda *_, answer=answer: answer)


class _CommonStateReader(StoreReader):
    """Reads the entry that holds what is no tensor, in the releases that write no `common.pt`."""

    def read_data(self, plan: Any, planner: Any) -> Any:
        planner.__class__ = SafeLoadPlanner
        return super().read_data(plan, planner)


def _work(gpu_index: int | None, _rank: int, *arguments: object) -> None:
    """Run the lasting worker. It would pick its GPU by the rank in the job, and not on the host."""
    if gpu_index is None:
        stand_in_for_cuda()
        if not HAS_OWN_QUEUE:
            arguments = (*arguments[:-1], True)  # `cpu_shm_mode`, in which it makes no context.
    loop = getattr(import_module(_QUEUES).PersistentAsyncCaller, _WORKER_LOOP)
    # It collects garbage after it reports each save as done. Walking all of its modules takes about
    # 0.2 s, for which our next save would stall, and that of a real job would not.
    gc.freeze()
    loop(gpu_index or 0, *arguments)
