"""A preemption's account: what the ranks did with their notice, and what would have fitted."""

import math
import time

from ckptbench.analysis.figures.summary import median_or_none
from ckptbench.analysis.schema import Case, Drill, Fault
from ckptbench.launch.assignment import Preemption
from ckptbench.units import format_duration


class Grace:
    """The time from one notice to its deadline, on the coordinator's clock."""

    def __init__(self, step: int, grace_s: float) -> None:
        self._sent_s, self._grace_s = time.monotonic(), grace_s
        self.fault = Fault(step=step, kind="preempt", when="step")

    def hear(self, report: Preemption) -> None:
        fault, elapsed_s = self.fault, time.monotonic() - self._sent_s
        if report.name == "agreed":
            fault.agreed_s = elapsed_s
        elif report.name == "saving":
            fault.waited_s = elapsed_s - (fault.agreed_s or 0)
        elif report.name == "saved":
            fault.margin_s = max(self._grace_s - elapsed_s, 0.0)

    def ending(self) -> str | None:
        """Say how the notice ended the ranks, unless something else did."""
        span = format_duration(self._grace_s)
        if self.fault.margin_s is not None:
            return (
                f"preempted: saved with {format_duration(self.fault.margin_s)} of {span} to spare"
            )
        if time.monotonic() - self._sent_s >= self._grace_s:
            return f"preempted: killed after {span}, before the save had committed"
        return None


def settle(case: Case, drill: Drill) -> None:
    """Note whether each preemption's save committed, and the largest checkpoint that would have."""
    grace_s = case.config.grace_s or 0
    fits: list[float] = []
    save_s = median_or_none(save.save_s for save in case.saves)
    for fault in drill.faults:
        if fault.kind != "preempt" or not fault.left:
            continue
        fault.saved_in_time = fault.step in fault.left.committed_steps
        if fault.agreed_s is None:  # The step alone outlasted the notice.
            fits.append(0.0)
            continue
        left_s = grace_s - fault.agreed_s
        if not fault.saved_in_time and save_s:
            waited_s = left_s if fault.waited_s is None else fault.waited_s
            estimated_margin_s = left_s - waited_s - save_s
            fault.margin_s = estimated_margin_s if estimated_margin_s < 0 else None
        if fault.margin_s is not None and left_s > fault.margin_s:
            fits.append(case.payload_bytes * max(left_s, 0) / (left_s - fault.margin_s))
        elif fault.saved_in_time:
            fits.append(case.payload_bytes)
        else:  # It did not fit, and nothing tells by how much.
            fits.append(math.nan)
    all_are_known = bool(fits) and not any(map(math.isnan, fits))
    drill.largest_fit_bytes = int(min(fits)) if all_are_known else None
