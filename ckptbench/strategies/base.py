"""The strategy protocol: it turns an engine's write into the two moments of a save."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import ClassVar, NamedTuple, TypeVar

from ckptbench.engines.base import Engine, Files

T = TypeVar("T")


class InFlight(NamedTuple):
    snapshot: Future[None]
    """Done when the state may change."""
    written: Future[Files]
    """Done when this rank's files are durable."""


class Strategy(ABC):
    waits_for_commit: ClassVar[bool] = False

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @abstractmethod
    def start(self, folder: str) -> InFlight:
        """Begin a save, on the trainer's thread. The one before it has been written."""


def done(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future
