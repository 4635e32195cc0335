"""Open the folder, bucket or single file that the user named."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ckptbench.errors import UsageError
from ckptbench.planning.clients import fastest_client
from ckptbench.planning.targets import Target
from ckptbench.planning.tuning import default_concurrency
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.transfer.coordinator_store import coordinator_store, unless_stalled
from ckptbench.transfer.store import OpenStore
from ckptbench.transfer.tree import tree_of
from ckptbench.workloads.inventory import Run, runs_in
from ckptbench.workloads.listing import Entry

_QUICK_FACTOR = 2
"""Small reads need no buffers, so more of them can be in flight."""


def settings_for(location: Target, concurrency: int | None, *, is_quick: bool) -> TransferSettings:
    client = fastest_client(location.kind, location.bucket_and_prefix()[0]).name
    usual = default_concurrency(location.kind, client) * (_QUICK_FACTOR if is_quick else 1)
    return TransferSettings(
        backend=location.backend, client=client, concurrency=concurrency or usual
    )


class Place:
    def __init__(self, store: OpenStore, file_name: str | None) -> None:
        """With a `file_name`, only that file in the store's folder is meant."""
        self.store, self._file_name = store, file_name
        self.runs = self.look()

    def look(self) -> list[Run]:
        """List its checkpoints afresh."""
        try:
            return unless_stalled(self.store, self._runs)
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None

    def _runs(self) -> list[Run]:
        tree = tree_of(self.store)
        if tree and self._file_name and self.store.file_system:
            file = Entry(tree.path / self._file_name)
            tree = file if file.path.is_file() else None
        elif tree and self._file_name:
            tree = tree.children.get(self._file_name)
        return runs_in(tree) if tree else []


@contextmanager
def open_place(location: Target, settings: TransferSettings) -> Iterator[Place]:
    above, name = location.parent()
    if not os.path.isfile(location.place):
        with coordinator_store(location, settings, client=settings.client) as store:
            place = Place(store, None)
            if place.runs or not _is_an_object(location, settings):
                yield place
                return
    with coordinator_store(above, settings, client=settings.client) as store:
        yield Place(store, name)


def _is_an_object(location: Target, settings: TransferSettings) -> bool:
    above, name = location.parent()
    if location.kind.is_file_system or above.place.endswith(":/"):
        return False
    with coordinator_store(above, settings) as store:
        return unless_stalled(store, lambda: store.backend.exists(name))
