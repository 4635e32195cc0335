"""The safetensors library's own save and load: one file for each planned file."""

import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, load_file, save, save_file

from ckptbench.errors import StorageError
from ckptbench.rank.engines.base import Role, StepFolder, parsing
from ckptbench.rank.engines.ownio import OwnIoEngine
from ckptbench.rank.engines.shared_reads import ReaderGroups
from ckptbench.rank.engines.statedicts import StateDict, fill_in, state_dict_of
from ckptbench.rank.state.arena import Arena
from ckptbench.rank.state.state import State
from ckptbench.specs.ways import PREFETCH, SHARE
from ckptbench.transfer.reading import open_reader
from ckptbench.transfer.store import OpenStore
from ckptbench.transfer.writing import open_writer
from ckptbench.workloads.image import FileImage
from ckptbench.workloads.shards import Shard

_TRAINER_FILE = "trainer.json"
_LIBRARY_BACKENDS = {"mmap": "mmap", "read": "pread", "prefetch": "mmap", "share": "pread"}


class SafetensorsEngine(OwnIoEngine):
    """Lets the library write where there are paths and renames, and our streams elsewhere."""

    trainer_file = _TRAINER_FILE

    def __init__(self, role: Role) -> None:
        super().__init__(role)
        self._readers: ReaderGroups | None = None
        if (way := self.config.safetensors_load) in (PREFETCH.name, SHARE.name):
            names = [_name(file) for file in self.layout.files]
            self._readers = ReaderGroups(names, with_groups=way == SHARE.name)

    def prepare_write(self, source: Arena, store: OpenStore) -> None:
        for file in self.layout.written:
            state_dict_of(file, source)

    def save(self, source: Arena, folder: StepFolder, step: int) -> None:
        for file in self.layout.written:
            _save(state_dict_of(file, source), folder, _name(file))
        if self.role.keeps_trainer_state and (trainer := self.role.trainer_state(step)):
            text = json.dumps(trainer).encode()
            folder.store.backend.put(folder.key_of(_TRAINER_FILE), memoryview(text))

    def own_files(self, folder: StepFolder) -> list[str]:
        names = [_name(file) for file in self.layout.written]
        if self.role.keeps_trainer_state and self.role.work.has_trainer_state:
            names.append(_TRAINER_FILE)
        return names

    def prepare_read(self, state: State, folder: StepFolder) -> list[str]:
        for file in self.layout.files:
            state_dict_of(file, state.arena)
        trainer = [_TRAINER_FILE] if self.role.work.has_trainer_state else []
        return [*map(_name, self.layout.files), *trainer]

    def load(self, state: State, folder: StepFolder) -> None:
        tensors = {_name(file): state_dict_of(file, state.arena) for file in self.layout.files}

        def read(name: str) -> None:
            fill_in(tensors[name], self._load(folder, name), name)

        way = self.config.safetensors_load
        if self._readers and way == SHARE.name:
            self._readers.share(tensors, read)
        else:
            if self._readers:
                self._readers.prefetch(folder)
            for name in tensors:
                read(name)
        if self.role.work.has_trainer_state:
            text = folder.store.read_bytes(folder.key_of(_TRAINER_FILE))
            with parsing(_TRAINER_FILE):
                self.loaded_trainer_state = json.loads(text)

    def source_of(self, file: FileImage, shard: Shard) -> str:
        return _name(file)

    def _load(self, folder: StepFolder, name: str) -> StateDict:
        how = self.config.safetensors_load
        with parsing(name):
            if folder.store.file_system:
                return load_file(Path(folder.location, name), backend=_LIBRARY_BACKENDS[how])
            with open_reader(folder.store, folder.key_of(name)) as stream:
                return load(stream.read())


def _name(file: FileImage) -> str:
    return f"{file.plan.name}.safetensors"


def _save(tensors: StateDict, folder: StepFolder, name: str) -> None:
    key = folder.key_of(name)
    if not folder.store.file_system or folder.store.in_order:
        data = save(tensors)
        with open_writer(folder.store, key, len(data)) as stream:
            stream.write(data)
        return
    path = Path(folder.location, name)
    path.parent.mkdir(exist_ok=True)
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise StorageError(f"cannot write {folder.store.backend.url(key)}: {error}") from error
