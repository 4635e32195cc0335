"""The trainer's side of a save, and its clocks."""

import pkgutil
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import UTC, datetime
from typing import Any

from msgspec import structs

from ckptbench.analysis.figures.summary import median_or_none
from ckptbench.analysis.schema import RankSave, Save
from ckptbench.rank.bench import Bench
from ckptbench.rank.commit import BeforeCommit, Committed, Committer
from ckptbench.rank.idleclock import IdleClock
from ckptbench.rank.strategies.base import Strategy, StrategyInputs
from ckptbench.rank.strategies.delegated import EngineStrategy
from ckptbench.rank.trainer import Pace

_TRIAL_STEP = 0  # No run commits this step, so whatever a crash leaves of it counts as torn.


class Saver:
    def __init__(self, bench: Bench, before_commit: BeforeCommit | None = None) -> None:
        self.bench = bench
        self.has_own_strategy = bench.config.delegates and self._ask_engine()
        inputs = StrategyInputs(
            bench.engine,
            bench.state,
            bench.store,
            bench.group,
            bench.writer,
            bench.assignment.scratch,
        )
        ours: type[Strategy] = pkgutil.resolve_name(bench.config.strategy_spec.entry)
        strategy_class = EngineStrategy if self.has_own_strategy else ours
        with bench.link.starting("preparing to save"):
            self.strategy = strategy_class(inputs)
        self.committer = Committer(bench, self.strategy, before_commit)

    def start(self) -> "OpenSave":
        """Begin a save. Returns when the trainer may go on."""
        return OpenSave(self)

    def _ask_engine(self) -> bool:
        """Find out whether the engine saves in the background by itself."""
        bench = self.bench
        if bench.assignment.has_own_strategy is not None:
            return bench.assignment.has_own_strategy
        with bench.link.working("making a trial save"):
            has_own = bench.group.any(
                bench.engine.has_own_strategy(bench.state, bench.folder(_TRIAL_STEP))
            )
            if bench.rank == 0 and bench.config.engine_spec.is_opaque:
                bench.checkpoints.remove(_TRIAL_STEP)
        bench.group.barrier()
        return has_own


class OpenSave:
    """One save, from the trainer's request until its figures are reported."""

    def __init__(self, saver: Saver) -> None:
        bench = self._bench = saver.bench
        strategy = self._strategy = saver.strategy
        spec = bench.config.strategy_spec
        self.step, self.overlaps = bench.state.step, spec.overlaps
        self._trainer_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._trainer_cpu_s: float | None = None
        self.snapshot_wait_s = self._backpressure_s = 0.0
        self._snapshot_s: float | None = 0.0 if spec.blocks else None
        bench.group.barrier()  # Rank 0 may take long over an old checkpoint's deletion.
        with bench.link.working("connecting"):
            strategy.reconnect()
        bench.link.meter.take()
        self._idle = IdleClock(bench.store)
        bench.link.expect(0 if bench.config.engine_spec.owns_io else bench.engine.saved_bytes)
        self._start_cpu_s = bench.cpu_s()
        self._start_s = bench.group.clock()
        self._started_at = datetime.now(UTC)
        with bench.link.working(f"saving step {self.step}"):
            self._flight = strategy.start(bench.folder(self.step))
            self._flight.snapshot.add_done_callback(self._snapshot_done)
            self.committed = saver.committer.commit(self.step, self._flight.written, self._cpu_s)
        if bench.config.stalls_until_durable:
            self.committed.result()
        self._stall_s = time.monotonic() - self._start_s
        self._trainer_cpu_s = time.clock_gettime(self._trainer_clock)
        self._tidied = saver.committer.tidy(self.committed)
        assert self.overlaps or self._flight.snapshot.done()

    def await_snapshot(self) -> None:
        """Wait for the snapshot, since the optimizer is about to change the state."""
        start_s = time.monotonic()
        with self._bench.link.working(f"copying step {self.step}"):
            self._flight.snapshot.result()
        self.snapshot_wait_s += time.monotonic() - start_s

    def make_room(self) -> None:
        """Wait for this save before the next one starts. That wait is back-pressure."""
        # A job that does not sync waits for its own writing alone, and not for our sync.
        awaited: Future[Any] = self.committed if self._bench.config.syncs else self._flight.written
        if not awaited.done():
            start_s = time.monotonic()
            wait([awaited, self.committed], return_when=FIRST_COMPLETED)
            self._backpressure_s = time.monotonic() - start_s

    def close(self, pace: Pace) -> None:
        """Wait, untimed, for all that is left, and report."""
        bench, done = self._bench, self.committed.result()
        tally, retention_s = self._tidied.result()
        with bench.link.working(f"tidying up after step {self.step}"):
            self._strategy.tidy(bench.folder(self.step))
        own = RankSave(
            rank=bench.rank,
            start_s=self._start_s - bench.origin_s,
            done_s=done.written_s - self._start_s,
            payload_bytes=bench.engine.saved_bytes,
            data_s=bench.engine.take_data_s(),
            cpu_s=done.cpu_s,
            idle_cores=self._idle.cores,
            requests=tally.count,
            retries=tally.retries,
            throttled_s=tally.throttled_s,
            stall_s=self._stall_s + self.snapshot_wait_s + self._backpressure_s,
            snapshot_s=self._snapshot_s or 0.0,
            backpressure_s=self._backpressure_s,
            stored_bytes=sum(done.own.files.values()),
            sync_s=done.own.sync_s,
            unsynced_bytes=done.own.unsynced_bytes,
            **pace._asdict(),
        )
        if collected := bench.collect("save", own, tally):
            ranks, sample = collected
            save = self._over_ranks(ranks, done, retention_s)
            files = done.manifest and len(done.manifest.files)
            bench.link.report(structs.replace(sample, save=save, files=files))

    def _over_ranks(
        self, ranks: list[RankSave], done: Committed, retention_s: float | None
    ) -> Save:
        config = self._bench.config
        save = Save(
            step=self.step,
            started_at=self._started_at,
            throttled_s=max(rank.throttled_s for rank in ranks),
            warmup=self._bench.assignment.is_warmup(self.step),
            stall_s=max(rank.stall_s for rank in ranks),
            save_s=done.committed_s - self._start_s,
            commit_s=done.committed_s - done.gathered_s,
            retention_s=retention_s,
            stored_bytes=sum(rank.stored_bytes for rank in ranks),
            step_s=median_or_none(rank.step_s for rank in ranks),
            busy_step_s=median_or_none(rank.busy_step_s for rank in ranks),
            ranks=ranks,
        )
        syncs = [rank.sync_s for rank in ranks if rank.sync_s is not None]
        unsynced = [rank.unsynced_bytes for rank in ranks if rank.unsynced_bytes is not None]
        save.sync_s = max(syncs, default=None)
        save.unsynced_bytes = sum(unsynced) if len(unsynced) == len(ranks) else None
        if save.step_s is not None:
            save.lost_s = max(rank.stall_s + (rank.slowdown_s or 0) for rank in ranks)
        if config.strategy_spec.stages:
            save.stage_s = max(rank.snapshot_s for rank in ranks)
            save.upload_s = max(rank.done_s - rank.snapshot_s for rank in ranks)
        return save

    def _snapshot_done(self, _: object) -> None:
        if self._snapshot_s is None:
            self._snapshot_s = time.monotonic() - self._start_s

    def _cpu_s(self) -> float:
        """Measure the save's CPU time: the rank's and its writers', less the trainer's own."""
        self._idle.stop()
        went_on_s = self._trainer_cpu_s
        trainer_s = (
            0.0 if went_on_s is None else time.clock_gettime(self._trainer_clock) - went_on_s
        )
        return max(self._bench.cpu_s() - self._start_cpu_s - trainer_s, 0.0)
