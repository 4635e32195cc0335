"""Decide, after each failure of a request, whether to wait and try again or to give up."""

import random
import time
from collections.abc import Callable
from typing import Protocol

from ckptbench.backends.meter import Meter
from ckptbench.errors import (
    StorageError,
    ThrottledError,
    TransientError,
    UnavailableError,
    UnreachableError,
)
from ckptbench.redaction import redact
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.units import format_duration

_FIRST_PAUSE_S = 0.05
# A busy store needs to be left alone. After an outage, a long pause would only add to the figures.
_LONGEST_PAUSE_WHEN_BUSY_S = 8.0
_LONGEST_PAUSE_IN_AN_OUTAGE_S = 1.0


class Requester(Protocol):
    """What a retry needs of a backend."""

    config: TransferSettings
    meter: Meter
    attempts: int
    failures: int

    @property
    def timeouts_s(self) -> tuple[float, float]: ...

    def classify(self, error: Exception) -> StorageError | None: ...

    def url(self, key: str) -> str: ...


class Retry:
    """The failures of one request. It ends that request itself, so no rank is taken for hung."""

    def __init__(self, backend: Requester, op: str, key: str) -> None:
        self._backend, self._op, self._key = backend, op, key
        self._failing_since_s: float | None = None
        self._attempts = self._failures = 0

    def pause_or_raise(self, error: Exception, start_s: float, size_bytes: int) -> None:
        """Handle the error of the attempt that began at `start_s`."""
        backend, timeout_s = self._backend, self._backend.config.hang_timeout_s
        failure = error if isinstance(error, StorageError) else backend.classify(error)
        if failure is None:
            raise error
        is_busy = isinstance(failure, ThrottledError)
        since_s = self._failing_since_s = self._failing_since_s or self._onset_s(failure, start_s)
        waited_s = time.monotonic() - since_s
        self._attempts += 1
        self._failures += not is_busy
        if (
            not isinstance(failure, TransientError)
            or self._attempts >= backend.attempts
            or self._failures >= backend.failures
            or waited_s >= timeout_s
        ):
            raise self._final(failure, waited_s) from error

        backend.meter.record_retry(self._op, size_bytes)
        longest_s = _LONGEST_PAUSE_WHEN_BUSY_S if is_busy else _LONGEST_PAUSE_IN_AN_OUTAGE_S
        pause_s = min(_FIRST_PAUSE_S * 2 ** min(self._attempts, 16), longest_s, timeout_s / 4)
        pause_s *= random.uniform(0.5, 1)
        if is_busy:
            backend.meter.record_throttle(start_s, time.monotonic() + pause_s)
        if not is_busy or isinstance(failure, UnavailableError):
            backend.meter.outage.note(since_s)
        time.sleep(pause_s)

    def _onset_s(self, failure: StorageError, start_s: float) -> float:
        """Find when the store began to fail: now, or when the silence began that has timed out."""
        now_s = time.monotonic()
        timed_out = [seconds for seconds in self._backend.timeouts_s if seconds <= now_s - start_s]
        if isinstance(failure, UnreachableError) and timed_out:
            return now_s - max(timed_out)
        return now_s

    def _final(self, failure: StorageError, waited_s: float) -> StorageError:
        reason = failure.reason or redact(str(failure))
        span = ""
        if waited_s >= self._backend.config.hang_timeout_s:
            span = f" for {format_duration(waited_s)} (--hang-timeout)"
        if isinstance(failure, UnreachableError) and not failure.reason:
            reason = f"the store is down, or out of reach{span}: {reason}"
        elif isinstance(failure, ThrottledError) and span:
            reason = f"the store stayed busy{span}: {reason}"
        elif isinstance(failure, TransientError) and span:
            reason = f"the store kept failing{span}: {reason}"
        tries = f" ({self._attempts} attempts)" if self._attempts > 1 else ""
        message = f"cannot {self._op} {self._backend.url(self._key)}: {reason}{tries}"
        final = type(failure)(redact(message))
        final.reason, final.status = reason, failure.status
        return final


def persist(backend: Requester, op: str, key: str, transfer: Callable[[], None]) -> None:
    """Repeat a whole transfer of a client that cannot go on where a failure has stopped it."""
    retry = Retry(backend, op, key)
    while True:
        try:
            return transfer()
        except TransientError as error:
            retry.pause_or_raise(error, time.monotonic(), 0)
