"""Megatron-Core's own sharded save, async queue and load."""

import os
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import active_children
from typing import Any

import torch
import torch.distributed as dist

from ckptbench.backends.activity import watching
from ckptbench.rank.engines.base import InFlight, Role, StepFolder, WrittenFiles, done, parsing
from ckptbench.rank.engines.dcp.sharded import ShardedEngine, our_errors
from ckptbench.rank.engines.megatron import library
from ckptbench.rank.engines.megatron.library import dist_checkpointing
from ckptbench.rank.engines.ownio import OwnIoEngine
from ckptbench.rank.state.arena import Arena
from ckptbench.rank.state.state import State
from ckptbench.rank.state.tensors import tensors_of
from ckptbench.specs.engines import MEGATRON_WRITERS
from ckptbench.transfer.remotemeter import writer_died
from ckptbench.transfer.store import OpenStore
from ckptbench.workloads.dcp_metadata import METADATA

_SMALL_FILES = (METADATA, "metadata.json", "common.pt")
_POLL_S = 0.002


class MegatronEngine(ShardedEngine, OwnIoEngine):
    """Saves through Megatron's queues: `async` forks for each save, `async-process` only once."""

    trainer_file = "common.pt" if library.HAS_OWN_QUEUE else "the trainer's entries"

    def __init__(self, role: Role) -> None:
        super().__init__(role)
        self._on_cpu = role.config.device == "cpu"
        if self._on_cpu:
            library.stand_in_for_cuda()
        os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
        self._tensors: dict[str, torch.Tensor] = {}
        self._strategy = library.new_strategy()
        self._queue: Any = None
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="megatron")
        self._saved = False

    def prepare_write(self, source: Arena, store: OpenStore) -> None:
        """Make a tiny first save, since that one starts helper processes and takes seconds."""
        self._state_dict(source, 0)
        if store.file_system and store.file_system.kind.may_be_bucket:
            library.suit_a_mounted_bucket()
        data = torch.zeros(1, device=source.device)
        tiny = dist_checkpointing.ShardedTensor.from_rank_offsets(f"rank {dist.get_rank()}", data)
        if self.config.delegates or library.HAS_OWN_QUEUE:
            persistent = self.config.strategy_spec.needs_process
            self._queue = library.new_queue(persistent=persistent, gpu_index=source.device.index)
        with tempfile.TemporaryDirectory() as folder, our_errors():
            request = dist_checkpointing.save(
                {"tiny": tiny}, folder, library.new_strategy(), async_sharded_save=bool(self._queue)
            )
            if self._queue:
                self._queue.schedule_async_request(request)
                self._await_queue()
        store.meter.helpers += [child.pid for child in active_children() if child.pid]

    def save(self, source: Arena, folder: StepFolder, step: int) -> None:
        with our_errors():
            if request := self._save(self._state_dict(source, step), folder):
                request.execute_sync()

    def own_files(self, folder: StepFolder) -> list[str]:
        """Name this rank's files. Megatron leaves out a writer's file that would be empty."""
        rank = dist.get_rank()
        names = [f"__{rank}_{writer}.distcp" for writer in range(MEGATRON_WRITERS)]
        if rank == 0:
            names += _SMALL_FILES
        return _present(folder, names)

    def start(self, state: State, folder: StepFolder) -> InFlight:
        # The lasting worker of its own queue would share a CPU's tensors with the trainer.
        copy = self._on_cpu and self._queue.persistent and library.HAS_OWN_QUEUE
        with self.saving_into(folder), our_errors():
            request = self._save(self._state_dict(state.arena, state.step, copy=copy), folder)
            # Its lasting worker is waited for even by a rank that gave it nothing to write.
            self._queue.schedule_async_request(request._replace(async_fn=request.async_fn or int))
        return InFlight(done(None), self._waiter.submit(self._finish, folder))

    def prepare_read(self, state: State, folder: StepFolder) -> list[str]:
        self._state_dict(state.arena, 0)
        names = (*super().prepare_read(state, folder), *_present(folder, _SMALL_FILES))
        return list(dict.fromkeys(names))

    def load(self, state: State, folder: StepFolder) -> None:
        library.read_through(folder)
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

    def _save(self, state_dict: dict[str, Any], folder: StepFolder) -> Any:
        """Save, or with a queue only plan that and return the request.

        Only the first is validated, as Megatron-LM does for a fixed structure.
        """
        first, self._saved = not self._saved, True
        return dist_checkpointing.save(
            state_dict,
            folder.location,
            self._strategy,
            validate_access_integrity=first,
            async_sharded_save=bool(self._queue),
        )

    def _finish(self, folder: StepFolder) -> WrittenFiles:
        with watching(folder.store.backend, folder.key), our_errors():
            self._await_queue()
        return {}

    def _await_queue(self) -> None:
        while self._queue.get_num_unfinalized_calls():
            worker = self._queue.persistent_caller and self._queue.persistent_caller.process
            if worker and not worker.is_alive():
                raise writer_died(worker.exitcode)
            if not self._queue.maybe_finalize_async_calls(blocking=False, no_dist=True):
                time.sleep(_POLL_S)


def _present(folder: StepFolder, names: Iterable[str]) -> list[str]:
    return [name for name in names if os.path.exists(f"{folder.location}/{name}")]
