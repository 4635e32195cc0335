"""What a running benchmark tells whoever watches it. This one is silent."""

from ckptbench.analysis.schema import Case, Load, Result, Save


class Observer:
    def notice(self, message: str) -> None:
        return

    def case_started(self, case: Case, number: int, count: int, samples: int) -> None:
        return

    def sampled(self, case: Case, sample: Save | Load | None) -> None:
        return

    def event(self, message: str) -> None:
        """Tell of a drill's fault or recovery."""

    def case_ended(self, case: Case) -> None:
        return

    def result_so_far(self, result: Result) -> None:
        """Hand the result over before a clean-up, which a scheduler's SIGKILL may cut short."""
