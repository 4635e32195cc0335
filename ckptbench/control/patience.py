"""Keep the leader's own storage calls from hanging, as they would on a dead mount."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from ckptbench.backends.store import Store
from ckptbench.errors import StorageError
from ckptbench.units import format_duration

T = TypeVar("T")


def patiently(store: Store, call: Callable[[], T]) -> T:
    """Give up on a call once its store has made no progress for the hang timeout."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    timeout_s = store.backend.config.hang_timeout_s
    ticks, moved_s = store.meter.ticks, time.monotonic()
    while not wait([future], 0.1).done:
        if store.meter.ticks != ticks:
            ticks, moved_s = store.meter.ticks, time.monotonic()
        elif time.monotonic() - moved_s > timeout_s:
            span = format_duration(timeout_s)
            raise StorageError(f"{store.backend.url('')} gave no answer for {span}")
    return future.result()
