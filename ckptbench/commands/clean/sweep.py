"""`clean`: find the folders that runs left on a target, and remove those that nobody wants."""

import os
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from ckptbench.checkpoints.marker import (
    MARKER,
    RUN_PREFIX,
    Marker,
    read_deleted_marker,
    read_marker,
)
from ckptbench.errors import MissingError, Notice, RejectedError, UsageError
from ckptbench.planning.cases import staging_folder
from ckptbench.planning.targets import Target
from ckptbench.runner.removal import abort_uploads, remove_folder
from ckptbench.specs.stores import LOCAL
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.transfer.coordinator_store import coordinator_store, refusing, unless_stalled
from ckptbench.transfer.store import OpenStore
from ckptbench.units import format_size, listed

RunState = Literal["live", "kept", "abandoned"]


class LeftRun(Struct, kw_only=True):
    run_id: str
    location: str
    host: str
    state: RunState
    files: int
    size_bytes: int
    """`files` and `size_bytes` count the old versions too, in a bucket that keeps them."""
    removable: bool
    removed: bool = False


def clean(target: Target, notice: Notice, *, kept_too: bool, delete: bool) -> list[LeftRun]:
    """List or remove the runs on a target, which may also be one run's folder."""
    if target.kind.is_file_system and not os.path.isdir(target.place):
        raise UsageError(f"{target.place} is not a folder")
    above, name = target.parent()
    if name.startswith(RUN_PREFIX) and not above.place.endswith(":/"):
        with coordinator_store(above, TransferSettings()) as store, refusing(target):
            if unless_stalled(store, lambda: _marker_of(store, name)):
                return _sweep(store, [name], notice, kept_too=kept_too, delete=delete)
    with coordinator_store(target, TransferSettings()) as store:
        with refusing(target):
            folders = unless_stalled(store, lambda: _run_folders(store))
        return _sweep(store, folders, notice, kept_too=kept_too, delete=delete)


def _run_folders(store: OpenStore) -> list[str]:
    folders = set(store.backend.folders(""))
    if store.backend.versions:
        with suppress(RejectedError, MissingError):
            folders.update(store.backend.versions.folders())
    return sorted(folder for folder in folders if folder.startswith(RUN_PREFIX))


def _marker_of(store: OpenStore, folder: str) -> Marker | None:
    marker = read_marker(store, folder)
    return marker or read_deleted_marker(store, folder, store.old_versions(folder))


def _sweep(
    store: OpenStore, folders: list[str], notice: Notice, *, kept_too: bool, delete: bool
) -> list[LeftRun]:
    staying: dict[str, int] = {}

    def visit(folder: str) -> list[LeftRun]:
        if (marker := _marker_of(store, folder)) is None:
            return []
        run = _inspect(store, folder, marker, kept_too=kept_too)
        # A path from storage is trusted only as far as the folder there has its own marker.
        places = (f"{each}/{staging_folder(marker.run_id)}" for each in marker.staging_dirs)
        staged = [
            left
            for place in places
            if os.path.isfile(f"{place}/{MARKER}")
            for left in clean(_folder(place), notice, kept_too=False, delete=delete)
        ]
        if run.removable and delete:
            abort_uploads(store.backend, folder, notice)
            remove_folder(store, folder)
            run.removed = True
        elif delete and not marker.live:
            store.purge(folder)  # What retention deleted is no part of what a run has kept.
        is_purged = delete and not marker.live
        if is_purged and (left := sum(each.size_bytes for each in store.old_versions(folder))):
            staying[run.location] = left
        return [run, *staged]

    runs = unless_stalled(store, lambda: [run for folder in folders for run in visit(folder)])
    if staying:
        raise RejectedError(
            f"{format_size(sum(staying.values()))} stays in {listed(list(staying), 3)} as old "
            "versions, which the store refuses to delete; all else is removed"
        )
    return list({run.location: run for run in runs}.values())


def _folder(place: str) -> Target:
    return Target(name="", backend=LOCAL.name, place=place)


def _inspect(store: OpenStore, folder: str, marker: Marker, *, kept_too: bool) -> LeftRun:
    old_sizes = [each.size_bytes for each in store.old_versions(folder) if each.size_bytes]
    state = _state_of(marker)
    sizes = [*store.backend.listing(folder).values(), *old_sizes]
    return LeftRun(
        run_id=marker.run_id,
        location=store.backend.url(folder),
        host=marker.host,
        state=state,
        files=len(sizes),
        size_bytes=sum(sizes),
        removable=state == "abandoned" or (state == "kept" and kept_too),
    )


def _state_of(marker: Marker) -> RunState:
    if marker.live:
        return "live"
    return "kept" if marker.keep else "abandoned"
