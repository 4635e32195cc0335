"""What a running benchmark tells whoever watches it. This one is silent."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ckptbench.analysis.schema import Case, Load, Result, Save


class Progress(NamedTuple):
    """What the ranks are doing. Bytes are those of the save or load in flight."""

    phase: str
    done_bytes: int = 0
    due_bytes: int = 0
    bytes_per_s: float | None = None
    slowest_rank: int | None = None
    open_request: str = ""
    """The kind of request that most ranks wait for, such as `put` or `fsync`."""


class Observer:
    def notice(self, message: str) -> None:
        return

    def case_started(self, case: Case, number: int, count: int, samples: int) -> None:
        return

    def working(self) -> AbstractContextManager[None]:
        """Enclose work that is no case, and that tells its progress."""
        return nullcontext()

    def sampled(self, case: Case, sample: Save | Load | None) -> None:
        return

    def progressed(self, progress: Progress) -> None:
        return

    def event(self, message: str) -> None:
        """Tell of a drill's fault or recovery."""

    def case_ended(self, case: Case) -> None:
        return

    def result_so_far(self, result: Result) -> None:
        """Hand the result over as the run goes, since a SIGKILL may come at any time."""
