"""A drill's times, all on the coordinator's clock, as the ranks' reports reach it."""

import time

from msgspec import Struct

from ckptbench import host
from ckptbench.analysis.schema import Drill, Fault


class Timeline(Struct, kw_only=True):
    clock: str = ""
    """Names the monotonic clock. A coordinator that restarts on another host has another."""
    broken: bool = False
    began_s: float | None = None
    fired_s: float | None = None
    failed_s: float | None = None
    ready_s: float | None = None
    step_seconds: dict[int, float] = {}
    """The length of each step that no fault has undone."""

    def resume_clock(self) -> None:
        if self.clock not in ("", host.boot_id()):
            self.broken, self.failed_s = True, None
        self.clock = host.boot_id()

    def fire(self) -> None:
        self.fired_s = time.monotonic()

    def fail(self, fault: Fault) -> None:
        self.failed_s, self.ready_s = time.monotonic(), None
        fault.detect_s = None if self.fired_s is None else self.failed_s - self.fired_s
        self.fired_s = None

    def ready(self, fault: Fault | None) -> None:
        if self.ready_s is None:
            self.ready_s = time.monotonic()
            if fault and self.failed_s is not None:
                fault.restart_s = self.ready_s - self.failed_s

    def train(self, drill: Drill, step: int) -> None:
        """Note that the state of `step` is loaded and verified, and that training goes on."""
        now_s = time.monotonic()
        if self.began_s is None:
            self.began_s, drill.first_step = now_s, step
        for fault in drill.faults:
            if fault.resumed_from_step is None:
                fault.resumed_from_step = step
                fault.steps_lost = max(drill.final_step, fault.step, step) - step
                if fault.restart_s is not None and self.failed_s is not None:
                    fault.recovery_s = (fault.detect_s or 0) + now_s - self.failed_s
        drill.final_step = step
        self.step_seconds = {
            kept: seconds for kept, seconds in self.step_seconds.items() if kept <= step
        }

    def end(self, drill: Drill) -> None:
        drill.useful_s = sum(self.step_seconds.values())
        if self.began_s is not None and not self.broken and drill.useful_s:
            drill.wall_s = time.monotonic() - self.began_s
            drill.goodput = min(drill.useful_s / drill.wall_s, 1.0)
