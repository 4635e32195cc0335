"""torchsnapshot's `Snapshot`."""

from __future__ import annotations

from typing import Any, Iterator

from .. import readers
from ..call import COPYING, WAITING, WRITING, Call, Frame, Role
from ..places import argument, place_of
from .declaration import Stack
from .layouts import Layout
from .plain import OF_A_LIBRARY

SNAPSHOT_METADATA = ".snapshot_metadata"
"""It commits a snapshot, and lists all of its data."""

_OWN_FILES = r"\.snapshot_metadata|batched/[0-9a-f-]{36}"

_begun_files: dict[str | None, dict[str, int]] = {}
"""For each snapshot in progress, the files that its event loop has begun to write."""


def _began_a_file(frame: Frame, _coroutine: Any) -> None:
    file, place = frame.given.get(1, "write_io"), frame.notes.place
    _begun_files.setdefault(place, {})[f"{place}/{file.path}"] = memoryview(file.buf).nbytes


def _took(frame: Frame, _result: Any) -> None:
    frame.notes.files.update(_begun_files.pop(frame.place, {}))


def _started(frame: Frame, _result: Any) -> None:
    frame.notes.is_pending = True


def _of_a_snapshot(given: Any) -> str | None:
    return place_of(given.args[0].path)


def _calls(module: str = "torchsnapshot.snapshot") -> Iterator[Call]:
    path = argument(1, "path")
    yield Call(module, "Snapshot.take", Role.SAVE, WRITING, path, after=_took, is_essential=True)
    yield Call(module, "Snapshot.async_take", Role.SAVE, COPYING, path, after=_started)
    yield Call(module, "PendingSnapshot._complete_snapshot", Role.SAVE, WRITING, path, after=_took)
    yield Call(module, "PendingSnapshot.wait", Role.WAIT, WAITING, _of_a_snapshot)
    yield Call(module, "Snapshot.restore", Role.LOAD, place=_of_a_snapshot, after=readers.loaded)
    for name, plugin in (("fs", "FS"), ("s3", "S3"), ("gcs", "GCS")):
        plugins, write = f"torchsnapshot.storage_plugins.{name}", f"{plugin}StoragePlugin.write"
        yield Call(plugins, write, Role.PART, WRITING, after=_began_a_file)


TORCHSNAPSHOT = Stack(
    "torchsnapshot",
    "torchsnapshot",
    ("torchsnapshot",),
    tuple(_calls()),
    OF_A_LIBRARY,
    layout=Layout(
        lambda folder: folder.has(_OWN_FILES),
        lambda _: (SNAPSHOT_METADATA,),
        counted=r"(\d+|batched|sharded|replicated)/.*",
        is_complete_list=True,
    ),
    loads_in_place=True,
)
