"""`sync`: the trainer writes from its own tensors. If its engine syncs, it waits for the commit."""

from ckptbench.rank.engines.base import InFlight, StepFolder, done
from ckptbench.rank.strategies.base import Strategy, StrategyInputs


class BlockingStrategy(Strategy):
    def __init__(self, inputs: StrategyInputs) -> None:
        super().__init__(inputs)
        self.engine.prepare_write(self.state.arena, self.store)

    def start(self, folder: StepFolder) -> InFlight:
        files = self.engine.write(self.state.arena, folder, self.state.step)
        return InFlight(done(None), done(files))
