"""What a gate found. `gate --json` prints it."""

from typing import Literal

from msgspec import Struct

from ckptbench.analysis.comparison.identity import Difference
from ckptbench.analysis.schema import ComparedStep

Verdict = Literal["pass", "improved", "regression", "inconclusive", "incomparable", "failed"]
Against = Literal["history", "pinned", "budget", "run"]
WORK_CHANGED = "its work has changed"


class Check(Struct, kw_only=True):
    case: str
    label: str | None = None
    """Set where several results hold this case, and are checked apart."""
    metric: str | None = None
    """`None` for a check of the case as a whole."""
    against: Against
    verdict: Verdict
    compared: list[ComparedStep] = []
    """Of a drilled job that did not resume as the same run."""
    fails: bool = False
    """Whether this check fails the gate."""
    rule: Literal["t-test", "threshold", "total", "budget"] | None = None
    """Under `total` the figures are means, since a few slow samples hardly move a median."""
    baseline: float | None = None
    """In the metric's unit. For a budget, the limit."""
    candidate: float | None = None
    change: float | None = None
    """Of the figure itself: 0.2 is 20% more."""
    detectable: float | None = None
    """The smallest slowdown that would have failed."""
    p_value: float | None = None
    baseline_runs: int = 0
    candidate_runs: int = 0
    reason: str | None = None
    differences: list[Difference] = []
    """Why the case is incomparable."""

    @property
    def subject(self) -> str:
        return self.label or self.case


class Outcome(Struct, kw_only=True):
    verdict: Verdict
    exit_code: int
    checks: list[Check]
    differences: dict[str, list[Difference]] = {}
    """By case: what has changed since its newest baseline, and does not forbid comparing."""
    notes: list[str] = []
    started_history: bool = False
    accepted: str | None = None
    recorded: list[str] = []
