"""The strategy protocol: it turns an engine's write into the two moments of a save."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ckptbench.engines.base import Engine, InFlight
from ckptbench.state.state import State

if TYPE_CHECKING:
    from ckptbench.strategies.process import WriterProcess


class Means(NamedTuple):
    """What a strategy works with."""

    engine: Engine
    state: State
    writer: "WriterProcess | None" = None
    scratch: str = ""
    """A folder on this host, which the launcher removes after the case."""


class Strategy(ABC):
    """Making one does all its untimed set-up."""

    waits_for_commit: ClassVar[bool] = False

    def __init__(self, means: Means) -> None:
        self.engine, self.state = means.engine, means.state

    @abstractmethod
    def start(self, folder: str) -> InFlight:
        """Begin a save, on the trainer's thread. The one before it has been written."""

    def tidy(self, folder: str) -> None:
        """Untimed, after a save has committed."""
        return
