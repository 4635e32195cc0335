"""Single files on a file system: open, write and read them, with direct I/O where it works."""

import errno
import fcntl
import os
from contextlib import suppress
from functools import cached_property, partial

from ckptbench.backends.base import Backend
from ckptbench.backends.local import posix
from ckptbench.backends.local.mounts import MountKind
from ckptbench.backends.meter import Meter
from ckptbench.errors import MissingError, RejectedError, StorageError
from ckptbench.planning.targets import Target
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.units import KIB

SMALL_BYTES = 64 * KIB
"""Below this size, what a request costs matters more than its bytes."""

_REJECTIONS = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EMFILE,
    errno.ENOTDIR,
    errno.EEXIST,
    errno.ENAMETOOLONG,
)
# Follows no link, and does not wait for a pipe.
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class PosixFiles(Backend):
    """The calls that `LocalBackend`, its uploads and its batches are made of."""

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(target, config, meter)
        self.direct = config.direct
        """Turns false once the file system refuses direct I/O."""

    @cached_property
    def kind(self) -> MountKind:
        return MountKind.of(self.target.place)

    @cached_property
    def ordered_parts(self) -> bool:  # type: ignore[override]
        """Whether each file is written, and read, from its start to its end by one thread."""
        order = self.config.file_order
        return self.kind.may_be_bucket if order == "auto" else order == "sequential"

    def path(self, key: str) -> str:
        assert not key.startswith("/") and (".." not in key or ".." not in key.split("/")), key
        return f"{self.target.place}/{key}" if key else self.target.place

    def classify(self, error: Exception) -> StorageError | None:
        if not isinstance(error, OSError):
            return None
        reason = error.strerror or str(error)
        if error.errno in (errno.ENOENT, errno.EISDIR, errno.ELOOP):
            return MissingError(reason)
        if error.errno == errno.EMFILE:
            reason += "; raise `ulimit -n` or lower --concurrency"
        return RejectedError(reason) if error.errno in _REJECTIONS else StorageError(reason)

    def failure(self, op: str, key: str, error: OSError) -> StorageError:
        cause = self.classify(error)
        assert cause
        final = type(cause)(f"cannot {op} {self.url(key)}: {cause}")
        final.reason = str(cause)
        return final

    def open_to_read(self, key: str) -> int:
        return os.open(self.path(key), _READ)

    def create(self, key: str, *, direct: bool) -> int:
        """BeeGFS looks for `O_DIRECT` only here, and ignores a later change."""

        def create() -> int:
            if direct and self.direct:
                try:
                    return self.open_new(key, posix.CREATE | os.O_DIRECT)
                except OSError as error:
                    if error.errno != errno.EINVAL:
                        raise
                    self.direct = False
            return self.open_new(key)

        return self.request("create", key, create)

    def open_new(self, key: str, flags: int = posix.CREATE) -> int:
        """Open a new file for writing, and make its folders. Returns its descriptor."""
        try:
            return os.open(self.path(key), flags, 0o666)
        except FileNotFoundError:
            self._make_below_target(os.path.dirname(key))
        except OSError:
            if not (self.kind.may_be_bucket and os.path.isfile(self.path(key))):
                raise
            os.unlink(self.path(key))  # It may forbid an overwrite, and allow a delete.
        return os.open(self.path(key), flags, 0o666)

    def sync(self, key: str, fd: int) -> None:
        if self.config.fsync:
            self.request("fsync", key, partial(os.fsync, fd))

    def close(self, key: str, fd: int) -> None:
        """Network file systems write, and fail, as late as this."""
        self.request("close", key, partial(os.close, fd))

    def write_all(self, fd: int, data: memoryview, offset: int) -> None:
        """Write, and do so again through the cache if the write itself refuses direct I/O."""
        try:
            posix.write_all(fd, data, offset)
        except OSError as error:
            self._give_up_direct(fd, error)
            posix.write_all(fd, data, offset)

    def write_tail(self, fd: int, data: memoryview, offset: int) -> None:
        """Write what is no whole page, through the cache."""
        fcntl.fcntl(fd, fcntl.F_SETFL, 0)
        self.write_all(fd, data, offset)

    def _read(self, fd: int, into: memoryview, offset: int) -> int:
        read = posix.read_direct if self.direct else posix.read_buffered
        try:
            return read(fd, into, offset)
        except OSError as error:
            self._give_up_direct(fd, error)
            return posix.read_buffered(fd, into, offset)

    def _give_up_direct(self, fd: int, error: OSError) -> None:
        if error.errno != errno.EINVAL or not self.config.direct:
            raise error
        if posix.is_direct(fd):  # Otherwise only a tail was refused.
            self.direct = False
        posix.reopen_buffered(fd)

    def _open_for_load(self, key: str) -> int:
        if self.direct:
            try:
                return os.open(self.path(key), _READ | os.O_DIRECT)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self.direct = False
        return self.open_to_read(key)

    def _make_below_target(self, folder: str) -> None:
        """Make a folder and those above it. A target that has vanished must stay an error."""
        if self.kind.may_be_bucket and os.path.ismount(self.kind.mount.point):
            # A bucket's empty folder is known to one host at most, and goes with its last file.
            os.makedirs(self.path(folder), exist_ok=True)
        for each in lineage(folder)[1:]:
            with suppress(FileExistsError):
                os.mkdir(self.path(each))


def lineage(folder: str) -> list[str]:
    """List a folder and those above it, from the target down."""
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:depth]) for depth in range(len(parts) + 1)]
