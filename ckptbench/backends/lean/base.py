"""What the lean client does alike on all clouds: it leaves all that is unusual to the SDK."""

import secrets
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec import structs

from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends.lean.messages import Answer, Wanted
from ckptbench.backends.lean.pool import Pool
from ckptbench.backends.payloadclient import B, PayloadClient
from ckptbench.errors import MissingError, RejectedError, StorageError

T = TypeVar("T")

_MOST_REDIRECTS = 10


class UnusualError(Exception):
    """A redirect, or a call for a new token. The SDK knows what to do."""


class LeanBackend(PayloadClient[B]):
    def __init__(self, default: B) -> None:
        super().__init__(default)
        self.obstacle: str | None = None
        """Why the SDK sends every request."""
        self.pools: list[Pool] = []
        self._redirects = 0

    @abstractmethod
    def upload(self, key: str, data: memoryview) -> Answer:
        """Make one attempt."""

    @abstractmethod
    def download(self, key: str, wanted: Wanted, *, is_new: bool = False) -> Answer:
        """Make one attempt, with `is_new` on a new connection."""

    def put(self, key: str, data: memoryview) -> None:
        by_the_sdk = partial(self.default.put, key, data)
        self.or_else("put", key, partial(self.upload, key, data), len(data), by_the_sdk)

    def get(self, key: str, offset: int, into: memoryview) -> None:
        attempt = partial(self.download, key, Wanted(offset, into))
        self.or_else("get", key, attempt, len(into), partial(self.default.get, key, offset, into))

    def or_else(
        self, op: str, key: str, attempt: Callable[[], T], size_bytes: int, sdk: Callable[[], T]
    ) -> T:
        if not self.obstacle:
            try:
                return self.request(op, key, attempt, size_bytes)
            except UnusualError:
                self.meter.record_retry(op, size_bytes)
        return sdk()

    def redirected(self) -> UnusualError:
        """Give up on a store that keeps redirecting, which would get all its bytes twice."""
        self._redirects += 1
        if self._redirects >= _MOST_REDIRECTS:
            self.obstacle = "the store redirects its requests"
        return UnusualError()

    def leave_unusual_to_the_sdk(self, answer: Answer) -> None:
        """Raise for a redirect, and for a 401, after which the SDK renews its token."""
        if 300 <= answer.status < 400:
            raise self.redirected()
        if answer.status == 401:
            raise UnusualError

    def connect(self) -> None:
        self.default.connect()  # The SDK begins and completes the uploads in parts.
        key = f"{secrets.token_hex(4)}.connect"
        ask = partial(self.download, key, Wanted(0, memoryview(bytearray(1))), is_new=True)
        with suppress(MissingError, RejectedError):
            self.or_else("head", key, ask, 0, lambda: None)

    def drop_closed_connections(self) -> int:
        return sum(pool.drop_closed() for pool in self.pools)

    def describe(self) -> StorageInfo:
        described = self.default.describe()
        if not self.obstacle:
            return described
        return structs.replace(
            described, adaptations=[f"the cloud's SDK sends every request, as {self.obstacle}"]
        )

    def classify(self, error: Exception) -> StorageError | None:
        return None if isinstance(error, UnusualError) else self.default.classify(error)
