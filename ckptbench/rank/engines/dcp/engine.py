"""`dcp.save`, `dcp.async_save` and `dcp.load`, with DCP's own defaults."""

import importlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from ckptbench.rank.engines.base import InFlight, Role, StepFolder, WrittenFiles, done
from ckptbench.rank.engines.dcp.sharded import ShardedEngine, our_errors
from ckptbench.rank.engines.dcp.storage import SafeLoadPlanner, StoreReader, StoreWriter
from ckptbench.rank.engines.dcp.worker import WorkerWriter, start_worker
from ckptbench.rank.engines.dtensors import distributed_state
from ckptbench.rank.state.arena import Arena
from ckptbench.rank.state.state import State
from ckptbench.specs.engines import DcpOptions
from ckptbench.transfer.remotemeter import RemoteMeter
from ckptbench.transfer.store import OpenStore
from ckptbench.workloads.dcp_metadata import METADATA

_TRAINER = "trainer"


class DcpEngine(ShardedEngine):
    trainer_file = "the trainer's entries"

    def __init__(self, role: Role) -> None:
        super().__init__(role)
        self._options: DcpOptions = role.config
        self._strategy = role.config.strategy_spec
        # Our own collectives use no group, so a background save has this one to itself.
        self._group = dist.group.WORLD
        self._tensors: dict[str, torch.Tensor] | None = None
        self._stager: DefaultStager | None = None
        self._worker: RemoteMeter | None = None
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="dcp")

    def prepare_write(self, source: Arena, store: OpenStore) -> None:
        state_dict = self._state_dict(source, 0)
        if self._strategy.needs_process:
            with our_errors():
                self._worker = start_worker(store, self.config, self._group)
        if self.config.delegates and self._options.dcp_stager == "reused":
            self._stager = self._new_stager()
            # In torch 2.11 it closes itself after each use.
            self._stager._state_dict_stager.close = lambda: None  # type: ignore[method-assign]
            if isinstance(staging := self._stager.stage(state_dict), Future):
                staging.result()

    def write(self, source: Arena, folder: StepFolder, step: int) -> WrittenFiles:
        writer = self._writer(folder, in_worker=False)
        with our_errors():
            metadata = dcp.save(self._state_dict(source, step), **self._saving(writer))
        return self._files(folder, metadata)

    def start(self, state: State, folder: StepFolder) -> InFlight:
        writer, kinds = self._writer(folder, in_worker=bool(self._worker)), AsyncCheckpointerType
        stager = self._stager or self._new_stager()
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

    def prepare_read(self, state: State, folder: StepFolder) -> list[str]:
        self._state_dict(state.arena, 0)
        return super().prepare_read(state, folder)

    def read(self, state: State, folder: StepFolder) -> None:
        state_dict = self._state_dict(state.arena, 0)
        if _TRAINER in state_dict:
            state_dict[_TRAINER] = _blank(state_dict[_TRAINER])
        own = self._clients_storage(folder)
        reader_class = own.Reader if own else StoreReader
        reader = reader_class(folder.store, folder.key)
        with our_errors(loading=True):
            dcp.load(
                state_dict,
                storage_reader=reader,
                planner=SafeLoadPlanner(),
                process_group=self._group,
            )
        self.loaded_trainer_state = state_dict.get(_TRAINER)

    def _state_dict(self, arena: Arena, step: int) -> dict[str, Any]:
        if self._tensors is None:
            self._tensors = distributed_state(arena, self.role)
        trainer = self.role.trainer_state(step)
        state_dict: dict[str, Any] = dict(self._tensors)
        if trainer:
            state_dict[_TRAINER] = trainer
        return state_dict

    def _clients_storage(self, folder: StepFolder) -> Any:
        """Find the module with the client's own writer and reader, if it has such."""
        module = None if folder.is_staging else self.config.client_spec.dcp_storage
        return module and importlib.import_module(module)

    def _writer(self, folder: StepFolder, *, in_worker: bool) -> Any:
        threads = self._options.dcp_threads
        if own := self._clients_storage(folder):
            return own.Writer(folder.store, folder.key, threads, in_worker=in_worker)
        if in_worker:
            return WorkerWriter(None, folder.key, threads)
        return StoreWriter(folder.store, folder.key, threads)

    def _saving(self, writer: Any) -> dict[str, Any]:
        planner = dcp.DefaultSavePlanner(
            enable_plan_caching=self._options.dcp_plan_cache,
            dedup_save_to_lowest_rank=self.config.layout == "rank0",
        )
        return {"storage_writer": writer, "planner": planner, "process_group": self._group}

    def _new_stager(self) -> DefaultStager:
        on_gpu, is_reused = self.config.device == "cuda", self._options.dcp_stager == "reused"
        options = StagingOptions(
            use_pinned_memory=on_gpu and is_reused,
            use_shared_memory=self._strategy.needs_process and is_reused,
            use_async_staging=self._strategy.overlaps,
            use_non_blocking_copy=on_gpu and is_reused,
        )
        return DefaultStager(options)

    def _finish(
        self, upload: Future[Any], stager: DefaultStager, folder: StepFolder
    ) -> WrittenFiles:
        if self._worker:
            self._worker.follow(upload)
        with our_errors():
            metadata = upload.result()
        if stager is not self._stager:
            stager.close()
        return self._files(folder, metadata)

    def _files(self, folder: StepFolder, metadata: Any) -> WrittenFiles:
        """Size this rank's files from DCP's own account, in which entries lie end to end."""
        rank = dist.get_rank()
        files = {f"__{rank}_{index}.distcp": 0 for index in range(self._options.dcp_threads)}
        if metadata.storage_data is None:  # As in torch 2.11.
            files = {name: folder.store.backend.size(folder.key_of(name)) for name in files}
        for place in (metadata.storage_data or {}).values():
            if place.relative_path in files:
                files[place.relative_path] += place.length
        if rank == 0:
            files[METADATA] = folder.store.backend.size(folder.key_of(METADATA))
        return files


def _blank(value: object) -> object:
    return {key: _blank(each) for key, each in value.items()} if isinstance(value, dict) else -1
