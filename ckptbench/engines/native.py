"""Safetensors files, straight from the arena and straight back into it."""

import numpy as np

from ckptbench.backends.store import Extent
from ckptbench.engines.base import Engine, Files
from ckptbench.planning.image import FileImage
from ckptbench.state.arena import Arena


class NativeEngine(Engine):
    def write(self, source: Arena, folder: str) -> Files:
        files = self.state.layout.written
        self.store.write([self._extent(file, source, folder) for file in files])
        return {self.file_name(file): file.size_bytes for file in files}

    def read(self, folder: str) -> None:
        arena = self.state.arena
        self.store.read([self._extent(file, arena, folder) for file in self.state.layout.files])

    def file_name(self, file: FileImage) -> str:
        return f"{file.plan.name}.safetensors"

    def problems(self) -> dict[str, str]:
        differences = (
            (file, self.state.difference(file.offset, np.frombuffer(file.header, np.uint8)))
            for file in self.state.layout.files
        )
        return {
            self.file_name(file): f"its header differs at byte {index:,}"
            for file, index in differences
            if index is not None
        }

    def _extent(self, file: FileImage, arena: Arena, folder: str) -> Extent:
        return Extent(f"{folder}/{self.file_name(file)}", arena, file.offset, file.size_bytes)
