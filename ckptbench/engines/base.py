"""The engine protocol."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeVar

from ckptbench.backends.store import Store
from ckptbench.errors import CkptbenchError, DataError
from ckptbench.planning.config import Config
from ckptbench.planning.image import FileImage, Layout, lay_out
from ckptbench.planning.shards import Shard
from ckptbench.planning.workloads.kinds import AnyWork
from ckptbench.state.arena import Arena
from ckptbench.state.state import State
from ckptbench.state.tensors import trainer_state

T = TypeVar("T")

Files = dict[str, int]
"""The size of each file, by its name within a checkpoint's folder."""


@dataclass(frozen=True)
class Role:
    """The rank of a job whose tensors a process holds."""

    config: Config
    work: AnyWork
    rank: int
    saved: AnyWork | None = None
    """How the checkpoint was divided, where that differs."""
    players: Sequence[int] = ()
    """For each rank of the work, the process that plays it."""
    keeps_trainer_state: bool = False
    """Whether it writes what is no tensor."""

    @cached_property
    def layout(self) -> Layout:
        return lay_out(self.work.files_of(self.rank), self.rank)

    def trainer_state(self, step: int) -> dict[str, object] | None:
        return trainer_state(self.config.seed, step) if self.work.has_trainer_state else None


class InFlight(NamedTuple):
    snapshot: Future[None]
    """Done when the state may change."""
    written: Future[Files]
    """Done when this rank's files are durable."""


class Engine(ABC):
    own_strategies: ClassVar[tuple[str, ...]] = ()
    """Those that `prepare` and `start` serve, with the framework's own machinery."""
    trainer_file: ClassVar[str]
    """Where the state lies that is no tensor."""

    def __init__(self, store: Store, role: Role) -> None:
        self.store, self.role, self.layout = store, role, role.layout
        self.loaded_trainer_state: object = None

    @abstractmethod
    def write(self, source: Arena, folder: str, step: int) -> Files:
        """Write this rank's files durably, from the state's arena or from a snapshot of it."""

    @abstractmethod
    def read(self, state: State, folder: str) -> None:
        """Load into the state. Raises `MissingError` or `DataError` for what it cannot read."""

    @abstractmethod
    def prepare_read(self, state: State, folder: str) -> list[str]:
        """Untimed. Returns the files that `read` will open, so that they can be evicted."""

    @abstractmethod
    def source_of(self, file: FileImage, shard: Shard) -> str:
        """The file or files that the last load took a shard from."""

    def prepare_write(self, source: Arena) -> None:
        """Untimed set-up, before the first save from this memory."""
        return

    def start(self, state: State, folder: str) -> InFlight:
        raise NotImplementedError

    def problems(self, state: State, step: int) -> dict[str, str]:
        """What the last load brought back wrong outside the tensors, by file name. Untimed."""
        loaded, self.loaded_trainer_state = self.loaded_trainer_state, None
        if loaded == self.role.trainer_state(step):
            return {}
        return {self.trainer_file: f"it does not hold the trainer's state of step {step}"}


def done(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


@contextmanager
def parsing(name: str) -> Iterator[None]:
    """A damaged file can make a framework raise anything."""
    try:
        yield
    except (CkptbenchError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise DataError(f"{name} cannot be read: {type(error).__name__}: {cause}") from error
