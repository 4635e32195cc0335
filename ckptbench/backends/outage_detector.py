"""Notice an outage of the store behind a client that retries by itself, and so hides it."""

import threading
import time
from contextlib import suppress

from ckptbench.backends.activity import IDLE_BYTES_PER_S, socket_bytes
from ckptbench.backends.base import Backend
from ckptbench.errors import StorageError

_LOOK_EVERY_S = 1.0


def detect_outages(backend: Backend, closed: threading.Event) -> None:
    """Whenever a request is open and nothing moves, see how long a small one goes unanswered."""
    moved = None
    while not closed.wait(_LOOK_EVERY_S):
        if not backend.meter.in_flight:
            moved = None
            continue
        before, moved = moved, socket_bytes()
        if before is not None and abs(moved - before) < IDLE_BYTES_PER_S * _LOOK_EVERY_S:
            _time_a_question(backend)


def _time_a_question(backend: Backend) -> None:
    twin, since_s = backend.unmetered(), time.monotonic() - _LOOK_EVERY_S

    def ask() -> None:
        with suppress(StorageError):
            twin.exists(".probe")

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_LOOK_EVERY_S)
    while asking.is_alive() and not twin.meter.take().throttled_s:
        backend.meter.outage.note(since_s)
        asking.join(_LOOK_EVERY_S)
