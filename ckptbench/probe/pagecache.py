"""Ask the kernel how much of a file is only in memory. Nothing here syncs or evicts."""

from __future__ import annotations

import ctypes
import fcntl
import functools
import mmap
import os
import re
import struct
from typing import NamedTuple

from .process import read

_SYS_CACHESTAT = 451  # The same on x86 and Arm.
_FS_IOC_FIEMAP = 0xC020660B
_FIEMAP_HEAD, _FIEMAP_EXTENT = struct.Struct("=QQIII4x"), struct.Struct("=QQQ16xI12x")
_EXTENTS_A_CALL, _LAST_EXTENT = 512, 0x1
_DELAYED_OR_UNWRITTEN = 0x4 | 0x800
_MADV_POPULATE_READ, _SAMPLED_PAGES = 22, 32

_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs")
# Others, such as GPFS, ZFS and FUSE, keep data in a cache of their own.
_IN_PAGE_CACHE = (*_LOCAL, "lustre", "ceph")
_WITH_EXTENTS = (*_LOCAL, "overlay")
_FLUSHED_AT_CLOSE = ("nfs", "nfs4")
_IN_MEMORY = ("tmpfs", "ramfs")


class Mount(NamedTuple):
    point: str = ""
    filesystem: str = "unknown"
    options: str = ""

    @property
    def is_memory(self) -> bool:
        return self.filesystem in _IN_MEMORY

    @property
    def is_of_one_host(self) -> bool:
        return self.filesystem in (*_WITH_EXTENTS, *_IN_MEMORY)


@functools.lru_cache(maxsize=64)
def mount_of(folder: str) -> Mount:
    found = Mount()
    for line in read("/proc/self/mounts").splitlines():
        _, point, filesystem, options, *_ = line.split(" ")
        point = point.replace("\\040", " ")
        holds_it = f"{folder}/".startswith(point.rstrip("/") + "/")
        if holds_it and len(point) >= len(found.point):
            found = Mount(point, filesystem, options)
    return found


def unsynced_bytes(path: str, size_bytes: int, mount: Mount) -> int | None:
    """Count the bytes of a closed file that a crash would lose. `None` if that cannot be seen."""
    if mount.is_memory:
        return size_bytes
    if mount.filesystem in _FLUSHED_AT_CLOSE:
        return 0
    if mount.filesystem not in (*_IN_PAGE_CACHE, *_WITH_EXTENTS):
        return None
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        count = dirty_bytes(descriptor) if mount.filesystem in _IN_PAGE_CACHE else None
        if count is None and mount.filesystem in _WITH_EXTENTS:
            count = unplaced_bytes(descriptor)
            # Extents do not show data that was written over older data.
            overwritten = mapped_dirty_bytes(descriptor, size_bytes)
            count = (count or None) if overwritten is None else max(count or 0, overwritten)
    finally:
        os.close(descriptor)
    return None if count is None else min(count, size_bytes)


def dirty_bytes(descriptor: int, end: int = 0) -> int | None:
    """Count the pages that are dirty or being written, up to any `end`. `None` before Linux 6.5."""
    span, pages = (ctypes.c_uint64 * 2)(0, end), (ctypes.c_uint64 * 5)()
    if _libc().syscall(ctypes.c_long(_SYS_CACHESTAT), descriptor, span, pages, 0):
        return None
    _, dirty, being_written, *_ = pages
    return int(dirty + being_written) * mmap.PAGESIZE


def unplaced_bytes(descriptor: int, end: int = 2**63 - 1) -> int | None:
    """Count the bytes of a new file for which the device holds nothing yet, by its extents."""
    total = offset = 0
    while True:
        head = _FIEMAP_HEAD.pack(offset, end - offset, 0, 0, _EXTENTS_A_CALL)
        request = bytearray(head + bytes(_FIEMAP_EXTENT.size * _EXTENTS_A_CALL))
        try:
            fcntl.ioctl(descriptor, _FS_IOC_FIEMAP, request)
        except OSError:
            return None
        count = _FIEMAP_HEAD.unpack_from(request)[3]
        extents = list(_FIEMAP_EXTENT.iter_unpack(request[_FIEMAP_HEAD.size :]))[:count]
        for start, _, length, flags in extents:
            offset = start + length
            if flags & _DELAYED_OR_UNWRITTEN:
                total += length
        if not extents or extents[-1][3] & _LAST_EXTENT or offset >= end:
            return total


def mapped_dirty_bytes(descriptor: int, size_bytes: int) -> int | None:
    """Estimate the dirty bytes from a sample of mapped pages. `None` before Linux 5.14.

    Unlike `cachestat`, a mapping reaches the pages of the real file below an overlay.
    """
    if not size_bytes:
        return 0
    libc, length = _libc(), ctypes.c_size_t(size_bytes)
    address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
    if address == ctypes.c_void_p(-1).value:
        return None
    try:
        libc.madvise(ctypes.c_void_p(address), length, mmap.MADV_RANDOM)
        last_page = (size_bytes - 1) // mmap.PAGESIZE
        for page in {last_page * number // _SAMPLED_PAGES for number in range(_SAMPLED_PAGES + 1)}:
            start = ctypes.c_void_p(address + page * mmap.PAGESIZE)
            if libc.madvise(start, ctypes.c_size_t(1), _MADV_POPULATE_READ):
                return None
        found = re.search(rf"^0*{address:x}-.*?^VmFlags", read("/proc/self/smaps"), re.M | re.S)
    finally:
        libc.munmap(ctypes.c_void_p(address), length)
    kib = {name: int(n) for name, n in re.findall(r"(\w+): +(\d+) kB", found[0] if found else "")}
    if not kib.get("Rss"):
        return None
    return size_bytes * (kib["Shared_Dirty"] + kib["Private_Dirty"]) // kib["Rss"]


@functools.lru_cache(maxsize=None)
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    return libc
