"""What an fsync means on a file system, as far as its type and its mount options tell."""

IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
OVERLAY = "overlay"
ON_OWN_DISK = ("ext4", "ext3", "xfs", "btrfs", "f2fs")
HOST_LOCAL = (*ON_OWN_DISK, *IN_MEMORY, OVERLAY, "ext2", "bcachefs", "jfs", "zfs")
"""No other host sees these, unless this one exports them."""
# On these an fsync returns only when the disk, or the server, has said that the data is safe.
_SYNCING = (
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "bcachefs", "jfs", "zfs", "gfs2", "ocfs2"),
    *("nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "gpfs", "beegfs", "wekafs", "panfs"),
)
# With these it may return while the data is in the cache of a disk or a server.
_WITHOUT_FLUSH = {"nobarrier", "barrier=0", "fsync_mode=nobarrier", "nostrictsync"}


def ignores_syncs(filesystem: str, options: str) -> bool:
    return filesystem == OVERLAY and bool({"volatile", "fsync=volatile"} & {*options.split(",")})


def durability_of(filesystem: str, options: str) -> str:
    """Give `fsync`, `none` or `unknown`, as `StorageInfo.durability` does."""
    if filesystem in IN_MEMORY or ignores_syncs(filesystem, options):
        return "none"
    if filesystem in _SYNCING and not _WITHOUT_FLUSH & {*options.split(",")}:
        return "fsync"
    return "unknown"
