"""Meter a transfer that a client carries out by itself, with requests that we cannot see."""

import posixpath
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ckptbench.backends.activity import watching
from ckptbench.backends.base import Backend
from ckptbench.errors import StorageError
from ckptbench.redaction import redact


class HandedOver:
    """It counts as one request, from its start until `end`, on whichever threads it runs."""

    def __init__(self, backend: Backend, op: str, key: str) -> None:
        self._backend, self._op, self._key = backend, op, key
        self._start_s, self._size_bytes = time.monotonic(), 0
        self._watch: ExitStack | None = None
        self.lane = id(self)
        """Stands for a thread in the meter."""
        backend.meter.in_flight[self.lane] = op, key

    def advance(self, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        self._backend.meter.advance(size_bytes, self.lane)
        if not self._watch and self._size_bytes >= self._backend.config.part_size_bytes:
            # The client may hold many parts, and tell of none of them for minutes.
            self._watch = ExitStack()
            self._watch.enter_context(watching(self._backend, posixpath.dirname(self._key)))

    @contextmanager
    def translating(self) -> Iterator[None]:
        """Inside this, the client's error becomes ours, and ends the transfer."""
        try:
            yield
        except Exception as error:
            self.end(done=False)
            failure = error if isinstance(error, StorageError) else self._backend.classify(error)
            if failure is None:
                raise
            reason = redact(str(failure))
            final = type(failure)(f"cannot {self._op} {self._backend.url(self._key)}: {reason}")
            final.reason = reason
            raise final from error

    def end(self, *, done: bool = True) -> None:
        meter = self._backend.meter
        with suppress(KeyError):  # It has ended already.
            del meter.in_flight[self.lane]
            if done:
                meter.record(self._op, self._size_bytes, self._start_s, self.lane)
            if self._watch:
                self._watch.close()
