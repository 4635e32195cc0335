"""Bring a writer process's requests and progress to its rank's meter."""

import os
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from ckptbench.backends.meter import Meter
from ckptbench.errors import RankError, cause_of_death

T = TypeVar("T")

_POLL_S = 0.2
_DYING_S = 2.0


def writer_died(status: int | None = None) -> RankError:
    """Make the error, with the writer's exit status if whoever has reaped it passes that on."""
    status = _status_of_a_dead_child() if status is None else status
    cause = "" if status is None else f": {cause_of_death(status)}"
    return RankError(f"its writer process died{cause}")


def _status_of_a_dead_child() -> int | None:
    """Look without reaping it. Its pipes close a moment before it has a status."""
    deadline_s = time.monotonic() + _DYING_S
    with suppress(ChildProcessError):
        while time.monotonic() < deadline_s:
            if dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return dead.si_status if dead.si_code == os.CLD_EXITED else -dead.si_status
            time.sleep(_DYING_S / 100)
    return None


def serve_meter(line: Connection, meter: Meter) -> None:
    """Answer the rank from its writer, which ends with it and so finishes no dead save."""

    def serve() -> None:
        with suppress(EOFError, OSError):
            line.send(os.getpid())
            while True:
                tally = meter.take() if line.recv() else None
                failing_s = meter.outage.take_s()
                line.send((meter.ticks, meter.in_flight.copy(), meter.moved(), failing_s, tally))
        os._exit(1)

    threading.Thread(target=serve, name="meter", daemon=True).start()


class RemoteMeter:
    """In the rank."""

    def __init__(self, line: Connection, meter: Meter) -> None:
        self._line, self._meter = line, meter
        self._ticks = 0
        self._requests: dict[int, tuple[str, str]] = {}
        try:
            meter.helpers.append(line.recv())
        except (EOFError, OSError):
            raise writer_died() from None

    def follow(self, work: Future[Any]) -> None:
        """Pass on the writer's progress until the work has ended, and then its requests."""
        while not wait([work], _POLL_S).done:
            self._ask(take=False)
        self._ask(take=True)

    def _ask(self, *, take: bool) -> None:
        try:
            self._line.send(take)
            ticks, in_flight, self._meter.elsewhere, failing_s, tally = self._line.recv()
        except (EOFError, OSError):
            raise writer_died() from None
        if failing_s:
            self._meter.outage.note(time.monotonic() - failing_s)
        if ticks != self._ticks:
            self._ticks = ticks
            self._meter.tick()
        for thread in self._requests:
            del self._meter.in_flight[thread]
        self._requests = {-thread: request for thread, request in in_flight.items()}
        self._meter.in_flight.update(self._requests)
        if tally:
            self._meter.add(tally)
