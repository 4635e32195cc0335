"""A run's folder on one target: made and probed before the start, and cleaned up at the end."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec import structs

from ckptbench.analysis.schema import Case, CaseWarning, StorageInfo
from ckptbench.backends.registry import open_store
from ckptbench.control.marker import REFRESH_S, RUN_PREFIX, Marker, read_marker, write_marker
from ckptbench.control.observer import Observer
from ckptbench.control.patience import patiently
from ckptbench.control.removal import remove_folder
from ckptbench.errors import DataError, RejectedError, StorageError, UsageError
from ckptbench.measure.checkpoints import Checkpoints
from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target

# The leader's requests are not measured, and a user is waiting to hear what is wrong.
LEADER_ATTEMPTS = 4


class RunFolder:
    def __init__(self, target: Target, config: Config, run_id: str, observer: Observer) -> None:
        self.target, self._observer = target, observer
        self.storage = StorageInfo()
        self._name = RUN_PREFIX + run_id
        self._store = open_store(target, config)
        self._store.backend.attempts = LEADER_ATTEMPTS
        self._marker = Marker.ours(run_id, keep=config.keep_data)
        self._unsettled: dict[str, Case] = {}
        self._holds_data = False
        self._closing = threading.Event()
        self._refresher = threading.Thread(target=self._refresh, daemon=True)

    def __enter__(self) -> "RunFolder":
        try:
            with refusing(self.target):
                patiently(self._store, self._create)
        except BaseException:
            with self._store:
                self._store.backend.attempts = 1
                with suppress(StorageError):
                    patiently(self._store, lambda: remove_folder(self._store, self._name))
            raise
        self._refresher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        with self._store:
            for folder in list(self._unsettled):
                self.settle(folder)
            self._try(self._close)

    def is_at(self, target: Target) -> bool:
        if target.backend == self.target.backend == "local":
            return os.path.realpath(target.place) == os.path.realpath(self.target.place)
        return structs.replace(target, name=self.target.name) == self.target

    def add_case(self, folder: str, case: Case) -> Target:
        """Make a case's folder, and return its location."""
        key = f"{self._name}/{folder}"
        location = self.target.child(key)
        case.location, case.storage = location.shown, self.storage
        self._unsettled[folder] = case
        patiently(self._store, lambda: self._store.backend.make_folder(key))
        return location

    def settle(self, folder: str) -> None:
        """Remove a case's data, or the torn part of it where checkpoints are to stay."""
        case = self._unsettled[folder]
        if not self._try(lambda: self._settle(f"{self._name}/{folder}", case)):
            message = f"Some data may be left in {case.location}; `ckptbench clean` removes it."
            case.warnings.append(CaseWarning(code="left-behind", message=message))
        del self._unsettled[folder]

    def _create(self) -> None:
        backend = self._store.backend
        if self.target.backend == "local" and not os.path.lexists(self.target.place):
            self._observer.notice(f"{self.target.place} does not exist, so it is created")
        backend.listing(self._name)
        backend.make_folder(self._name)
        write_marker(self._store, self._marker)
        if read_marker(self._store, self._name) != self._marker:
            raise StorageError(f"{self.target.shown} did not return a small file as it was written")
        self.storage = backend.describe()

    def _settle(self, key: str, case: Case) -> None:
        if case.status != "ok":
            try:
                self._store.backend.abort_uploads(key)
            except RejectedError as error:
                self._observer.notice(f"unfinished uploads may be left, and billed: {error}")
        evidence = case.exit_code == DataError.exit_code
        if (evidence or case.config.keep_data) and not self.target.sandbox:
            checkpoints = Checkpoints(self._store, key)
            for step in checkpoints.steps() if case.status != "ok" and not evidence else ():
                if not checkpoints.is_committed(step):
                    checkpoints.remove(step)
            case.kept = evidence or bool(checkpoints.steps())
            self._holds_data |= case.kept
        if not case.kept:
            remove_folder(self._store, key)

    def _close(self) -> None:
        self._refresher.join()
        if self._holds_data:
            self._marker.keep = self._marker.ended = True
            write_marker(self._store, self._marker)
        elif not self._marker.keep or not self._store.backend.folders(self._name):
            remove_folder(self._store, self._name)

    def _refresh(self) -> None:
        while not self._closing.wait(REFRESH_S):
            with suppress(StorageError):
                write_marker(self._store, self._marker)

    def _try(self, call: Callable[[], None]) -> bool:
        try:
            patiently(self._store, call)
        except StorageError as error:
            self._observer.notice(f"cleaning up failed: {error}")
            return False
        return True


@contextmanager
def refusing(target: Target) -> Iterator[None]:
    """Before the start, a store's "no" is a fault in the user's set-up."""
    try:
        yield
    except RejectedError as error:
        raise UsageError(f"{target.shown} cannot be used: {error.reason or error}") from error
