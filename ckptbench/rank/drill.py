"""A rank's life in one attempt of a drill: load what is there, then train and save to the end."""

import time
from typing import NoReturn

import msgspec

from ckptbench.errors import DataError
from ckptbench.launch.assignment import Assignment, Milestone, Preemption, RankReport, Stepped
from ckptbench.launch.link import Link
from ckptbench.rank.bench import Bench
from ckptbench.rank.engines.base import share_access
from ckptbench.rank.faults import Faults
from ckptbench.rank.loading import Loader
from ckptbench.rank.saving import OpenSave, Saver
from ckptbench.rank.trainer import Pace, Trainer


def main(link: Link, payload: bytes) -> None:
    assignment = msgspec.json.decode(payload, type=Assignment).rewritten(link.secrets.reveal)
    _Attempt(Bench(link, assignment)).run()


class _Attempt:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._config, self._state = bench, bench.config, bench.state
        self._faults = Faults(bench)
        self._saver = Saver(bench, self._faults.before_commit)
        self._trainer, self._loader = Trainer(bench), Loader(bench)
        self._save: OpenSave | None = None
        self._newest = max(bench.assignment.retained, default=None)

    def run(self) -> None:
        bench = self._bench
        self._reach("ready")
        self._resume()
        self._reach("training")
        for step in range(self._state.step + 1, (self._config.steps or 0) + 1):
            self._step(step)
        self._close_save()
        self._reach("trained")
        with bench.link.working("verifying the final state"):
            for _, shard, _ in self._state.wrong_tensors(self._state.step):
                raise DataError(f"the final {shard.name} is not that of a run with no fault")
        self._reach("verified")
        if self._newest is not None:
            bench.play_another_host()
            self._loader.load(self._newest)
        bench.link.beat_once()
        bench.group.leave()

    def _resume(self) -> None:
        bench, step = self._bench, self._bench.assignment.resume_step
        if step is None:
            with bench.link.working("making its data"):
                self._state.fill(0)
            return
        source = bench.connect(bench.assignment.source) if bench.assignment.source else None
        if not self._loader.load(step, source):
            bench.link.await_end()  # The coordinator stops the ranks, and picks another checkpoint.
        share_access(bench.store, bench.config)
        self._state.adopt(step)
        self._saver.committer.trim()

    def _step(self, step: int) -> None:
        bench, save = self._bench, self._save
        if self._faults.is_due(step, "step") and self._config.grace_s:
            self._faults.await_notice()
        elif self._faults.is_due(step, "step"):
            self._close_save()
            bench.group.barrier()
            self._faults.fire()
        bench.link.excuse(self._config.step_time_s)
        await_snapshot = save.await_snapshot if save and save.overlaps else lambda: None
        seconds = self._trainer.step(await_snapshot)
        start_s = time.monotonic()
        self._trainer.advance()
        seconds += time.monotonic() - start_s
        has_notice = self._faults.end_step()
        self._tell(Stepped(step, seconds))
        if has_notice:
            self._save_and_leave(step)
        if step % (self._config.save_every or 1) == 0:
            if self._save:
                self._save.make_room()
            self._close_save()
            self._save, self._newest = self._saver.start(), step
            if self._config.stalls_until_durable:
                self._close_save()

    def _save_and_leave(self, step: int) -> NoReturn:
        """Finish the save in flight, since frameworks cannot drop one, and then save this step."""
        self._tell(Preemption("agreed", step))
        self._close_save()
        self._tell(Preemption("saving", step))
        self._save = self._saver.start()
        self._save.committed.result()
        self._tell(Preemption("saved", step))
        self._close_save()
        self._bench.link.beat_once()
        self._tell(Preemption("done", step))
        self._bench.link.await_end()

    def _tell(self, report: RankReport) -> None:
        if self._bench.rank == 0:
            self._bench.link.report(report)

    def _close_save(self) -> None:
        save, self._save = self._save, None
        if save:
            save.close(Pace())

    def _reach(self, milestone: str) -> None:
        self._bench.group.barrier()
        self._tell(Milestone(milestone, self._saver.has_own_strategy))
