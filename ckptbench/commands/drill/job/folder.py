"""The folder of one trial, which the job gets as `{folder}`."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import structs

from ckptbench.analysis.schema import CheckedCheckpoint
from ckptbench.integrity.checker import Checker
from ckptbench.integrity.pointers import mark_unregistered
from ckptbench.integrity.siblings import Sibling
from ckptbench.transfer.coordinator_store import unless_stalled
from ckptbench.transfer.store import OpenStore
from ckptbench.transfer.tree import tree_of
from ckptbench.workloads.inventory import runs_in


class File(NamedTuple):
    size_bytes: int
    version: str
    """It changes when the file is written, and not when it is renamed. A bucket has only names."""


Listing = dict[str, File]
"""The files at any depth, by their path in the folder."""


def name_in(folder: str, place: str | None) -> str | None:
    """Give a path's name in a folder, or `None` if it lies elsewhere."""
    own, other = (text.rpartition("://")[2] for text in (folder, place or ""))
    if not f"{other}/".startswith(f"{own}/"):
        return None
    return other[len(own) + 1 :]


def version_of(status: os.stat_result) -> str:
    return f"{status.st_ino}/{status.st_mtime_ns}"


class FolderView:
    """What any host knows of the folder."""

    def __init__(self, place: str, is_bucket: bool) -> None:
        self.place, self.is_bucket = place, is_bucket

    def name_of(self, place: str | None) -> str | None:
        return name_in(self.place, place)

    def listing(self) -> Listing:
        files = {}
        for folder, _, names in os.walk(self.place):
            for path in (os.path.join(folder, name) for name in names):
                with suppress(FileNotFoundError):
                    status = os.lstat(path)
                    if stat.S_ISREG(status.st_mode):
                        name = os.path.relpath(path, self.place)
                        files[name] = File(status.st_size, version_of(status))
        return files


class TrialFolder(FolderView):
    """The coordinator's, which can also reach a bucket."""

    def __init__(self, store: OpenStore, key: str) -> None:
        self._store, self.key = store, key
        place = store.backend.target.child(key).place
        super().__init__(
            os.path.realpath(place) if store.file_system else place, not store.file_system
        )

    def write(self, name: str, data: bytes) -> None:
        self._store.backend.put(f"{self.key}/{name}", memoryview(data))

    def listing(self) -> Listing:
        return unless_stalled(self._store, self._objects if self.is_bucket else super().listing)

    def checkpoints(self, usual: Sequence[Sibling]) -> list[CheckedCheckpoint]:
        """Check what is there as `verify --quick` does. The rows have their names in the folder."""

        def check() -> list[CheckedCheckpoint]:
            tree = tree_of(self._store, self.key)
            runs = runs_in(tree) if tree else []
            for run in runs:
                mark_unregistered(run)
            wanted = [(run, each) for run in runs for each in run.checkpoints]
            return list(Checker(self._store, is_quick=True, usual=usual).check(wanted))

        rows = unless_stalled(self._store, check)
        return [structs.replace(row, name=row.name.removeprefix(self.key)[1:]) for row in rows]

    def _objects(self) -> Listing:
        sizes = self._store.backend.listing(self.key)
        names = {key.removeprefix(f"{self.key}/"): size for key, size in sizes.items()}
        return {name: File(size, name) for name, size in names.items() if not name.endswith("/")}
