"""`async` and `async-overlap`: a copy of the state in reused host memory, which a thread writes."""

from concurrent.futures import Future, ThreadPoolExecutor

from ckptbench.engines.base import Files, InFlight, done
from ckptbench.strategies.base import Means, Strategy


class Threaded(Strategy):
    """The trainer makes the copy."""

    def __init__(self, means: Means) -> None:
        super().__init__(means)
        self._snapshot = self.state.new_snapshot()
        self.engine.prepare_write(self._snapshot)
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="writer")
        self._writer.submit(self.engine.store.backend.connect).result()

    def start(self, folder: str) -> InFlight:
        snapshot = self._copy()
        return InFlight(
            snapshot, self._writer.submit(self._write, snapshot, folder, self.state.step)
        )

    def _copy(self) -> Future[None]:
        self.state.arena.copy_to(self._snapshot)
        return done(None)

    def _write(self, snapshot: Future[None], folder: str, step: int) -> Files:
        snapshot.result()
        return self.engine.write(self._snapshot, folder, step)


class Overlapped(Threaded):
    """The thread makes the copy, during the next forward and backward pass."""

    def _copy(self) -> Future[None]:
        return self._writer.submit(self.state.arena.copy_to, self._snapshot)
