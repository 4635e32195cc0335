"""torchsnapshot's `Snapshot`."""

from __future__ import annotations

from .declaration import Stack
from .layouts import Layout
from .plain import OF_OWN_CODE

SNAPSHOT_METADATA = ".snapshot_metadata"
"""It commits a snapshot, and lists all of its data."""

_OWN_FILES = r"\.snapshot_metadata|batched/[0-9a-f-]{36}"

TORCHSNAPSHOT = Stack(
    "torchsnapshot",
    "torchsnapshot",
    ("torchsnapshot",),
    (),
    OF_OWN_CODE,
    layout=Layout(
        lambda folder: folder.has(_OWN_FILES),
        lambda _: (SNAPSHOT_METADATA,),
        counted=r"(\d+|batched|sharded|replicated)/.*",
        is_complete_list=True,
    ),
)
