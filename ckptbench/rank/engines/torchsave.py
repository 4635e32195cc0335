"""`torch.save` and `torch.load`, streamed: one file of a state dict for each planned file."""

import zipfile
from typing import IO, Any

import torch

from ckptbench.rank.engines.base import DurableFiles, Engine, StepFolder, WrittenFiles, parsing
from ckptbench.rank.engines.group import RankGroup
from ckptbench.rank.engines.ownio import made_durable
from ckptbench.rank.engines.statedicts import fill_in, state_dict_of
from ckptbench.rank.state.arena import Arena
from ckptbench.rank.state.state import State
from ckptbench.transfer.reading import open_reader
from ckptbench.transfer.store import OpenStore
from ckptbench.transfer.writing import open_writer
from ckptbench.workloads.image import FileImage
from ckptbench.workloads.shards import Shard

_TRAINER_FILE = "trainer.pt"


class TorchEngine(Engine):
    trainer_file = _TRAINER_FILE

    def prepare_write(self, source: Arena, store: OpenStore) -> None:
        for file in self.layout.written:
            state_dict_of(file, source)

    def write(self, source: Arena, folder: StepFolder, step: int) -> WrittenFiles:
        files = {
            _name(file): _save(state_dict_of(file, source), folder, _name(file), file.size_bytes)
            for file in self.layout.written
        }
        if self.role.keeps_trainer_state and (trainer := self.role.trainer_state(step)):
            files[_TRAINER_FILE] = _save(trainer, folder, _TRAINER_FILE, 0)
        return files

    def finish(self, written: WrittenFiles, folder: StepFolder, group: RankGroup) -> DurableFiles:
        if _syncs_later(folder):
            return made_durable(folder, written)
        folder.store.backend.seal([folder.key_of(name) for name in written])
        return DurableFiles(written)

    def prepare_read(self, state: State, folder: StepFolder) -> list[str]:
        for file in self.layout.files:
            state_dict_of(file, state.arena)
        trainer = [_TRAINER_FILE] if self.role.work.has_trainer_state else []
        return [*map(_name, self.layout.files), *trainer]

    def read(self, state: State, folder: StepFolder) -> None:
        for file in self.layout.files:
            fill_in(state_dict_of(file, state.arena), _load(folder, _name(file)), _name(file))
        if self.role.work.has_trainer_state:
            self.loaded_trainer_state = _load(folder, _TRAINER_FILE)

    def source_of(self, file: FileImage, shard: Shard) -> str:
        return _name(file)


def _name(file: FileImage) -> str:
    return f"{file.plan.name}.pt"


def _syncs_later(folder: StepFolder) -> bool:
    """`torch.save` never syncs. A mounted bucket uploads a file as it closes all the same."""
    return bool(folder.store.file_system) and not folder.store.in_order


def _save(value: object, folder: StepFolder, name: str, expected_bytes: int) -> int:
    key, syncs = folder.key_of(name), not _syncs_later(folder)
    with open_writer(folder.store, key, expected_bytes, syncs=syncs) as stream:
        torch.save(value, stream)
        return stream.tell()


def _load(folder: StepFolder, name: str) -> Any:
    with parsing(name), open_reader(folder.store, folder.key_of(name)) as stream:
        if torch.__version__ < "2.6":
            _refuse_other_formats(stream)
        return torch.load(stream, map_location="cpu", weights_only=True)


def _refuse_other_formats(stream: IO[bytes]) -> None:
    """Refuse tar files and TorchScript, whose code `weights_only` lets run before torch 2.6."""
    is_zip = stream.read(4) == b"PK\x03\x04"
    if not is_zip or any(
        name.endswith("constants.pkl") for name in zipfile.ZipFile(stream).namelist()
    ):
        raise ValueError("it is not what torch.save writes")
    stream.seek(0)
