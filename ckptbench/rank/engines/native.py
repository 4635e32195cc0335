"""Safetensors files, straight from the arena and straight back into it."""

import json

import numpy as np

from ckptbench.rank.engines.base import Engine, Role, StepFolder, WrittenFiles, parsing
from ckptbench.rank.engines.reshard import Resharder
from ckptbench.rank.state.arena import Arena, DeviceArena
from ckptbench.rank.state.mirror import Mirror
from ckptbench.rank.state.state import SPOILED, State
from ckptbench.transfer.extents import Extent, PlainMemory
from ckptbench.transfer.store import OpenStore
from ckptbench.workloads.image import FileImage
from ckptbench.workloads.model import ModelWork
from ckptbench.workloads.shards import Shard

_TRAINER_FILE = "trainer.json"


class NativeEngine(Engine):
    trainer_file = _TRAINER_FILE
    _resharder: Resharder | None = None
    _mirror: Mirror | None = None

    def __init__(self, role: Role) -> None:
        super().__init__(role)
        self._ranges = [
            (file_name(file), file.offset, file.size_bytes) for file in self.layout.files
        ]
        """Each file's name, and its offset and size in an arena."""

    def prepare_write(self, source: Arena, store: OpenStore) -> None:
        self._mirror_of(source)

    def write(self, source: Arena, folder: StepFolder, step: int) -> WrittenFiles:
        if mirror := self._mirror_of(source):
            mirror.copy_to_host()
        extents = self.extents_to_write(source, folder)
        if self.role.keeps_trainer_state and (text := self._trainer_text(step)):
            memory = PlainMemory(memoryview(text))
            extents.append(Extent(folder.key_of(_TRAINER_FILE), memory, 0, len(text)))
        folder.store.write(extents)
        skip = len(folder.key_of(""))
        return {extent.key[skip:]: extent.size_bytes for extent in extents}

    def prepare_read(self, state: State, folder: StepFolder) -> list[str]:
        if isinstance(self.role.saved, ModelWork):
            self._resharder = Resharder(self.role.saved, state, folder.store)
        elif mirror := self._mirror_of(state.arena):
            mirror.block.overwrite(SPOILED)  # Or the last save could stand in for this load.
        files = self._resharder.sources if self._resharder else self.layout.files
        return [*map(file_name, files), *self.trainer_files]

    def read(self, state: State, folder: StepFolder) -> None:
        folder.store.read(self.extents_to_read(state, folder))
        if not self._resharder and (mirror := self._mirror_of(state.arena)):
            mirror.copy_to_gpu()
        for name in self.trainer_files:
            text = folder.store.read_bytes(folder.key_of(name))
            with parsing(name):
                self.loaded_trainer_state = json.loads(text)

    @property
    def trainer_files(self) -> list[str]:
        return [_TRAINER_FILE] if self.role.work.has_trainer_state else []

    def extents_to_write(self, source: Arena, folder: StepFolder) -> list[Extent]:
        return self._extents_of(self._ranges[: len(self.layout.written)], source, folder)

    def extents_to_read(self, state: State, folder: StepFolder) -> list[Extent]:
        if self._resharder:
            return self._resharder.extents(lambda file: folder.key_of(file_name(file)))
        return self._extents_of(self._ranges, state.arena, folder)

    def source_of(self, file: FileImage, shard: Shard) -> str:
        sources = self._resharder.holders(shard) if self._resharder else [file]
        return " or ".join(map(file_name, sources))

    def problems(self, state: State, step: int) -> dict[str, str]:
        if self._resharder:
            wrong = {
                file_name(file): "its header differs" for file in self._resharder.wrong_headers()
            }
        else:
            differences = (
                (file, state.difference(file.offset, np.frombuffer(file.header, np.uint8)))
                for file in self.layout.files
            )
            wrong = {
                file_name(file): f"its header differs at byte {index:,}"
                for file, index in differences
                if index is not None
            }
        return wrong | super().problems(state, step)

    def _mirror_of(self, arena: Arena) -> Mirror | None:
        if not isinstance(arena, DeviceArena):
            return None
        self._mirror = self._mirror or Mirror(arena, self.layout.files)
        return self._mirror

    def _extents_of(
        self, ranges: list[tuple[str, int, int]], arena: Arena, folder: StepFolder
    ) -> list[Extent]:
        prefix, mirror = folder.key_of(""), self._mirror_of(arena)
        return [
            Extent(prefix + name, mirror.block, mirror.starts[offset], size_bytes)
            if mirror and offset in mirror.starts
            else Extent(prefix + name, arena, offset, size_bytes)
            for name, offset, size_bytes in ranges
        ]

    def _trainer_text(self, step: int) -> bytes:
        trainer = self.role.trainer_state(step)
        return json.dumps(trainer).encode() if trainer else b""


def file_name(file: FileImage) -> str:
    return f"{file.plan.name}.safetensors"
