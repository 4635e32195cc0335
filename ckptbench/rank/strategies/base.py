"""The strategy protocol: it turns an engine's write into the two moments of a save."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ckptbench.rank.engines.base import DurableFiles, Engine, InFlight, StepFolder, WrittenFiles
from ckptbench.rank.engines.group import RankGroup
from ckptbench.rank.state.state import State
from ckptbench.rank.strategies.writerprocess import WriterProcess
from ckptbench.transfer.store import OpenStore


class StrategyInputs(NamedTuple):
    engine: Engine
    state: State
    store: OpenStore
    group: RankGroup
    """For collectives on the trainer's thread."""
    writer: WriterProcess | None = None
    scratch: str = ""
    """A folder on this host, which the launcher removes after the case."""


class Strategy(ABC):
    """Decides when the trainer waits for a save. The constructor does all untimed set-up."""

    def __init__(self, inputs: StrategyInputs) -> None:
        self.engine, self.state, self.store = inputs.engine, inputs.state, inputs.store

    def reconnect(self) -> None:
        """Reopen, before a save's clock starts, the connections that the store has closed."""
        self.store.reconnect()

    @abstractmethod
    def start(self, folder: StepFolder) -> InFlight:
        """Begin a save, on the trainer's thread. The one before it has been written."""

    def finish(self, written: WrittenFiles, folder: StepFolder, group: RankGroup) -> DurableFiles:
        """Make what was written durable, on the thread that then commits it."""
        return self.engine.finish(written, folder, group)

    def tidy(self, folder: StepFolder) -> None:
        """Clear up, untimed, after a save has committed."""
        return
