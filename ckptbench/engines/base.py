"""The engine protocol."""

from abc import ABC, abstractmethod

from ckptbench.backends.store import Store
from ckptbench.planning.image import FileImage
from ckptbench.state.arena import Arena
from ckptbench.state.state import State

Files = dict[str, int]
"""The size of each file, by its name within a checkpoint's folder."""


class Engine(ABC):
    def __init__(self, store: Store, state: State) -> None:
        self.store, self.state = store, state

    @abstractmethod
    def write(self, source: Arena, folder: str) -> Files:
        """Write this rank's files durably, from the state's arena or from a snapshot of it."""

    @abstractmethod
    def read(self, folder: str) -> None:
        """Load into the state. Raises `MissingError` or `DataError` for what it cannot read."""

    @abstractmethod
    def file_name(self, file: FileImage) -> str:
        """Where the tensors of a planned file lie, within a checkpoint's folder."""

    def names_read(self) -> list[str]:
        """The files that `read` opens, which are evicted before it."""
        return list(dict.fromkeys(map(self.file_name, self.state.layout.files)))

    def problems(self) -> dict[str, str]:
        """What the last load brought back wrong outside the tensors, by file name. Untimed."""
        return {}
