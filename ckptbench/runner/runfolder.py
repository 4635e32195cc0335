"""A run's folder on one target: made and probed before the start, and cleaned up at the end."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec import structs

from ckptbench.analysis.schema import Case, StorageInfo
from ckptbench.analysis.warnings import DELETES_KEPT, LEFT_BEHIND, SHARED_TARGET, add_warning
from ckptbench.checkpoints.kept import folder_id, forget_kept, read_kept, write_kept
from ckptbench.checkpoints.marker import (
    MARKER,
    REFRESH_S,
    RUN_PREFIX,
    Marker,
    live_neighbours,
    read_marker,
    write_marker,
)
from ckptbench.checkpoints.steps import Checkpoints
from ckptbench.errors import (
    DataError,
    Notice,
    RejectedError,
    StorageError,
    UnreachableError,
    UsageError,
)
from ckptbench.planning.config import Config
from ckptbench.planning.repeat import Options, command, only_reach, target_options
from ckptbench.planning.targets import Target
from ckptbench.runner.outages import OutageRecorder
from ckptbench.runner.removal import abort_uploads, remove_folder
from ckptbench.transfer.coordinator_store import (
    be_patient,
    coordinator_store,
    refusing,
    unless_stalled,
)
from ckptbench.units import format_duration, listed

T = TypeVar("T")


class RunFolder:
    def __init__(
        self,
        target: Target,
        config: Config,
        run_id: str,
        notice: Notice,
        *,
        adopt: bool = False,
        deadline_s: float = math.inf,
    ) -> None:
        """With `adopt` the folder exists, and what it holds stays unless a case ends well.

        After `deadline_s`, on the monotonic clock, it waits for the storage no longer.
        """
        self.target, self._notice, self._deadline_s = target, notice, deadline_s
        self.storage = StorageInfo()
        self.keeps_deleted: str | None = None
        """Why the data that we delete here stays, if it does."""
        self.kept_before: list[int] = []
        self.lost_before: list[int] = []
        """Those of `kept_before` that were gone when the case began."""
        self._note_outage: Callable[[float], None] | None = None
        """The steps that an earlier command kept in the folder of the last case."""
        self.longest_wait_s = 0.0
        """The longest that setting up or cleaning up has taken so far."""
        self.name = RUN_PREFIX + run_id
        self.store = coordinator_store(target, config)
        self.store.meter.on_throttle = self._tell_of_throttle
        self.marker = Marker.ours(run_id, keep=config.keep_data)
        self._unsettled: dict[str, Case] = {}
        self._holds_data = self.handed_over = self._gave_up = self._has_failed = False
        self.adopted = self.spare = adopt
        """Whether committed checkpoints stay, as they do under `--keep-data`."""
        self._neighbours: list[str] = []
        """The runs that were live as the last case began."""
        self._closing, self._marker_lock = threading.Event(), threading.Lock()
        self._refresher = threading.Thread(target=self._refresh, daemon=True)

    def __enter__(self) -> "RunFolder":
        try:
            with refusing(self.target):
                self._wait_for(self._create)
        except BaseException as error:
            with self.store:
                self.store.backend.attempts = 1
                with suppress(StorageError):
                    if not self.adopted and not isinstance(error, UnreachableError):
                        self._wait_for(lambda: remove_folder(self.store, self.name))
            raise
        be_patient(self.store)
        self._refresher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        with self.store:
            for folder in list(self._unsettled):
                self.settle(folder)
            if self._gave_up or not self._try(self._close):
                self._notice(f"data may be left; once the storage answers, run: {self._clean}")

    @property
    def options(self) -> Options:
        """Those that name this target, and reach it."""
        return target_options(self.target, self.storage.endpoint)

    @property
    def _clean(self) -> str:
        """The command that removes this folder. One that was to be kept needs `--all`."""
        flags = {"all": self.marker.keep and not self._holds_data, "yes": True}
        words = ["ckptbench", "clean", self.store.backend.url(self.name)]
        return command(words, only_reach(self.options) | flags)

    def is_at(self, target: Target) -> bool:
        if target.kind.is_file_system and self.target.kind.is_file_system:
            return os.path.realpath(target.place) == os.path.realpath(self.target.place)
        return structs.replace(target, name=self.target.name) == self.target

    def hand_over(self) -> None:
        """Leave all as it is, for the attempt that an outside launcher starts next."""
        self._unsettled.clear()
        self.handed_over = True

    def add_case(self, folder: str, case: Case) -> Target:
        """Make a case's folder, and return its location."""
        key = f"{self.name}/{folder}"
        location = self.target.child(key)
        case.location, case.storage = location.shown, self.storage
        case.options = (case.options or {}) | self.options
        if self.keeps_deleted:
            add_warning(case, DELETES_KEPT, self.keeps_deleted)
        self._unsettled[folder] = case
        self._gave_up = False
        be_patient(self.store, wanted=not self._has_failed)
        self._note_outage = OutageRecorder(case, self._notice).note
        self._wait_for(lambda: self.store.backend.make_folder(key))
        self._wait_for(lambda: self.store.backend.seal([key]))
        self.kept_before, self.lost_before = [], []
        if self.adopted or case.kept:
            self._wait_for(lambda: self._take_over_kept(key))
        if (staging := case.config.staging_dir) and staging not in self.marker.staging_dirs:
            self.marker.staging_dirs.append(staging)
            self._wait_for(self._write_marker)
        self._neighbours = self._live_neighbours()
        return location

    def settle(self, folder: str) -> None:
        """Remove a case's data, or the torn part of it where checkpoints are to stay."""
        case = self._unsettled[folder]
        # The ranks of a case that failed may have waited a whole outage out already.
        self._has_failed = case.status != "ok"
        be_patient(self.store, wanted=not self._has_failed)
        if case.status == "ok" and (others := self._neighbours or self._live_neighbours()):
            add_warning(case, SHARED_TARGET, listed(others))
        if self._gave_up or not self._try(lambda: self._settle(f"{self.name}/{folder}", case)):
            add_warning(case, LEFT_BEHIND, f"{case.location}. This removes it: {self._clean}")
        del self._unsettled[folder]
        self._note_outage = None

    def end_trial(self, key: str, *, keep: bool) -> None:
        """Remove the folder that a drilled job has written, or keep it as evidence."""

        def settle() -> None:
            abort_uploads(self.store.backend, key, self._notice)
            self.store.listing_lag.wait(key)
            if not keep:
                remove_folder(self.store, key)

        self._holds_data |= keep
        self._try(settle)

    def _take_over_kept(self, key: str) -> None:
        """Read the list of kept steps, and cut it down to those that retention cannot remove."""
        self.kept_before = read_kept(self.store, key) or []
        is_committed = Checkpoints(self.store, key).is_committed
        self.lost_before = [step for step in self.kept_before if not is_committed(step)]
        if self.lost_before:
            write_kept(self.store, key, self.lost_before)
        else:
            forget_kept(self.store, key)

    def _create(self) -> None:
        backend = self.store.backend
        if self.store.file_system:
            self._check_path(Path(self.target.place))
        backend.listing(self.name)
        self.store.make_durable_folder(self.name)
        if self.store.file_system:
            self._probe_deletes()
        write_marker(self.store, self.marker)
        self.store.listing_lag.test_on(f"{self.name}/{MARKER}")
        backend.check_endpoints(f"{self.name}/{MARKER}")
        if read_marker(self.store, self.name) != self.marker:
            raise StorageError(f"{self.target.shown} did not return a small file as it was written")
        self.storage = backend.describe()
        if backend.versions and not self.target.sandbox:
            backend.put(probe := f"{self.name}/.probe", memoryview(b"?"))
            try:
                self.keeps_deleted = backend.versions.try_delete(probe)
            except RejectedError as error:
                self.keeps_deleted = f"it refuses deletes ({error.reason})"

    def _check_path(self, place: Path) -> None:
        nearest = next(path for path in (place, *place.parents) if os.path.lexists(path))
        if nearest.is_symlink() and not os.path.exists(nearest):
            raise UsageError(f"{nearest} is a link to {nearest.readlink()}, which does not exist")
        if nearest != place:
            self._notice(f"{place} does not exist, so it is created")

    def _probe_deletes(self) -> None:
        backend, key = self.store.backend, f"{self.name}/.probe"
        backend.put(key, memoryview(b"?"))
        try:
            backend.delete([key])
        except StorageError as error:
            raise UsageError(
                f"{self.target.shown} does not allow deletes ({error.reason}), so no checkpoint "
                f"could be removed; Mountpoint needs --allow-delete. "
                f"One byte is left in {backend.url(key)}"
            ) from error

    def _write_marker(self) -> None:
        with self._marker_lock:
            write_marker(self.store, self.marker)

    def _tell_of_throttle(self) -> None:
        self.store.meter.on_throttle = None
        span = format_duration(self.store.backend.config.hang_timeout_s)
        self._notice(f"{self.target.shown} says that it is too busy; waiting for up to {span}")

    def _settle(self, key: str, case: Case) -> None:
        if case.status != "ok":
            abort_uploads(self.store.backend, key, self._notice)
        self.store.listing_lag.wait(key)
        evidence = case.exit_code == DataError.exit_code
        if (evidence or case.config.keep_data or self.spare) and not self.target.sandbox:
            steps = self._keep_checkpoints(key, case, as_evidence=evidence)
            case.kept = evidence or self.spare or bool(steps)
            self._holds_data |= case.kept
            if steps:
                write_kept(self.store, key, sorted({*steps, *self.lost_before}))
                case.folder_id = folder_id(self.store, key)
        if not case.kept:
            remove_folder(self.store, key)

    def _keep_checkpoints(self, key: str, case: Case, *, as_evidence: bool) -> list[int]:
        """List the steps that a case keeps, and remove the torn ones unless they are evidence."""
        if case.status == "ok" and not case.drill:
            return [save.step for save in case.retained_saves]
        checkpoints, committed = Checkpoints(self.store, key), []
        for step in checkpoints.steps():
            if checkpoints.is_committed(step):
                committed.append(step)
            elif not as_evidence:
                checkpoints.remove(step)
        return committed

    def _close(self) -> None:
        self._refresher.join()
        self.store.listing_lag.wait(self.name)
        may_hold_more = self.marker.keep or self.adopted
        folders = self.store.backend.folders(self.name) if may_hold_more else []
        others = [name for name in folders if not name.startswith(".")]
        if self._holds_data or self.handed_over or others:
            self.marker.keep |= not self.handed_over
            self.marker.ended = True
            write_marker(self.store, self.marker)
            self.store.purge(self.name)
        else:
            remove_folder(self.store, self.name)

    def _live_neighbours(self) -> list[str]:
        try:
            return self._wait_for(lambda: live_neighbours(self.store, self.name))
        except StorageError:
            return []

    def _refresh(self) -> None:
        while not self._closing.wait(REFRESH_S):
            with suppress(StorageError):
                self._write_marker()

    def _wait_for(self, call: Callable[[], T]) -> T:
        start_s = time.monotonic()
        try:
            return unless_stalled(self.store, call, self._deadline_s, self._note_outage)
        finally:
            self.longest_wait_s = max(self.longest_wait_s, time.monotonic() - start_s)

    def _try(self, call: Callable[[], None]) -> bool:
        try:
            self._wait_for(call)
        except StorageError as error:
            self._notice(f"cleaning up failed: {error}")
            self._gave_up = True
            return False
        return True
