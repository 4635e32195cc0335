"""Show a run's progress: live lines on a terminal, plain lines in a log."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text

from ckptbench.analysis.figures.summary import rate_mb_s
from ckptbench.analysis.schema import Case, Load, Result, Save
from ckptbench.cli import console
from ckptbench.report import phrases
from ckptbench.report.document import printable
from ckptbench.report.figures import duration, rate
from ckptbench.runner.observer import Observer, Progress
from ckptbench.units import MB, format_size

# A log gets a line of progress only when it has been silent for this long.
_LOG_EVERY_S = 10
_ALWAYS_LOGGED = 200
_AWAITED = {
    "put": "the store to take and confirm what was sent",
    "write": "the file system to take it",
    "complete": "the server to complete the multipart upload",
    "compose": "the server to complete the multipart upload",
    "fsync": "fsync",
    "fsync-dir": "fsync",
    "syncfs": "fsync",
    "close": "the files to close",
}


class ProgressView(Observer):
    def __init__(self, on_result: Callable[[Result], None] = lambda _: None) -> None:
        self._on_result = on_result
        self._live: Live | None = None
        self._samples = self._done = self._cases = 0
        self._began_s = self._sampled_s = self._logged_s = 0.0
        self._latest = ""
        self._duration_s: float | None = None
        self.told: set[str] = set()
        """The errors that were shown as they happened."""

    def notice(self, message: str) -> None:
        self._above(lambda: console.note(message))

    def case_started(self, case: Case, number: int, count: int, samples: int) -> None:
        console.tell("", f"[{number}/{count}] {case.id}")
        self._samples, self._done, self._cases, self._latest = samples, 0, count, ""
        self._logged_s, self._duration_s = time.monotonic(), case.config.duration_s
        if samples and self._start_live():
            self.progressed(Progress("starting ranks"))

    @contextmanager
    def working(self) -> Iterator[None]:
        self._logged_s = time.monotonic()
        self._start_live()
        try:
            yield
        finally:
            self._stop_live()

    def _start_live(self) -> bool:
        screen = Console(stderr=True)
        if sys.stderr.isatty() and not screen.is_dumb_terminal:
            # It is drawn only when there is news, as drawing takes a core from the ranks.
            self._live = Live(
                console=screen,
                transient=True,
                auto_refresh=False,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            with suppress(OSError):
                self._live.start()
        return self._live is not None

    def _stop_live(self) -> None:
        if self._live:
            with suppress(OSError):
                self._live.stop()
            self._live = None

    def progressed(self, progress: Progress) -> None:
        if self._live:
            lines = _now(progress), self._so_far()
            text = Text(printable("\n".join(f"  {line}" for line in lines if line)))
            with suppress(OSError):
                self._live.update(text, refresh=True)
        elif time.monotonic() - self._logged_s > _LOG_EVERY_S and progress.phase:
            self.event(_now(progress))

    def event(self, message: str) -> None:
        self._logged_s = time.monotonic()
        self._above(lambda: console.tell("", f"  {message}"))

    def sampled(self, case: Case, sample: Save | Load | None) -> None:
        self._done, self._latest = self._done + 1, _latest(case, sample)
        self._sampled_s = time.monotonic()
        self._began_s = self._sampled_s if self._done == 1 else self._began_s
        is_flood = self._done > _ALWAYS_LOGGED and self._sampled_s - self._logged_s < _LOG_EVERY_S
        if not self._live and not is_flood:
            self.event(self._latest)

    def case_ended(self, case: Case) -> None:
        self._stop_live()
        if case.status == "ok" and self._cases > 1 and not case.is_of_users_files:
            console.tell("", f"  {phrases.answer(case)}", wrap=True)
        if case.status == "failed" and case.error and case.error not in self.told:
            self.told.add(case.error)
            console.error(f"{case.id}: {case.error}")

    def _so_far(self) -> str:
        if not self._done:
            return ""
        if self._duration_s:
            left_s = max(math.ceil(self._began_s + self._duration_s - time.monotonic()), 0)
            return f"{self._done:,} done, about {duration(left_s)} left; {self._latest}"
        text = f"{self._done:,} of {max(self._samples, self._done):,} done"
        if 1 < self._done < self._samples:
            each_s = (self._sampled_s - self._began_s) / (self._done - 1)
            text += f", about {duration(math.ceil(each_s * (self._samples - self._done)))} left"
        return f"{text}; {self._latest}"

    def _above(self, tell: Callable[[], None]) -> None:
        """Print a lasting line. The live lines come back with the next heartbeat."""
        if self._live:
            with suppress(OSError):
                self._live.update(Text(), refresh=True)
        tell()

    def result_so_far(self, result: Result) -> None:
        self._on_result(result)


def _now(progress: Progress) -> str:
    phase, done_bytes, due_bytes, bytes_per_s, slowest_rank, open_request = progress
    if due_bytes and done_bytes >= due_bytes:
        return f"{phase}: all {format_size(due_bytes)} has moved; {_waiting(phase, open_request)}"
    facts = []
    if due_bytes:
        facts.append(f"{format_size(done_bytes)} of {format_size(due_bytes)}")
    if bytes_per_s is not None:
        facts.append(f"{rate(bytes_per_s / MB)} MB/s")
    if bytes_per_s:
        facts.append(f"{duration(math.ceil((due_bytes - done_bytes) / bytes_per_s))} left")
    if slowest_rank is not None:
        facts.append(f"rank {slowest_rank} is slowest")
    return f"{phase}: {', '.join(facts)}" if facts else phase


def _waiting(phase: str, open_request: str) -> str:
    """Say what a save or a load still waits for, once its bytes have moved."""
    if open_request in _AWAITED:
        return f"waiting for {_AWAITED[open_request]}"
    return "waiting for the commit" if phase.startswith("saving") else "waiting for the engine"


def _latest(case: Case, sample: Save | Load | None) -> str:
    if isinstance(load := sample, Load):
        if not (load.verified or load.agree):
            return "the load went wrong" if case.is_of_users_files else f"load {load.step}: wrong"
        if load.agree:
            return f"the last rank was ready after {duration(load.load_s)}"
        speed = rate(rate_mb_s(case.payload_bytes, load.load_s))
        return f"load {load.step}: {duration(load.load_s)}, {speed} MB/s, verified"
    save = case.saves[-1]
    speed = rate(rate_mb_s(case.payload_bytes, save.durable_s))
    name = "warm-up" if save.warmup else "save"
    stall = "" if case.config.stalls_until_durable else f", stall {duration(save.stall_s)}"
    return f"{name} {save.step}: {duration(save.save_s)}, {speed} MB/s{stall}"
