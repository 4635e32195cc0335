"""What a mount's type tells of it."""

from pathlib import Path
from typing import NamedTuple

from ckptbench import host

IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
# These accept O_DIRECT, or an eviction, and may serve a read from memory all the same.
_OWN_CACHE = (*IN_MEMORY, "zfs", "9p", "virtiofs", "gpfs", "hostfs")
_ON_OWN_DISK = ("ext4", "ext3", "xfs", "btrfs", "f2fs")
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
        return self.mount.filesystem in _ON_OWN_DISK

    @property
    def has_own_cache(self) -> bool:
        return self.is_fuse or self.mount.filesystem in _OWN_CACHE

    @property
    def durability(self) -> str:
        """Say what an fsync means here, as `StorageInfo.durability` does."""
        if self.mount.filesystem in IN_MEMORY:
            return "none"
        return "unknown" if self.is_fuse else "fsync"
