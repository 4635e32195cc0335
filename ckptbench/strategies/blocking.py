"""`sync`: the trainer writes from its own tensors, and waits for the commit."""

from ckptbench.strategies.base import InFlight, Strategy, done


class Blocking(Strategy):
    waits_for_commit = True

    def start(self, folder: str) -> InFlight:
        return InFlight(done(None), done(self.engine.write(self.engine.state.arena, folder)))
