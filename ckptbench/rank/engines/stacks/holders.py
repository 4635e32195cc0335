"""A module and an optimizer that hold our tensors, for a library to save and to resume."""

import errno
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from ckptbench.errors import CkptbenchError, MissingError, StorageError, lost_peer
from ckptbench.rank.engines.base import Role, StepFolder, parsing
from ckptbench.rank.engines.ownio import OwnIoEngine
from ckptbench.rank.engines.statedicts import StateDict
from ckptbench.rank.engines.torchgroup import among_peers
from ckptbench.rank.engines.translation import on_one_line, translating
from ckptbench.rank.state.arena import Arena
from ckptbench.rank.state.state import State
from ckptbench.rank.state.tensors import tensors_of
from ckptbench.transfer.store import OpenStore
from ckptbench.workloads.image import FileImage
from ckptbench.workloads.shards import Shard
from ckptbench.workloads.stackwork import OF_THE_OPTIMIZER

# Under a parameter's key, torch would cast each tensor to that parameter's type.
_STATE_KEY: Any = "tensors"


def hold_as_weights(module: torch.nn.Module, tensors: StateDict) -> None:
    for number, tensor in enumerate(tensors.values()):
        module.register_buffer(f"weight_{number}", tensor)


class Weights(torch.nn.Module):
    """It has one small parameter of its own, without which no library would take it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.anchor = torch.nn.Parameter(torch.zeros(64, device=device))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs


class Moments(torch.optim.Optimizer):
    """Its state is our tensors. A resume replaces them, as it replaces Adam's."""

    def __init__(self, parameters: Iterable[torch.Tensor], tensors: StateDict) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.own = tensors

    def hold_own(self) -> None:
        self.state[_STATE_KEY] = dict(self.own)

    def step(self, closure: Any = None) -> Any:
        return None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        loaded = self.state[_STATE_KEY]
        self.state[_STATE_KEY] = {n: loaded[n].to(own.device) for n, own in self.own.items()}

    def hand_over(self) -> None:
        for name, loaded in self.state[_STATE_KEY].items():
            own = self.own[name]
            if loaded is not own and (loaded.dtype, loaded.shape) == (own.dtype, own.shape):
                own.copy_(loaded)
        self.hold_own()


class StackEngine(OwnIoEngine):
    moments: Moments

    def __init__(self, role: Role) -> None:
        super().__init__(role)
        self._is_set_up = False
        self._tensors: list[torch.Tensor] = []

    @abstractmethod
    def set_up(self, weights: StateDict, moments: StateDict, device: torch.device) -> None:
        """Make the library's objects, and `self.moments`. All ranks call this at once."""

    @abstractmethod
    def resume(self, folder: StepFolder) -> None:
        """Have the library load its checkpoint from the folder."""

    def gather(self) -> None:
        """Under `--gather`, all-gather each tensor from the ranks' parts, as FSDP does."""
        ranks, rank = self.config.ranks, self.role.rank
        with among_peers():
            for tensor in self._tensors if self.config.gather else ():
                whole = tensor.reshape(-1).view(torch.uint8)
                if part_bytes := len(whole) // ranks:
                    gathered = torch.empty_like(whole[: part_bytes * ranks])
                    own = whole[rank * part_bytes : (rank + 1) * part_bytes]
                    dist.all_gather(list(gathered.chunk(ranks)), own)

    def prepare_write(self, source: Arena, store: OpenStore) -> None:
        self._set_up_once(source)

    def prepare_read(self, state: State, folder: StepFolder) -> list[str]:
        """List this rank's share of all files on its host, since any rank may read any file."""
        self._set_up_once(state.arena)
        number, count = self.role.on_host
        return sorted(folder.listing())[number::count]

    def load(self, state: State, folder: StepFolder) -> None:
        checkpoint = f"{self.config.engine_spec.title}'s checkpoint"
        with parsing(checkpoint), self.library_errors(folder, "read"):
            self.resume(folder)

    def hand_over(self, state: State) -> None:
        self.moments.hand_over()
        state.arena.settle()

    def source_of(self, file: FileImage, shard: Shard) -> str:
        part = "optimizer" if shard.name.startswith(OF_THE_OPTIMIZER) else "model"
        return f"the {part}'s part of {self.config.engine_spec.title}'s checkpoint"

    def library_errors(self, folder: StepFolder, verb: str) -> AbstractContextManager[None]:
        return translating(Exception, lambda error: _storage_failure(error, folder, verb))

    def _set_up_once(self, arena: Arena) -> None:
        if self._is_set_up:
            return
        tensors = tensors_of(self.layout.files, arena)
        moments = {n: t for n, t in tensors.items() if n.startswith(OF_THE_OPTIMIZER)}
        weights = {name: tensor for name, tensor in tensors.items() if name not in moments}
        self._tensors = list(tensors.values())
        self.set_up(weights, moments, arena.device)
        self.moments.hold_own()
        self._is_set_up = True


def _storage_failure(error: Exception, folder: StepFolder, verb: str) -> CkptbenchError | None:
    """Tell the storage's failures from damage, which is all else that a load raises."""
    if isinstance(error, CkptbenchError | MemoryError):
        return None
    if isinstance(error, RuntimeError) and (lost := lost_peer(error)):
        return lost
    place, cause = folder.store.backend.url(folder.key), on_one_line(error, 200)
    if verb == "write":
        return StorageError(f"cannot write {place}: {cause}")
    if isinstance(error, FileNotFoundError):
        return MissingError(f"{place} lacks a file: {cause}")
    is_of_a_client = type(error).__module__.startswith(("botocore", "aiohttp", "gcsfs"))
    if is_of_a_client or (isinstance(error, OSError) and error.errno != errno.EINVAL):
        return StorageError(f"cannot read {place}: {cause}")
    return None
