"""`sync`: the trainer writes from its own tensors, and waits for the commit."""

from ckptbench.engines.base import InFlight, done
from ckptbench.strategies.base import Means, Strategy


class Blocking(Strategy):
    waits_for_commit = True

    def __init__(self, means: Means) -> None:
        super().__init__(means)
        self.engine.prepare_write(self.state.arena)

    def start(self, folder: str) -> InFlight:
        files = self.engine.write(self.state.arena, folder, self.state.step)
        return InFlight(done(None), done(files))
