"""A strategy that the engine's framework carries out with its own machinery."""

from ckptbench.engines.base import InFlight
from ckptbench.strategies.base import Means, Strategy


class Delegated(Strategy):
    def __init__(self, means: Means) -> None:
        super().__init__(means)
        self.engine.prepare_write(self.state.arena)

    def start(self, folder: str) -> InFlight:
        return self.engine.start(self.state, folder)
