"""The backend protocol: blocking, thread-safe requests. `Store` adds the parallelism."""

import copy
import os
import secrets
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import IO, ClassVar, TypeVar

from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends.meter import Meter
from ckptbench.backends.retry import Retry
from ckptbench.backends.versions import Versions
from ckptbench.errors import (
    MissingError,
    RejectedError,
    StorageError,
    TransientError,
    UsageError,
    unknown_name,
)
from ckptbench.planning.targets import Target
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.units import KIB

T = TypeVar("T")

UNFINISHED = ".tmp"
"""Ends the name of the first copy of a file that is being published."""
SMALL_BYTES = 64 * KIB
"""Below this size, what a request costs matters more than its bytes."""
BATCH_THREADS = 2
"""So many threads call `get_many`. More would only take the GIL from each other."""


Read = tuple[str, int, memoryview]
"""A key, an offset in that file, and the memory to fill."""


class Upload(ABC):
    """One file that arrives in parts, in any order and from any thread."""

    @abstractmethod
    def put(self, index: int, offset: int, data: memoryview) -> None: ...

    def put_lasting(self, index: int, offset: int, data: memoryview) -> None:
        """Put a part whose memory stays as it is until the upload has ended."""
        self.put(index, offset, data)

    @abstractmethod
    def finish(self) -> Sequence[str]:
        """Make the file durable. Returns temporary keys, which the caller deletes."""

    @abstractmethod
    def abort(self) -> None: ...


class Backend(ABC):
    """Keys are relative to the target, with `/` between their parts."""

    option_names: ClassVar[tuple[str, ...] | None] = ()
    """The valid storage options, or `None` for any."""
    max_parts: ClassVar[int] = 10_000
    delete_batch: int = 1
    may_list_late: bool = False
    """Whether a file that is written may be missing from listings for a while."""
    ordered_parts: bool = False
    """Whether an upload needs its parts one after another."""
    longer_last_part: ClassVar[bool] = False
    """Whether a small remainder may join the last part. Cloudflare R2 refuses such a file."""
    versions: Versions | None = None
    """Set for a store that may keep what is deleted."""

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        self.target = target
        self.config = config
        self.meter = meter
        self.attempts = sys.maxsize
        """The most tries of one request, whatever the store answers."""
        self.failures = sys.maxsize
        """The most tries that fail for another cause than a busy store."""
        for name in target.options:
            if self.option_names is not None and name not in self.option_names:
                raise unknown_name(f"{target.backend} storage option", name, self.option_names)
        if (ca_bundle := target.options.get("ca_bundle")) and not os.path.exists(ca_bundle):
            raise UsageError(f"the storage option ca_bundle names {ca_bundle}, which is missing")

    @property
    def timeouts_s(self) -> tuple[float, float]:
        """To connect, and of silence: short enough for a retry before the rank counts as hung."""
        silence_s = min(60.0, self.config.hang_timeout_s / 3)
        return min(10.0, silence_s), silence_s

    @abstractmethod
    def describe(self) -> StorageInfo: ...

    @abstractmethod
    def put(self, key: str, data: memoryview) -> None:
        """Write a whole file durably."""

    @abstractmethod
    def begin(self, key: str, size_bytes: int | None) -> Upload: ...

    @abstractmethod
    def get(self, key: str, offset: int, into: memoryview) -> None:
        """Fill `into`, or raise `MissingError`."""

    @abstractmethod
    def size(self, key: str) -> int:
        """Ask for a file's size. Raises `MissingError` if it is absent."""

    @abstractmethod
    def listing(self, folder: str) -> dict[str, int]:
        """List the size of each file at any depth below a folder, by key. `""` is the target."""

    @abstractmethod
    def folders(self, folder: str) -> list[str]:
        """List the names of the folders right inside one."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Delete up to `delete_batch` keys. An absent one is no error."""

    @abstractmethod
    def classify(self, error: Exception) -> StorageError | None:
        """Translate an error of the client library into one of ours. `None` means a bug."""

    def exists(self, key: str) -> bool:
        try:
            self.size(key)
        except MissingError:
            return False
        return True

    def begin_with(self, key: str, size_bytes: int, connections: int) -> Upload:
        """Begin an upload. A client that sends the parts by itself may use so many connections."""
        return self.begin(key, size_bytes)

    def own_stream(self, key: str, mode: str) -> AbstractContextManager[IO[bytes]]:
        """Open the client's own file object, if it `has_own_streams`."""
        raise NotImplementedError

    def check_endpoints(self, key: str) -> None:
        """Raise unless each of the store's endpoints shows this file."""
        return

    def revised(self, info: StorageInfo) -> StorageInfo:
        """Bring what `describe` gave up to date with what requests have shown since."""
        return info

    def batch_for(self, size_bytes: int) -> int:
        """Say how many files of this size `put_many` takes at once."""
        return 1

    def put_many(self, files: Iterable[tuple[str, memoryview]]) -> None:
        """Write whole files durably. Each one's memory is lent until the next is asked for."""
        for key, data in files:
            self.put(key, data)

    def reads_at_once(self) -> int:
        """Say how many small reads `get_many` takes at once."""
        return 1

    def get_many(self, reads: Sequence[Read]) -> None:
        for key, offset, into in reads:
            self.get(key, offset, into)

    def publish(self, key: str, data: memoryview) -> None:
        """Write a file that appears whole or not at all."""
        self.put(key, data)

    def retract(self, key: str) -> None:
        """Delete a file durably, so that no later delete can outlast it in a crash."""
        self.delete([key])

    def seal(self, keys: Sequence[str]) -> None:
        """Make the names of newly written files durable."""
        return

    def evict(self, key: str) -> int:
        """Drop a file from the client's cache. Returns the bytes that stayed there."""
        return 0

    def make_folder(self, folder: str) -> None:
        return

    def make_subfolder(self, folder: str) -> None:
        """Make a folder below the target, in a measured save. `seal` makes its name durable."""
        return

    def prune(self, folder: str) -> None:
        """Remove a folder and those below it, as far as they are empty."""
        return

    def abort_uploads(self, folder: str) -> int:
        """Abort the unfinished uploads below a folder, which no listing shows. Counts them."""
        return 0

    def rename_folder(self, folder: str, name: str) -> bool:
        """Rename a folder. Returns false where that cannot be done."""
        return False

    def connect(self) -> None:
        """Prepare this thread for requests, so that no measured one pays for that."""
        try:
            self.size(f"{secrets.token_hex(4)}.connect")  # A store limits the rate of each key.
        except (MissingError, RejectedError):
            return

    def share_access(self) -> None:
        """Set this process up, so that other libraries reach the target as this client does."""
        return

    def unmetered(self) -> "Backend":
        """Copy this backend, for requests that count neither as such nor as progress."""
        twin = copy.copy(self)
        twin.meter = Meter()
        return twin

    def persist(self, op: str, key: str, transfer: Callable[[], None]) -> None:
        """Repeat a whole transfer of a client that cannot go on where a failure has stopped it."""
        retry = Retry(self, op, key)
        while True:
            try:
                return transfer()
            except TransientError as error:
                retry.pause_or_raise(error, time.monotonic(), 0)

    def request(self, op: str, key: str, call: Callable[[], T], size_bytes: int = 0) -> T:
        """Make one timed request. Each attempt has its own clock, and only a success counts."""
        meter, thread, retry = self.meter, threading.get_ident(), None
        meter.in_flight[thread] = op, key
        try:
            while True:
                start_s = time.monotonic()
                try:
                    answer = call()
                except Exception as error:
                    retry = retry or Retry(self, op, key)
                    retry.pause_or_raise(error, start_s, size_bytes)
                else:
                    meter.record(op, size_bytes, start_s, thread)
                    if meter.after_request:
                        meter.after_request(op, key)
                    return answer
        finally:
            meter.in_flight.pop(thread, None)

    def url(self, key: str) -> str:
        return self.target.child(key).shown if key else self.target.shown


def too_short(size_needed: int) -> MissingError:
    return MissingError(f"the file ends before byte {size_needed:,}")
