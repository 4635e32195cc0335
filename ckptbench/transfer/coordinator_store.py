"""The coordinator's own use of storage, which gives up early and never hangs on a dead mount."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from ckptbench import stopping
from ckptbench.errors import RejectedError, StorageError, UsageError
from ckptbench.planning.targets import Target
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.transfer.store import OpenStore, open_store
from ckptbench.units import format_duration

T = TypeVar("T")
# The coordinator's requests are not measured, and a user is waiting to hear what is wrong.
_FIRST_ATTEMPTS = 4
# Enough to outlast GCS's and R2's limit of one change to an object each second.
_LAST_ATTEMPTS = 6


def coordinator_store(
    target: Target, config: TransferSettings, client: str | None = None
) -> OpenStore:
    """Open a target, by default through its kind's SDK, whichever client the ranks measure."""
    store = open_store(target, replace(config, client=client))
    store.backend.failures = _FIRST_ATTEMPTS
    return store


def be_patient(store: OpenStore, *, wanted: bool = True) -> None:
    """Have a store that is known to work ride an outage out, as the ranks do, or stop that."""
    store.backend.failures = sys.maxsize if wanted else _LAST_ATTEMPTS


@contextmanager
def refusing(target: Target) -> Iterator[None]:
    """Report a store's "no" as a fault in the user's set-up, which it is before the start."""
    try:
        yield
    except RejectedError as error:
        raise UsageError(f"{target.shown} cannot be used: {error.reason or error}") from error


def unless_stalled(
    store: OpenStore,
    call: Callable[[], T],
    deadline_s: float = math.inf,
    on_failing: Callable[[float], None] | None = None,
    on_wait: Callable[[], None] = lambda: None,
) -> T:
    """Give up on a call once its store has made no progress for the hang timeout.

    `deadline_s`, on the monotonic clock, ends the wait in any case. `on_failing` hears for how
    long its requests have been failing. `on_wait` is called ten times a second.
    """
    store.meter.outage.take_s()  # What failed before this call is over.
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
        on_wait()
        if on_failing:
            on_failing(store.meter.outage.take_s())
        if stopping.is_overdue():
            raise StorageError("the command was told to stop")
        if time.monotonic() > deadline_s:
            raise StorageError("the time limit has passed")
        if store.meter.ticks != ticks:
            ticks, moved_s = store.meter.ticks, time.monotonic()
        elif time.monotonic() - moved_s > timeout_s:
            span = format_duration(timeout_s)
            raise StorageError(f"{store.backend.url('')} gave no answer for {span}")
    return future.result()
