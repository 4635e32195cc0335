"""`async`: the trainer copies its state into reused host memory, and a thread writes the copy."""

from concurrent.futures import ThreadPoolExecutor

from ckptbench.engines.base import Engine
from ckptbench.strategies.base import InFlight, Strategy, done


class Threaded(Strategy):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._snapshot = engine.state.new_snapshot()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="writer")
        self._writer.submit(engine.store.backend.connect).result()

    def start(self, folder: str) -> InFlight:
        self.engine.state.arena.copy_to(self._snapshot)
        return InFlight(done(None), self._writer.submit(self.engine.write, self._snapshot, folder))
