"""A power cut with no root: take from our own folder what the kernel has not written to the device.

It is one possible outcome. Every rename and deletion stands, and a file ends at its first
unwritten page.
"""

import mmap
import os
from bisect import bisect_left

from ckptbench.commands.drill.job.faults import SkippedError
from ckptbench.commands.drill.job.folder import TrialFolder
from ckptbench.probe import pagecache

_LARGEST_FOLIO_BYTES = 2 * 2**20


def check_is_local(folder: TrialFolder) -> None:
    if folder.is_bucket:
        raise SkippedError("a bucket does not report what has reached its disks")
    mount = pagecache.mount_of(folder.place)
    if mount.is_memory:
        raise SkippedError(f"{mount.filesystem} is in memory, so a power cut would lose all of it")
    if not mount.is_of_one_host:
        raise SkippedError(f"this host cannot see what a mount of {mount.filesystem} has stored")


def check_knowable(folder: TrialFolder) -> None:
    check_is_local(folder)
    descriptor = os.open(folder.place, os.O_RDONLY)
    try:
        if pagecache.dirty_bytes(descriptor) is None:
            raise SkippedError(
                "the kernel does not report which pages are dirty; that needs Linux 6.5"
            )
    finally:
        os.close(descriptor)


def unwritten_in(folder: TrialFolder) -> dict[str, int]:
    """Find the files that are not all on the device, each with the bytes that are."""
    is_overlay = pagecache.mount_of(folder.place).filesystem == "overlay"
    kept, listing = {}, folder.listing()
    for name, file in listing.items():
        with open(os.path.join(folder.place, name), "rb") as opened:
            size_bytes = _written_bytes(opened.fileno(), name, file.size_bytes, is_overlay)
            links = os.fstat(opened.fileno()).st_nlink
        if size_bytes < file.size_bytes:
            if links > list(listing.values()).count(file):
                raise SkippedError(f"{name} has a hard link outside the drill's folder")
            kept[name] = size_bytes
    return kept


def take_away(folder: TrialFolder, kept: dict[str, int]) -> None:
    for name, size_bytes in kept.items():
        descriptor = os.open(os.path.join(folder.place, name), os.O_WRONLY | os.O_NOFOLLOW)
        try:
            os.ftruncate(descriptor, size_bytes)
        finally:
            os.close(descriptor)


def _written_bytes(descriptor: int, name: str, size_bytes: int, is_overlay: bool) -> int:
    # An overlay's own files have no pages, but it passes on the question for their extents.
    count = pagecache.unplaced_bytes if is_overlay else pagecache.dirty_bytes
    unplaced_bytes = pagecache.unplaced_bytes(descriptor)
    if (unwritten_bytes := count(descriptor)) is None:
        raise SkippedError(f"the kernel does not tell how much of {name} is written")
    if is_overlay:  # Extents do not show data that was written over older data.
        overwritten_bytes = pagecache.mapped_dirty_bytes(descriptor, size_bytes)
        if not unwritten_bytes and overwritten_bytes != 0:
            raise SkippedError(f"{name} was changed in place, and its older bytes cannot be read")
    if not unwritten_bytes:
        return size_bytes
    # An append also changes the last page that the device has.
    if unplaced_bytes is not None and unwritten_bytes > unplaced_bytes + _LARGEST_FOLIO_BYTES:
        raise SkippedError(f"{name} was changed in place, and its older bytes cannot be read")
    ends = range(mmap.PAGESIZE, size_bytes + mmap.PAGESIZE, mmap.PAGESIZE)
    return mmap.PAGESIZE * bisect_left(ends, True, key=lambda end: bool(count(descriptor, end)))
