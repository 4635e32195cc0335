"""The backend protocol: blocking, thread-safe requests, to which the caller adds the parallelism.

A store must supply the nine abstract methods of `Backend`, and an `Upload`. The other methods have
defaults. `hooks.py` has those that a store with real folders or unfinished uploads overrides.
"""

import copy
import os
import secrets
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar

from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends.hooks import Hooks
from ckptbench.backends.meter import Meter
from ckptbench.backends.retry import Retry
from ckptbench.backends.versions import Versions
from ckptbench.errors import (
    MissingError,
    RejectedError,
    StorageError,
    UsageError,
    unknown_name,
)
from ckptbench.planning.targets import Target
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.workloads.listing import FileStatus

T = TypeVar("T")

UNFINISHED = ".tmp"
"""Ends the name of the first copy of a file that is being published."""


class Upload(ABC):
    """One file that arrives in parts, in any order and from any thread."""

    connections: int | None = None
    """Its share of the rank's connections, for a client that sends the parts by itself."""
    parts_stay: bool = False
    """Whether each part's memory stays as it is until the end. Otherwise `put` only borrows it."""

    @abstractmethod
    def put(self, index: int, offset: int, data: memoryview) -> None:
        """Write the part with this number, which starts at this offset of the file."""

    @abstractmethod
    def finish(self) -> Sequence[str]:
        """Make the file durable. Returns temporary keys, which the caller deletes."""

    @abstractmethod
    def abort(self) -> None:
        """Give the file up, and delete what has arrived of it."""


class Backend(Hooks, ABC):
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
    def describe(self) -> StorageInfo:
        """Describe the store for the result. It is asked after each sample, so it must be cheap."""

    @abstractmethod
    def put(self, key: str, data: memoryview) -> None:
        """Write a whole file durably."""

    @abstractmethod
    def begin(self, key: str, size_bytes: int | None) -> Upload:
        """Begin a file that arrives in parts. A stream's size is not known yet."""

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

    def dated_listing(self, folder: str) -> dict[str, FileStatus]:
        """List as `listing` does, with each file's time of change if the storage tells it."""
        return {key: FileStatus(size_bytes) for key, size_bytes in self.listing(folder).items()}

    def exists(self, key: str) -> bool:
        try:
            self.size(key)
        except MissingError:
            return False
        return True

    def publish(self, key: str, data: memoryview) -> None:
        """Write a file that appears whole or not at all."""
        self.put(key, data)

    def retract(self, key: str) -> None:
        """Delete a file durably, so that no later delete can outlast it in a crash."""
        self.delete([key])

    def connect(self) -> None:
        """Prepare this thread for requests, so that no measured one pays for that."""
        try:
            self.size(f"{secrets.token_hex(4)}.connect")  # A store limits the rate of each key.
        except (MissingError, RejectedError):
            return

    def unmetered(self) -> "Backend":
        """Copy this backend, for requests that count neither as such nor as progress."""
        twin = copy.copy(self)
        twin.meter = Meter()
        return twin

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


def copy_range(data: bytes, offset: int, into: memoryview) -> None:
    """Copy the answer to a ranged read, which must have just the length that was asked for."""
    if len(data) < len(into):
        raise too_short(offset + len(into))
    if len(data) > len(into):
        raise StorageError("the store ignored the range that was asked for")
    into[:] = data


def too_short(size_needed: int) -> MissingError:
    return MissingError(f"the file ends before byte {size_needed:,}")
