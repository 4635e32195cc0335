"""`async` and `async-overlap`: a copy of the state in reused host memory, which a thread writes."""

from concurrent.futures import Future, ThreadPoolExecutor

from ckptbench.rank.engines.base import InFlight, StepFolder, WrittenFiles, done
from ckptbench.rank.strategies.base import Strategy, StrategyInputs


class ThreadStrategy(Strategy):
    """The trainer copies the state, and a thread writes the copy."""

    def __init__(self, inputs: StrategyInputs) -> None:
        super().__init__(inputs)
        self._snapshot = self.state.new_snapshot(self.engine.role.snapshot_bytes)
        self.engine.prepare_write(self._snapshot, self.store)
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="writer")
        self._writer.submit(self.store.backend.connect).result()

    def start(self, folder: StepFolder) -> InFlight:
        snapshot = self._copy()
        return InFlight(
            snapshot, self._writer.submit(self._write, snapshot, folder, self.state.step)
        )

    def _copy(self) -> Future[None]:
        self.state.arena.copy_to(self._snapshot)
        return done(None)

    def _write(self, snapshot: Future[None], folder: StepFolder, step: int) -> WrittenFiles:
        snapshot.result()
        return self.engine.write(self._snapshot, folder, step)


class OverlapStrategy(ThreadStrategy):
    """The thread makes the copy, during the next forward and backward pass."""

    def _copy(self) -> Future[None]:
        return self._writer.submit(self.state.arena.copy_to, self._snapshot)
