"""The engine protocol. `specs/engines.py` declares what each engine can do."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeVar

from ckptbench.errors import CkptbenchError, DataError, gpu_failure, host_failure
from ckptbench.planning.config import Config
from ckptbench.planning.enginecode import EngineCode
from ckptbench.rank.engines.group import RankGroup
from ckptbench.rank.engines.translation import on_one_line, translating
from ckptbench.rank.state.arena import Arena
from ckptbench.rank.state.state import State
from ckptbench.rank.state.tensors import trainer_state
from ckptbench.specs.method import Method
from ckptbench.transfer.store import OpenStore
from ckptbench.workloads.image import FileImage, Layout, lay_out, payload_bytes
from ckptbench.workloads.kinds import AnyWork
from ckptbench.workloads.shards import Shard

T = TypeVar("T")
WrittenFiles = dict[str, int]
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
    on_host: tuple[int, int] = (0, 1)
    """Its number among the ranks of its host, and how many those are."""
    engine_code: EngineCode | None = None

    @cached_property
    def layout(self) -> Layout:
        """What it holds in memory, which is nothing under `--stream`."""
        return lay_out([] if self.config.stream else self.work.files_of(self.rank), self.rank)

    @property
    def snapshot_bytes(self) -> int:
        whole = self.config.engine_spec.copies_replicas
        return self.layout.size_bytes if whole else self.layout.snapshot_bytes

    def as_stored(self, shard: Shard) -> Shard:
        """Describe a shard for a sharded format. In a job's subset it counts as a whole tensor."""
        if self.work.is_subset and shard.size != shard.shape:
            place = ",".join(map("{}+{}".format, shard.start, shard.size))
            return Shard.whole(f"{shard.name}@{place}", shard.dtype, shard.size)
        return shard

    def trainer_state(self, step: int) -> dict[str, object] | None:
        return trainer_state(self.config.seed, step) if self.work.has_trainer_state else None


class StepFolder(NamedTuple):
    """Where one checkpoint lies: on the target, or in a host's staging area."""

    store: OpenStore
    key: str
    is_staging: bool = False

    def key_of(self, name: str) -> str:
        return f"{self.key}/{name}"

    @property
    def location(self) -> str:
        """Its path or URL, for code that opens files by itself."""
        return self.store.backend.target.child(self.key).place

    def listing(self) -> WrittenFiles:
        sizes = self.store.backend.listing(self.key)
        return {key.removeprefix(f"{self.key}/"): size for key, size in sizes.items()}


class InFlight(NamedTuple):
    snapshot: Future[None]
    """Done when the state may change."""
    written: Future[WrittenFiles]
    """Done when the engine has written this rank's files."""


class DurableFiles(NamedTuple):
    """This rank's part of a checkpoint, ready for the commit."""

    files: WrittenFiles
    sync_s: float | None = None
    """How long we took to sync them, after an engine that does its own I/O."""
    unsynced_bytes: int | None = None
    """What that engine had left in the page cache, where the kernel tells."""


class Engine(ABC):
    trainer_file: ClassVar[str | None] = None
    """Where the state lies that is no tensor, if the engine saves it."""

    def __init__(self, role: Role) -> None:
        self.role, self.layout, self.config = role, role.layout, role.config
        self.loaded_trainer_state: object = None
        self.saved_bytes = payload_bytes(self.layout.written)
        self.loaded_bytes = payload_bytes(self.layout.files)
        """`saved_bytes` and `loaded_bytes` are this rank's payload in a save, and in a load."""

    def prepare_write(self, source: Arena, store: OpenStore) -> None:
        """Do the untimed set-up, before the first save from this memory to this target."""
        return

    @abstractmethod
    def write(self, source: Arena, folder: StepFolder, step: int) -> WrittenFiles:
        """Write this rank's files, from the state's arena or from a snapshot of it."""

    def start(self, state: State, folder: StepFolder) -> InFlight:
        """Begin a save in the framework's own way, for one of the engine's `own_strategies`."""
        raise NotImplementedError

    def has_own_strategy(self, state: State, trial: StepFolder) -> bool:
        """Confirm that `start` works. To find out, an engine may save into `trial`, untimed."""
        return True

    def finish(self, written: WrittenFiles, folder: StepFolder, group: RankGroup) -> DurableFiles:
        """Make a save's files durable, on all ranks at once. Our own writes are so already."""
        return DurableFiles(written)

    @abstractmethod
    def prepare_read(self, state: State, folder: StepFolder) -> list[str]:
        """Do the untimed set-up of a load. Returns the files to evict, or to download, first."""

    @abstractmethod
    def read(self, state: State, folder: StepFolder) -> None:
        """Load into the state. Raises `MissingError` or `DataError` for what it cannot read."""

    def hand_over(self, state: State) -> None:
        """Put into the state, untimed, what the library has loaded into tensors of its own."""
        return

    @abstractmethod
    def source_of(self, file: FileImage, shard: Shard) -> str:
        """Name the file or files that the last load took a shard from."""

    def take_data_s(self) -> float:
        """Give the CPU time that has gone to streamed data since the last call."""
        return 0.0

    def problems(self, state: State, step: int) -> dict[str, str]:
        """Check all but the tensors of the last load. Returns what is wrong, by file name."""
        loaded, self.loaded_trainer_state = self.loaded_trainer_state, None
        if not self.trainer_file or loaded == self.role.trainer_state(step):
            return {}
        return {self.trainer_file: f"it does not hold the trainer's state of step {step}"}


def share_access(store: OpenStore, method: Method) -> None:
    """Let a user's own engine reach the target. The built-in ones go through the store."""
    if method.engine_spec.is_opaque:
        store.backend.share_access()


def open_engine(role: Role) -> Engine:
    """Make the role's engine. A framework is imported only when its engine is used."""
    kind: type[Engine] = pkgutil.resolve_name(role.config.engine_entry)
    return kind(role)


def done(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


def parsing(name: str) -> AbstractContextManager[None]:
    """Report whatever a framework raises while it reads a file as damage to that file."""
    return translating(Exception, lambda error: _read_failure(name, error))


def _read_failure(name: str, error: Exception) -> CkptbenchError | None:
    if isinstance(error, CkptbenchError | MemoryError):
        return None
    cause = f"{type(error).__name__}: {on_one_line(error, 200)}"
    return gpu_failure(error) or host_failure(error) or DataError(f"{name} cannot be read: {cause}")
