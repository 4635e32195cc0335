"""What a mount's type tells of it."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptbench import host
from ckptbench.specs.filesystems import (
    HOST_LOCAL,
    IN_MEMORY,
    ON_OWN_DISK,
    OVERLAY,
    durability_of,
    ignores_syncs,
)

_RAM_DISK = re.compile(r"/dev/z?ram\d+")
# These accept O_DIRECT, or an eviction, and may serve a read from memory all the same.
_OWN_CACHE = (*IN_MEMORY, "zfs", "9p", "virtiofs", "gpfs", "hostfs")
# FUSE file systems that are known to write any range of a file in place.
_RANDOM_ACCESS = (
    "fuseblk",
    "fuse.ceph-fuse",
    "fuse.daos",
    "fuse.fuse-overlayfs",
    "fuse.glusterfs",
    "fuse.juicefs",
    "fuse.mergerfs",
    "fuse.quobyte",
)


class MountKind(NamedTuple):
    mount: host.Mount

    @classmethod
    def of(cls, place: str) -> "MountKind":
        return cls(host.mount_of(Path(place)))

    @property
    def is_fuse(self) -> bool:
        return self.mount.filesystem.startswith("fuse")

    @property
    def may_be_bucket(self) -> bool:
        """No probe can rule that out: gcsfuse takes any write, and stages it on the local disk."""
        return self.is_fuse and self.mount.filesystem not in _RANDOM_ACCESS

    @property
    def is_on_own_disk(self) -> bool:
        """Whether opening a file asks no server."""
        return self.mount.filesystem in ON_OWN_DISK

    @property
    def is_local(self) -> bool:
        """Whether no network is known to lie between this host and the storage."""
        return self.mount.filesystem in HOST_LOCAL

    @property
    def has_own_cache(self) -> bool:
        if self.mount.filesystem == OVERLAY and (below := self._below()):
            return below.has_own_cache
        return self.is_fuse or self.mount.filesystem in _OWN_CACHE

    @property
    def durability(self) -> str:
        """Say what an fsync means here, as `StorageInfo.durability` does."""
        _, filesystem, options, source = self.mount
        if _RAM_DISK.fullmatch(source) or ignores_syncs(filesystem, options):
            return "none"
        own, below = durability_of(filesystem, options), self._below()
        return below.durability if below and (own == "fsync" or filesystem == OVERLAY) else own

    def _below(self) -> "MountKind | None":
        """Find the mount that an overlay or a loop device writes to. A container cannot see it."""
        path = ""
        if upper := re.search(r"\bupperdir=(/[^,]*)", self.mount.options):
            path = upper[1]
        elif self.mount.source.startswith("/dev/loop"):
            with suppress(OSError):
                device = Path("/sys/block", os.path.basename(self.mount.source))
                path = (device / "loop/backing_file").read_text().strip()
        below = MountKind.of(path) if os.path.exists(path) else None
        return below if below != self else None
