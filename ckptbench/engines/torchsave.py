"""`torch.save` and `torch.load`, streamed: one file of a state dict for each planned file."""

import functools
from typing import Any

import torch

from ckptbench.backends import streams
from ckptbench.engines.base import Engine, Files, parsing
from ckptbench.errors import DataError
from ckptbench.planning.image import FileImage
from ckptbench.planning.shards import Shard
from ckptbench.state.arena import Arena
from ckptbench.state.state import State
from ckptbench.state.tensors import tensors_of


class TorchEngine(Engine):
    trainer_file = "trainer.pt"

    def prepare_write(self, source: Arena) -> None:
        for file in self.layout.written:
            _state_dict(file, source)

    def write(self, source: Arena, folder: str, step: int) -> Files:
        files = {
            _name(file): self._save(
                _state_dict(file, source), f"{folder}/{_name(file)}", file.size_bytes
            )
            for file in self.layout.written
        }
        if self.role.keeps_trainer_state and (trainer := self.role.trainer_state(step)):
            files[self.trainer_file] = self._save(trainer, f"{folder}/{self.trainer_file}", 0)
        self.store.backend.seal([f"{folder}/{name}" for name in files])
        return files

    def prepare_read(self, state: State, folder: str) -> list[str]:
        for file in self.layout.files:
            _state_dict(file, state.arena)
        trainer = [self.trainer_file] * self.role.work.has_trainer_state
        return [*map(_name, self.layout.files), *trainer]

    def read(self, state: State, folder: str) -> None:
        for file in self.layout.files:
            loaded, own = self._load(folder, _name(file)), _state_dict(file, state.arena)
            with parsing(_name(file)):
                if _outline(loaded) != _outline(own):
                    raise DataError(f"{_name(file)} holds other tensors than were saved in it")
            for name, tensor in own.items():
                tensor.copy_(loaded[name])
            del loaded
        if self.role.work.has_trainer_state:
            self.loaded_trainer_state = self._load(folder, self.trainer_file)
        state.arena.settle()

    def source_of(self, file: FileImage, shard: Shard) -> str:
        return _name(file)

    def _save(self, value: object, key: str, expected_bytes: int) -> int:
        with streams.writing(self.store, key, expected_bytes) as stream:
            torch.save(value, stream)
            return stream.tell()

    def _load(self, folder: str, name: str) -> Any:
        with parsing(name), streams.reading(self.store, f"{folder}/{name}") as stream:
            return torch.load(stream, map_location="cpu", weights_only=True)


def _name(file: FileImage) -> str:
    return f"{file.plan.name}.pt"


@functools.cache
def _state_dict(file: FileImage, arena: Arena) -> dict[str, torch.Tensor]:
    return tensors_of([file], arena)


def _outline(tensors: dict[str, torch.Tensor]) -> dict[str, object]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
