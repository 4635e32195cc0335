"""A drill's faults. They are real: the rank raises, or is killed or stopped with its writers."""

import os
import signal
import threading
import time
from typing import NoReturn

from ckptbench.checkpoints.steps import step_folder
from ckptbench.errors import RankError
from ckptbench.launch.assignment import Firing
from ckptbench.rank.bench import Bench
from ckptbench.rank.engines.group import RankGroup
from ckptbench.specs.drill import DrillOptions
from ckptbench.transfer.injector import PAUSED


class Faults:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._options: DrillOptions = bench.config
        self._ours = bench.rank == self._options.crash_rank and not self._options.grace_s
        self._has_notice = False
        if self._options.grace_s:
            signal.signal(signal.SIGTERM, self._take_notice)
        if self._ours and self._options.when == "mid-save" and bench.assignment.crash_at:
            threading.Thread(target=self._await_pause, daemon=True).start()

    def is_due(self, step: int, when: str) -> bool:
        return step == self._bench.assignment.crash_at and when == self._options.when

    def await_notice(self) -> None:
        """Have the coordinator send SIGTERM. It comes as this step begins, the worst case."""
        self._bench.group.barrier()
        if self._bench.rank == 0:
            self._bench.link.report(Firing())
        while not self._has_notice:
            time.sleep(0.001)

    def end_step(self) -> bool:
        """Meet, as the exchange of gradients would. Returns whether any rank has had notice."""
        if self._options.grace_s:
            return self._bench.group.any(self._has_notice)
        self._bench.group.barrier()
        return False

    def fire(self) -> None:
        if self._ours:
            self._crash()

    def before_commit(self, step: int, group: RankGroup) -> None:
        """Fire a fault that is due before the commit, or a mid-save one that found no write."""
        if self.is_due(step, "before-commit"):
            group.barrier()
        if self.is_due(step, "before-commit") or self.is_due(step, "mid-save"):
            self.fire()

    def _take_notice(self, *_: object) -> None:
        self._has_notice = True

    def _await_pause(self) -> None:
        while not self._is_in_mid_save():
            time.sleep(0.01)
        try:
            self._crash()
        except RankError as error:
            self._bench.link.fail(error)

    def _is_in_mid_save(self) -> bool:
        """Tell whether the save has begun: ours pauses, and an engine's own shows on storage."""
        bench, step = self._bench, self._bench.assignment.crash_at or 0
        if bench.config.engine_spec.owns_io and bench.state.step >= step:
            sizes = bench.store.backend.unmetered().listing(step_folder(step))
            return any(sizes.values())
        return any(op == PAUSED for op, _ in bench.link.meter.in_flight.copy().values())

    def _crash(self) -> NoReturn:
        self._bench.link.report(Firing())
        if self._options.fault != "exception":
            os.killpg(0, signal.SIGKILL if self._options.fault == "kill" else signal.SIGSTOP)
            threading.Event().wait()  # The signal may reach this thread only a moment later.
        raise RankError(f"the drill raised an exception in step {self._bench.assignment.crash_at}")
