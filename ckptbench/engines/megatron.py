"""Megatron-Core's own sharded save, async queue and load, on a mounted file system."""

import os
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import active_children
from typing import Any

import torch
import torch.distributed as dist

from ckptbench.engines.activity import watching
from ckptbench.engines.base import InFlight, Role, StepFolder, WrittenFiles, done, parsing
from ckptbench.engines.dcp.sharded import ShardedEngine, our_errors
from ckptbench.engines.dcp.storage import StoreReader
from ckptbench.engines.ownio import OwnIoEngine
from ckptbench.parts.engines import MEGATRON_WRITERS
from ckptbench.state.arena import Arena
from ckptbench.state.state import State
from ckptbench.state.tensors import tensors_of
from ckptbench.transfer.remotemeter import writer_died
from ckptbench.transfer.store import Store
from ckptbench.workloads.dcp_metadata import METADATA

with warnings.catch_warnings(action="ignore"):
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies import torch as torch_dist
    from megatron.core.dist_checkpointing.strategies.async_utils import (
        AsyncCallsQueue,
        PersistentAsyncCaller,
    )

_SMALL_FILES = (METADATA, "metadata.json", "common.pt")
_POLL_S = 0.002
_worker_loop = PersistentAsyncCaller.async_loop


class MegatronEngine(ShardedEngine, OwnIoEngine):
    """`async` forks a process for each save, and `async-process` keeps one: its two queues."""

    trainer_file = "common.pt"

    def __init__(self, role: Role) -> None:
        super().__init__(role)
        self._on_cpu = role.config.device == "cpu"
        if self._on_cpu:
            _stand_in_for_cuda()
            PersistentAsyncCaller.async_loop = staticmethod(_worker_loop_on_cpu)
        os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
        self._tensors: dict[str, torch.Tensor] = {}
        self._strategy = self._new_strategy()
        self._queue = AsyncCallsQueue(persistent=role.config.strategy_spec.needs_process)
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="megatron")
        if not self._on_cpu:
            self._waiter.submit(torch.cuda.set_device, torch.cuda.current_device()).result()
        self._saved = False

    def prepare_write(self, source: Arena, store: Store) -> None:
        """Make a tiny first save, since that one starts helper processes and takes seconds."""
        self._state_dict(source, 0)
        data = torch.zeros(1, device=source.device)
        tiny = dist_checkpointing.ShardedTensor.from_rank_offsets(f"rank {dist.get_rank()}", data)
        with tempfile.TemporaryDirectory() as folder, our_errors():
            request = dist_checkpointing.save(
                {"tiny": tiny}, folder, self._new_strategy(), async_sharded_save=True
            )
            self._queue.schedule_async_request(request)
            self._await_queue()
        store.meter.helpers += [child.pid for child in active_children() if child.pid]

    def save(self, source: Arena, folder: StepFolder, step: int) -> None:
        with our_errors():
            self._request(self._state_dict(source, step), folder).execute_sync()

    def own_files(self, folder: StepFolder) -> list[str]:
        """Name this rank's files. Megatron leaves out a writer's file that would be empty."""
        tensors = sum(bool(s.size_bytes) for file in self.layout.written for s in file.plan.shards)
        rank, count = dist.get_rank(), min(tensors, MEGATRON_WRITERS)
        return [f"__{rank}_{n}.distcp" for n in range(count)] + [*_SMALL_FILES] * (rank == 0)

    def start(self, state: State, folder: StepFolder) -> InFlight:
        # Its lasting worker copies from a GPU, but would share a CPU's tensors with the trainer.
        copy = self._on_cpu and self._queue.persistent
        with self.saving_into(folder), our_errors():
            request = self._request(self._state_dict(state.arena, state.step, copy=copy), folder)
            # Its lasting worker is waited for even by a rank that gave it nothing to write.
            self._queue.schedule_async_request(request._replace(async_fn=request.async_fn or int))
        return InFlight(done(None), self._waiter.submit(self._finish, folder))

    def prepare_read(self, state: State, folder: StepFolder) -> list[str]:
        self._state_dict(state.arena, 0)
        return list(dict.fromkeys((*super().prepare_read(state, folder), *_SMALL_FILES)))

    def load(self, state: State, folder: StepFolder) -> None:
        # Its own reader would unpickle anything, and count no request.
        torch_dist._get_filesystem_reader = lambda *_, **__: StoreReader(folder.store, folder.key)
        wanted = {"tensors": self._state_dict(state.arena, 0)["tensors"]}
        with parsing(" or ".join(_SMALL_FILES)), our_errors(loading=True):
            loaded = dist_checkpointing.load(wanted, folder.location)
        self.loaded_trainer_state = loaded.get("trainer")

    def _state_dict(self, arena: Arena, step: int, *, copy: bool = False) -> dict[str, Any]:
        self._tensors = self._tensors or tensors_of(self.layout.files, arena)
        sharded = {}
        for file in self.layout.files:
            own = file.plan.writer == self.role.rank
            for shard in (shard for shard in file.plan.shards if shard.size_bytes):
                data, stored = self._tensors[shard.name], self.role.as_stored(shard)
                sharded[stored.name] = dist_checkpointing.ShardedTensor(
                    key=stored.name,
                    data=data.clone() if copy and own else data,
                    dtype=data.dtype,
                    local_shape=stored.size,
                    global_shape=stored.shape,
                    global_offset=stored.start,
                    axis_fragmentations=None,
                    replica_id=0 if own else 1 + self.role.rank,
                )
        return {"tensors": sharded, "trainer": self.role.trainer_state(step)}

    def _new_strategy(self) -> Any:
        return torch_dist.TorchDistSaveShardedStrategy(
            "torch_dist", 1, thread_count=MEGATRON_WRITERS, cached_metadata=True
        )

    def _request(self, state_dict: dict[str, Any], folder: StepFolder) -> Any:
        """Plan a save. Only the first is validated, as Megatron-LM does for a fixed structure."""
        first, self._saved = not self._saved, True
        return dist_checkpointing.save(
            state_dict,
            folder.location,
            self._strategy,
            validate_access_integrity=first,
            async_sharded_save=True,
        )

    def _finish(self, folder: StepFolder) -> WrittenFiles:
        with watching(folder, self.config.hang_timeout_s), our_errors():
            self._await_queue()
        return {}

    def _await_queue(self) -> None:
        while self._queue.get_num_unfinalized_calls():
            worker = self._queue.persistent_caller and self._queue.persistent_caller.process
            if worker and not worker.is_alive():
                raise writer_died()
            if not self._queue.maybe_finalize_async_calls(blocking=False, no_dist=True):
                time.sleep(_POLL_S)


def _stand_in_for_cuda() -> None:
    """Megatron calls these even where no tensor is on a GPU."""
    answers = {"synchronize": None, "current_device": "cpu", "set_device": None, "device_count": 1}
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer: answer)


def _worker_loop_on_cpu(*arguments: object) -> None:
    _stand_in_for_cuda()
    _worker_loop(*arguments)
