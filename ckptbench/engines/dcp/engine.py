"""`dcp.save`, `dcp.async_save` and `dcp.load`, set up as PyTorch's docs advise."""

from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from ckptbench.backends.remote import RemoteMeter
from ckptbench.backends.store import Store
from ckptbench.engines.base import Files, InFlight, Role, done
from ckptbench.engines.dcp.dtensors import distributed
from ckptbench.engines.dcp.sharded import ShardedEngine, our_errors
from ckptbench.engines.dcp.storage import SafeLoadPlanner, StoreReader, StoreWriter
from ckptbench.engines.dcp.worker import WorkerWriter, start_worker
from ckptbench.planning.dcp_metadata import METADATA
from ckptbench.state.arena import Arena
from ckptbench.state.state import State
from ckptbench.state.tensors import tensors_of

_TRAINER = "trainer"


class DcpEngine(ShardedEngine):
    own_strategies = ("async", "async-process", "async-overlap")
    trainer_file = "the trainer's entries"

    def __init__(self, store: Store, role: Role) -> None:
        super().__init__(store, role)
        self._config = role.config
        # A background save must not share a group with the trainer's collectives.
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=20))
        self._tensors: dict[str, torch.Tensor] | None = None
        self._stager: DefaultStager | None = None
        self._worker: RemoteMeter | None = None
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="dcp")

    def prepare_write(self, source: Arena) -> None:
        state_dict = self._state_dict(source, 0)
        if self._config.strategy == "async-process":
            with our_errors():
                self._worker = start_worker(self.store, self._group)
        if self._config.strategy in self.own_strategies and self._config.dcp_stager == "reused":
            self._stager = self._new_stager(source)
            # In torch 2.11 it closes itself after each use.
            self._stager._state_dict_stager.close = lambda: None  # type: ignore[method-assign]
            if isinstance(staging := self._stager.stage(state_dict), Future):
                staging.result()

    def write(self, source: Arena, folder: str, step: int) -> Files:
        writer = StoreWriter(self.store, folder, self._config.dcp_threads)
        with our_errors():
            metadata = dcp.save(self._state_dict(source, step), **self._saving(writer))
        return self._files(folder, metadata)

    def start(self, state: State, folder: str) -> InFlight:
        threads, kinds = self._config.dcp_threads, AsyncCheckpointerType
        writer = (
            WorkerWriter(None, folder, threads)
            if self._worker
            else StoreWriter(self.store, folder, threads)
        )
        stager = self._stager or self._new_stager(state.arena)
        with our_errors():
            saving = dcp.async_save(
                self._state_dict(state.arena, state.step),
                async_checkpointer_type=kinds.PROCESS if self._worker else kinds.THREAD,
                async_stager=stager,
                **self._saving(writer),
            )
        if isinstance(saving, Future):
            snapshot, upload = done(None), saving
        else:
            snapshot, upload = saving.staging_completion, saving.upload_completion
        return InFlight(snapshot, self._waiter.submit(self._finish, upload, stager, folder))

    def prepare_read(self, state: State, folder: str) -> list[str]:
        self._state_dict(state.arena, 0)
        return super().prepare_read(state, folder)

    def read(self, state: State, folder: str) -> None:
        state_dict = self._state_dict(state.arena, 0)
        if _TRAINER in state_dict:
            state_dict[_TRAINER] = _blank(state_dict[_TRAINER])
        reader = StoreReader(self.store, folder)
        with our_errors(loading=True):
            dcp.load(
                state_dict,
                storage_reader=reader,
                planner=SafeLoadPlanner(),
                process_group=self._group,
            )
        self.loaded_trainer_state = state_dict.get(_TRAINER)
        state.arena.settle()

    def _state_dict(self, arena: Arena, step: int) -> dict[str, Any]:
        if self._tensors is None:
            local = tensors_of(self.layout.files, arena)
            named = {self.as_stored(s).name: local[s.name] for s, _ in self.layout.placed_shards()}
            self._tensors = distributed(named, self.role)
        trainer = self.role.trainer_state(step)
        return self._tensors | ({_TRAINER: trainer} if trainer else {})

    def _saving(self, writer: StoreWriter) -> dict[str, Any]:
        planner = dcp.DefaultSavePlanner(
            enable_plan_caching=self._config.dcp_plan_cache,
            dedup_save_to_lowest_rank=self._config.layout == "rank0",
        )
        return {"storage_writer": writer, "planner": planner, "process_group": self._group}

    def _new_stager(self, source: Arena) -> DefaultStager:
        on_gpu = source.tensor.is_cuda
        options = StagingOptions(
            use_pinned_memory=on_gpu and self._config.dcp_stager == "reused",
            use_shared_memory=self._config.strategy == "async-process",
            use_async_staging=self._config.strategy == "async-overlap",
            use_non_blocking_copy=on_gpu,
        )
        return DefaultStager(options)

    def _finish(self, upload: Future[Any], stager: DefaultStager, folder: str) -> Files:
        if self._worker:
            self._worker.follow(upload)
        with our_errors():
            metadata = upload.result()
        if stager is not self._stager:
            stager.close()
        return self._files(folder, metadata)

    def _files(self, folder: str, metadata: Any) -> Files:
        """Entries lie end to end, so DCP's own account gives each file's size."""
        rank = dist.get_rank()
        files = {f"__{rank}_{index}.distcp": 0 for index in range(self._config.dcp_threads)}
        if metadata.storage_data is None:  # As in torch 2.11.
            files = {name: self.store.backend.size(f"{folder}/{name}") for name in files}
        for place in (metadata.storage_data or {}).values():
            if place.relative_path in files:
                files[place.relative_path] += place.length
        if rank == 0:
            files[METADATA] = self.store.backend.size(f"{folder}/{METADATA}")
        return files


def _blank(value: object) -> object:
    return {key: _blank(each) for key, each in value.items()} if isinstance(value, dict) else -1
