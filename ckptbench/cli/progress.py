"""Show a run's progress: a live bar on a terminal, plain lines in a log."""

import sys
from collections.abc import Callable
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ckptbench.analysis.schema import Case, Load, Result, Save
from ckptbench.analysis.summary import rate_mb_s
from ckptbench.cli import console
from ckptbench.control.observer import Observer
from ckptbench.report.document import printable
from ckptbench.report.figures import duration, rate


class ProgressView(Observer):
    def __init__(self, on_result: Callable[[Result], None] = lambda _: None) -> None:
        self._on_result = on_result
        self._bar: Progress | None = None
        self.told: set[str] = set()
        """The errors that were shown as they happened."""

    def notice(self, message: str) -> None:
        console.note(message)

    def case_started(self, case: Case, number: int, count: int, samples: int) -> None:
        console.tell("", f"[{number}/{count}] {case.id}")
        screen = Console(stderr=True)
        if samples and sys.stderr.isatty() and not screen.is_dumb_terminal:
            self._bar = Progress(
                BarColumn(12),
                MofNCompleteColumn(),
                TimeElapsedColumn(),
                TextColumn("{task.description}", markup=False),
                console=screen,
                transient=True,
                refresh_per_second=2,  # Drawing takes a core from the ranks.
            )
            self._bar.add_task("starting ranks", total=samples)
            with suppress(OSError):
                self._bar.start()

    def event(self, message: str) -> None:
        console.tell("", f"  {message}")

    def sampled(self, case: Case, sample: Save | Load | None) -> None:
        if self._bar:
            self._bar.update(
                self._bar.task_ids[0], advance=1, description=printable(_latest(case, sample))
            )
        else:
            console.tell("", f"  {_latest(case, sample)}")

    def case_ended(self, case: Case) -> None:
        if self._bar:
            with suppress(OSError):
                self._bar.stop()
            self._bar = None
        if case.status == "failed" and case.error and case.error not in self.told:
            self.told.add(case.error)
            console.error(f"{case.id}: {case.error}")

    def result_so_far(self, result: Result) -> None:
        self._on_result(result)


def _latest(case: Case, sample: Save | Load | None) -> str:
    if isinstance(load := sample, Load):
        if not load.verified:
            return f"load {load.step}: wrong"
        speed = rate(rate_mb_s(case.payload_bytes, load.load_s))
        return f"load {load.step}: {duration(load.load_s)}, {speed} MB/s, verified"
    save = case.saves[-1]
    speed = rate(rate_mb_s(case.payload_bytes, save.save_s))
    name = "warm-up" if save.warmup else "save"
    return (
        f"{name} {save.step}: {duration(save.save_s)}, {speed} MB/s, stall {duration(save.stall_s)}"
    )
