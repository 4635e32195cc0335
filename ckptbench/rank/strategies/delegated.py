"""A strategy that the engine's framework carries out with its own machinery."""

from ckptbench.rank.engines.base import InFlight, StepFolder
from ckptbench.rank.strategies.base import Strategy, StrategyInputs


class EngineStrategy(Strategy):
    def __init__(self, inputs: StrategyInputs) -> None:
        super().__init__(inputs)
        self.engine.prepare_write(self.state.arena, self.store)

    def start(self, folder: StepFolder) -> InFlight:
        return self.engine.start(self.state, folder)
