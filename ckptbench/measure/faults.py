"""A drill's faults. They are real: the rank raises, or is killed or stopped with its writers."""

import os
import signal
import threading
import time
from typing import NoReturn

from ckptbench.backends.injector import PAUSED
from ckptbench.errors import RankError
from ckptbench.measure.bench import Bench
from ckptbench.measure.group import Group
from ckptbench.measure.job import Firing


class Faults:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._config = bench, bench.config
        self._ours = bench.rank == self._config.crash_rank
        if self._ours and self._config.when == "mid-save" and bench.job.crash_at:
            threading.Thread(target=self._await_pause, daemon=True).start()

    def is_due(self, step: int, when: str) -> bool:
        return step == self._bench.job.crash_at and when == self._config.when

    def fire(self) -> None:
        if self._ours:
            self._crash()

    def before_commit(self, step: int, group: Group) -> None:
        """A rank with nothing to write has no mid-save, and fails here."""
        if self.is_due(step, "before-commit"):
            group.barrier()
        if self.is_due(step, "before-commit") or self.is_due(step, "mid-save"):
            self.fire()

    def _await_pause(self) -> None:
        requests = self._bench.link.meter.in_flight
        while all(op != PAUSED for op, _ in requests.copy().values()):
            time.sleep(0.01)
        try:
            self._crash()
        except RankError as error:
            self._bench.link.fail(error)

    def _crash(self) -> NoReturn:
        self._bench.link.report(Firing())
        if self._config.fault != "exception":
            os.killpg(0, signal.SIGKILL if self._config.fault == "kill" else signal.SIGSTOP)
            threading.Event().wait()  # The signal may reach this thread only a moment later.
        raise RankError(f"the drill raised an exception in step {self._bench.job.crash_at}")
