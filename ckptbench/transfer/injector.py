"""Carry out `--inject`, in whichever process moves a rank's payload."""

import re
import threading
import time
from collections.abc import Iterable

from ckptbench.analysis.figures.latency import WRITE_OPS
from ckptbench.backends.meter import Meter
from ckptbench.errors import StorageError
from ckptbench.options.injection import Injection

PAUSED = "pause"

_STEP = re.compile(r"step-(\d+)/")


class Injector:
    def __init__(self, meter: Meter, injections: list[Injection]) -> None:
        self._meter, self._injections = meter, injections
        self._lock = threading.Lock()
        self._free_s = 0.0
        self._first = threading.Semaphore()
        meter.before_transfer, meter.after_request = self._before, self._after

    def _before(self, key: str, writing: bool, size_bytes: int) -> None:
        step = _step_of(key)
        for injection in self._injections:
            if injection.bytes_per_s and step >= injection.step:
                self._pace(size_bytes / injection.bytes_per_s)
            elif writing and step == injection.step and injection.kind == "error":
                raise StorageError(f"cannot write {key}: an error was injected")
            elif writing and step == injection.step and injection.kind == PAUSED:
                self._first.acquire()  # One transfer passes, and the others wait for ever.

    def _after(self, op: str, key: str) -> None:
        if op in WRITE_OPS and any(
            i.kind == PAUSED and i.step == _step_of(key) for i in self._injections
        ):
            self._meter.in_flight[threading.get_ident()] = PAUSED, key
            threading.Event().wait()

    def _pace(self, seconds: float) -> None:
        with self._lock:
            due_s = self._free_s = max(self._free_s, time.monotonic()) + seconds
        while (left_s := due_s - time.monotonic()) > 0:
            time.sleep(min(left_s, 0.2))
            self._meter.tick()


def arm(meter: Meter, injections: Iterable[Injection], rank: int) -> None:
    if own := [injection for injection in injections if injection.rank == rank]:
        Injector(meter, own)


def _step_of(key: str) -> int:
    match = _STEP.search(key)
    return int(match[1]) if match else -1
