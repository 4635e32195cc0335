"""A user's own engine: the `save` and `load` functions of a file or a module."""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.process import BaseProcess

import torch

from ckptbench.backends.activity import watching
from ckptbench.errors import UsageError
from ckptbench.rank.engines.base import InFlight, Role, StepFolder, WrittenFiles, done
from ckptbench.rank.engines.ownio import OwnIoEngine
from ckptbench.rank.engines.statedicts import StateDict
from ckptbench.rank.engines.usercode import UserCode
from ckptbench.rank.state.arena import Arena
from ckptbench.rank.state.state import State
from ckptbench.rank.state.tensors import tensors_of
from ckptbench.specs.engines import DISTRIBUTED_TORCH
from ckptbench.transfer.store import OpenStore
from ckptbench.workloads.image import FileImage
from ckptbench.workloads.shards import Shard


class UsersEngine(OwnIoEngine):
    def __init__(self, role: Role) -> None:
        super().__init__(role)
        assert role.engine_code
        self._code = UserCode(role.engine_code)
        if self._code.wants_dtensors and torch.__version__ < DISTRIBUTED_TORCH:
            raise UsageError(
                f"DTENSORS = True needs torch {DISTRIBUTED_TORCH} or newer, and "
                f"{torch.__version__} is installed"
            )
        if role.saved and not self._code.wants_dtensors:
            raise UsageError(
                f"this checkpoint cannot be resharded: {self.config.engine} gets only each rank's "
                "own shards, unless it sets DTENSORS = True"
            )
        self._tensors: dict[Arena, StateDict] = {}
        self._replaced: list[str] = []
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="engine")

    def prepare_write(self, source: Arena, store: OpenStore) -> None:
        self._state(source)

    def save(self, source: Arena, folder: StepFolder, step: int) -> None:
        self._await(self._call_save(source, folder))

    def has_own_strategy(self, state: State, trial: StepFolder) -> bool:
        with self.saving_into(trial):
            return self._await(self._call_save(state.arena, trial))

    def start(self, state: State, folder: StepFolder) -> InFlight:
        """Call the user's `save`. As in a training loop, the state may change once it returns."""
        with self.saving_into(folder):
            pending = self._call_save(state.arena, folder)
            self._await(getattr(pending, "staging_completion", None))

        def await_files() -> WrittenFiles:
            with watching(folder.store.backend, folder.key):
                self._await(pending)
            return {}

        return InFlight(done(None), self._waiter.submit(await_files))

    def prepare_read(self, state: State, folder: StepFolder) -> list[str]:
        """List this rank's share of all files on its host, since any rank may read any file."""
        self._state(state.arena)
        number, count = self.role.on_host
        return sorted(folder.listing())[number::count]

    def load(self, state: State, folder: StepFolder) -> None:
        own, given = self._state(state.arena), dict(self._state(state.arena))
        with self._code.running("load"):
            self._code.load(given, folder.location)
        self._replaced = [name for name, tensor in own.items() if given.get(name) is not tensor]

    def source_of(self, file: FileImage, shard: Shard) -> str:
        hint = (
            ", which put new tensors in `state` where it must fill them" if self._replaced else ""
        )
        return f"what {self.config.engine} loaded on rank {self.role.rank}{hint}"

    def _state(self, arena: Arena) -> StateDict:
        if arena in self._tensors:
            return self._tensors[arena]
        if self._code.wants_dtensors:
            from ckptbench.rank.engines.dtensors import distributed_state

            self._tensors[arena] = distributed_state(arena, self.role, with_groups=True)
        else:
            self._tensors[arena] = tensors_of(self.layout.files, arena)
        return self._tensors[arena]

    def _call_save(self, source: Arena, folder: StepFolder) -> object:
        state = dict(self._state(source))
        with self._code.running("save"):
            returned = self._code.save(state, folder.location)
        if isinstance(returned, threading.Thread | BaseProcess) or inspect.isawaitable(returned):
            raise UsageError(
                f"{self.config.engine}: save returned a {type(returned).__name__}; return None "
                "once the files are written, or a concurrent.futures.Future that is done then"
            )
        return returned

    def _await(self, returned: object) -> bool:
        """Wait for what `save` returned, if that is some kind of future. Returns whether it is."""
        pending = getattr(returned, "upload_completion", returned)  # As DCP's async_save gives.
        with self._code.running("save"):
            if isinstance(pending, torch.Future):
                pending.wait()
            elif callable(result := getattr(pending, "result", None)):
                result()
            else:
                return False
        return True
