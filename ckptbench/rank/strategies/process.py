"""`async-process`: a snapshot in shared memory, which a long-lived process writes."""

from concurrent.futures import ThreadPoolExecutor

from ckptbench.rank.engines.base import InFlight, StepFolder, WrittenFiles, done
from ckptbench.rank.strategies.base import Strategy, StrategyInputs
from ckptbench.transfer.remotemeter import RemoteMeter


class ProcessStrategy(Strategy):
    def __init__(self, inputs: StrategyInputs) -> None:
        super().__init__(inputs)
        assert inputs.writer
        self._writer = inputs.writer
        self._remote = RemoteMeter(self._writer.meter_line, self.store.meter)
        self._snapshot = self.state.new_snapshot(
            self.engine.role.snapshot_bytes, self._writer.memory_fd
        )
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="writer")
        self._threads.submit(self._ask).result()

    def reconnect(self) -> None:
        super().reconnect()
        self._ask()

    def start(self, folder: StepFolder) -> InFlight:
        self.state.arena.copy_to(self._snapshot)
        return InFlight(done(None), self._threads.submit(self._ask, folder.key, self.state.step))

    def _ask(self, *order: object) -> WrittenFiles:
        answer = self._threads.submit(self._writer.ask, *order)
        self._remote.follow(answer)
        files: WrittenFiles = answer.result()
        return files
