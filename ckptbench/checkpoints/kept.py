"""Which checkpoints a case has kept, so that one which is gone later is known to be lost.

The list lies in the run's folder, so that a case's folder holds nothing but its steps.
"""

import os
import re
from contextlib import suppress

import msgspec
from msgspec import Struct

from ckptbench.checkpoints.manifest import MANIFEST, Manifest
from ckptbench.checkpoints.marker import RUN_PREFIX
from ckptbench.checkpoints.steps import Checkpoints
from ckptbench.errors import DataError, MissingError, RejectedError
from ckptbench.transfer.coordinator_store import coordinator_store
from ckptbench.transfer.store import OpenStore
from ckptbench.units import GIB, listed

_LIST = re.compile(r"\.kept-([^/]+)\.json")


class _Kept(Struct, kw_only=True):
    format_version: int = 1
    steps: list[int]


def write_kept(store: OpenStore, folder: str, steps: list[int]) -> None:
    store.backend.publish(_key(folder), memoryview(msgspec.json.encode(_Kept(steps=steps))))


def forget_kept(store: OpenStore, folder: str) -> None:
    """Delete the list, before retention makes it wrong."""
    if store.backend.exists(_key(folder)):
        store.backend.retract(_key(folder))


def read_kept(store: OpenStore, folder: str) -> list[int] | None:
    """Read the list. A killed run has none, nor has one of release 1.1, or a case moved alone."""
    if not folder:
        above, name = store.backend.target.parent()
        if above.parent()[1].startswith(RUN_PREFIX):
            # The user's keys may open nothing but the case's folder.
            with (
                suppress(RejectedError),
                coordinator_store(above, store.backend.config) as run_folder,
            ):
                return read_kept(run_folder, name)
        return None
    copies = list(store.read_published(_key(folder), GIB))
    for data in copies:
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(data, type=_Kept).steps
    if copies:
        raise DataError(f"{store.backend.url(_key(folder))} is damaged")
    return None


def cases_with_a_list(store: OpenStore) -> list[str]:
    """Name the cases that have kept steps, if the store is opened at a run's folder."""
    if not store.backend.target.parent()[1].startswith(RUN_PREFIX):
        return []
    return [match[1] for key in store.backend.listing("") if (match := _LIST.fullmatch(key))]


def implied_by(newest: Manifest, oldest_step: int) -> list[int]:
    """List the steps that a run must have kept beside these two, where it has left no list."""
    config = newest.config
    if config.steps is not None or not config.keep_data:
        return []
    # Retention may have taken any step below the oldest, for newer ones that are gone since.
    return list(range(oldest_step if config.keep_last else 1, newest.step + 1))


def lost(place: str, steps: list[int]) -> DataError:
    subject = f"step {steps[0]} was" if len(steps) == 1 else f"steps {listed(steps)} were"
    verb = "is" if len(steps) == 1 else "are"
    return DataError(f"data was lost: {subject} committed and kept in {place}, and {verb} gone")


def folder_id(store: OpenStore, folder: str) -> str | None:
    """Identify a case's newest manifest. Every host sees the same id, and a copy has another."""
    mount = store.file_system
    if not mount or mount.kind.is_fuse:  # A FUSE mount may make its inode numbers up.
        return None
    checkpoints = Checkpoints(store, folder)
    key = f"{checkpoints.folder(max(checkpoints.steps(), default=0))}/{MANIFEST}"
    with suppress(MissingError):
        status = mount.request("stat", key, lambda: os.stat(mount.path(key)))
        return f"{status.st_ino}-{int(status.st_mtime)}"
    return None


def _key(folder: str) -> str:
    above, slash, name = folder.rpartition("/")
    return f"{above}{slash}.kept-{name}.json"
