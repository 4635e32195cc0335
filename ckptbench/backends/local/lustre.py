"""Read how Lustre stripes a folder's new files, from its `lustre.lov` attribute."""

import os
import struct
from contextlib import suppress
from pathlib import Path

from ckptbench.analysis.schema import Striping

_COMPOSITE = 0x0BD60BD0
_ALL_TARGETS = 0xFFFF - 32  # From here up a count means every target, once or several times.
# The parts of `lov_user_md`, `lov_comp_md_v1` and `lov_comp_md_entry_v1` that are used.
_PLAIN, _HEADER, _ENTRY = (
    struct.Struct("<24xIH"),
    struct.Struct("<I10xH16x"),
    struct.Struct("<8xQ8xI20x"),
)


def striping_of(folder: Path) -> list[Striping]:
    """List a folder's layout, or else that of a file in it. Other file systems have none."""
    with suppress(OSError, struct.error):
        try:
            return _parse(os.getxattr(folder, "lustre.lov"))
        except OSError:
            for file in folder.glob("ckptbench-*/.ckptbench-run.json"):
                return _parse(os.getxattr(file, "lustre.lov"))
    return []


def storage_targets(mount_source: str) -> int | None:
    """Count the storage targets (OSTs) of the file system that is mounted as `HOST:/NAME`."""
    name = mount_source.rpartition(":/")[2].partition("/")[0]
    for root in ("/sys/fs/lustre/lov", "/proc/fs/lustre/lov"):
        for count in Path(root).glob(f"{name}-clilov-*/numobd"):
            with suppress(OSError, ValueError):
                return int(count.read_text())
    return None


def _parse(layout: bytes) -> list[Striping]:
    magic, entries = _HEADER.unpack_from(layout)
    if magic != _COMPOSITE:
        return [_plain(layout, 0, 0)]
    starts = range(_HEADER.size, _HEADER.size + entries * _ENTRY.size, _ENTRY.size)
    return [_plain(layout, *_ENTRY.unpack_from(layout, start)) for start in starts]


def _plain(layout: bytes, from_bytes: int, offset: int) -> Striping:
    size_bytes, count = _PLAIN.unpack_from(layout, offset)
    count = None if count >= _ALL_TARGETS else max(count, 1)
    return Striping(from_bytes=from_bytes, count=count, size_bytes=size_bytes)
