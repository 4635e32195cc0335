"""The trainer's side of a save, and its clocks."""

import threading
import time

from msgspec import structs

from ckptbench.analysis.schema import RankSave, Save
from ckptbench.measure.bench import Bench
from ckptbench.measure.commit import Committer
from ckptbench.planning.image import payload_bytes
from ckptbench.strategies.base import Strategy


class OpenSave:
    """One save, from the trainer's request until its figures are reported."""

    def __init__(self, bench: Bench, strategy: Strategy, committer: Committer) -> None:
        """Returns when the trainer may go on."""
        self._bench, self._step = bench, bench.state.step
        self._trainer_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._trainer_cpu_s: float | None = None
        self._backpressure_s = 0.0
        bench.link.meter.take()
        self._start_s = bench.group.clock()
        self._start_cpu_s = time.process_time()
        with bench.link.working(f"saving step {self._step}"):
            flight = strategy.start(bench.checkpoints.folder(self._step))
            self.committed = committer.commit(self._step, flight.written, self._cpu_s)
            flight.snapshot.result()
        if strategy.waits_for_commit:
            self.committed.result()
        self._stall_s = time.monotonic() - self._start_s
        self._snapshot_s = 0.0 if strategy.waits_for_commit else self._stall_s
        self._trainer_cpu_s = time.clock_gettime(self._trainer_clock)
        self._tidied = committer.tidy(self.committed)

    def make_room(self) -> None:
        """The trainer asks for the next save, and waits for this one: back-pressure."""
        if not self.committed.done():
            start_s = time.monotonic()
            self.committed.result()
            self._backpressure_s = time.monotonic() - start_s

    def close(self) -> None:
        """Wait, untimed, for all that is left, and report."""
        bench, done = self._bench, self.committed.result()
        retention_s = self._tidied.result()
        own = RankSave(
            rank=bench.rank,
            start_s=self._start_s - bench.origin_s,
            done_s=done.written_s - self._start_s,
            payload_bytes=payload_bytes(bench.state.layout.written),
            cpu_s=done.cpu_s,
            requests=done.tally.count,
            retries=done.tally.retries,
            stall_s=self._stall_s + self._backpressure_s,
            snapshot_s=self._snapshot_s,
            backpressure_s=self._backpressure_s,
            stored_bytes=sum(done.files.values()),
        )
        if collected := bench.collect("save", own, done.tally):
            ranks, sample = collected
            save = Save(
                step=self._step,
                warmup=self._step <= bench.config.warmup,
                stall_s=max(rank.stall_s for rank in ranks),
                save_s=done.committed_s - self._start_s,
                commit_s=done.committed_s - done.gathered_s,
                retention_s=retention_s,
                stored_bytes=sum(rank.stored_bytes for rank in ranks),
                ranks=ranks,
            )
            bench.link.report(structs.replace(sample, save=save))

    def _cpu_s(self) -> float:
        """Of the whole process since the start, less what the trainer has used since it went on."""
        went_on_s = self._trainer_cpu_s
        trainer_s = (
            0.0 if went_on_s is None else time.clock_gettime(self._trainer_clock) - went_on_s
        )
        return max(time.process_time() - self._start_cpu_s - trainer_s, 0.0)
