"""Any mounted file system: parallel direct I/O, or buffered I/O with eviction."""

import errno
import fcntl
import os
import resource
import shutil
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from ckptbench import host
from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends import posix
from ckptbench.backends.base import Backend, Upload, too_short
from ckptbench.backends.meter import Meter
from ckptbench.errors import MissingError, RejectedError, StorageError
from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target
from ckptbench.redaction import SECRET_NAME
from ckptbench.units import KIB
from ckptbench.workloads.image import PAGE_BYTES

IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")

# A smaller file goes through the page cache, where its write and its sync are one disk request.
_DIRECT_FROM_BYTES = 64 * KIB
_MOST_IN_A_BATCH = 64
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
# These accept O_DIRECT, or an eviction, and may serve a read from memory all the same.
_OWN_CACHE = (*IN_MEMORY, "zfs", "9p", "virtiofs", "gpfs", "hostfs")
# Follows no link, and does not wait for a pipe.
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW


class LocalBackend(Backend):
    max_parts = 2**40
    delete_batch = 64

    def __init__(self, target: Target, config: Config, meter: Meter) -> None:
        super().__init__(target, config, meter)
        self.direct = config.direct
        """Turns false once the file system refuses direct I/O."""
        spare_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        self._batch = max(1, min(_MOST_IN_A_BATCH, spare_files // config.concurrency))

    def path(self, key: str) -> str:
        assert not key.startswith("/") and ".." not in key.split("/"), key
        return f"{self.target.place}/{key}" if key else self.target.place

    def describe(self) -> StorageInfo:
        place = Path(self.target.place)
        existing = next(path for path in (place, *place.parents) if os.path.exists(path))
        mount = host.mount_of(existing)
        fuse = mount.filesystem.startswith("fuse")
        durable = self.config.fsync and mount.filesystem not in IN_MEMORY
        cache = "bypassed" if self.direct else "evicted"
        usage = self.request("inspect", "", partial(shutil.disk_usage, existing))
        options = [o for o in mount.options.split(",") if not ("=" in o and SECRET_NAME.search(o))]
        return StorageInfo(
            filesystem=mount.filesystem,
            mount_point=mount.point,
            mount_options=",".join(options),
            io_mode="direct" if self.direct else "buffered",
            durability="none" if not durable else "unknown" if fuse else "fsync",
            cache="uncontrolled" if fuse or mount.filesystem in _OWN_CACHE else cache,
            free_bytes=usage.free if usage.total else None,
        )

    def put(self, key: str, data: memoryview) -> None:
        self.put_many([(key, data)])

    def batch_for(self, size_bytes: int) -> int:
        return self._batch if size_bytes < _DIRECT_FROM_BYTES else 1

    def put_many(self, files: Iterable[tuple[str, memoryview]]) -> None:
        """Start all files on their way to the device, and then sync each, so the waits overlap."""
        opened: deque[tuple[str, int]] = deque()
        try:
            for key, data in files:
                opened.append((key, fd := self.create(key)))
                self.request("write", key, partial(self._write, fd, data), len(data))
            while opened:
                self.sync(*opened[0])
                self.close(*opened.popleft())
        finally:
            for _, fd in opened:
                with suppress(OSError):
                    os.close(fd)

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        return _FileUpload(self, key, size_bytes)

    def get(self, key: str, offset: int, into: memoryview) -> None:
        def read() -> None:
            fd, direct = self._open_for_load(key)
            try:
                count = (posix.read_direct if direct else posix.read_buffered)(fd, into, offset)
            finally:
                os.close(fd)
            if count < len(into):
                raise too_short(offset + len(into))

        self.request("read", key, read, len(into))

    def size(self, key: str) -> int:
        return self.request("stat", key, lambda: os.lstat(self.path(key)).st_size)

    def listing(self, folder: str) -> dict[str, int]:
        return self.request("list", folder, lambda: dict(self._walk(folder)))

    def folders(self, folder: str) -> list[str]:
        entries = self.request("list", folder, partial(self._entries, folder))
        return sorted(entry.name for entry in entries if entry.is_dir(follow_symlinks=False))

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(MissingError):
                self.request("delete", key, partial(os.unlink, self.path(key)))

    def publish(self, key: str, data: memoryview) -> None:
        temporary = f"{key}.tmp"
        self.put(temporary, data)
        self.request("rename", key, partial(os.replace, self.path(temporary), self.path(key)))
        self._sync_folder(os.path.dirname(key))

    def retract(self, key: str) -> None:
        self.delete([key])
        with suppress(MissingError):
            self._sync_folder(os.path.dirname(key))

    def seal(self, keys: Sequence[str]) -> None:
        parents = {os.path.dirname(key) for key in keys}
        for folder in {above for parent in parents for above in _lineage(parent)}:
            self._sync_folder(folder)

    def evict(self, key: str) -> int:
        def drop() -> int:
            fd = self.open_to_read(key)
            try:
                return posix.evict(fd)
            finally:
                os.close(fd)

        return self.request("evict", key, drop)

    def make_folder(self, folder: str) -> None:
        self.request("create", folder, partial(os.makedirs, self.path(folder), exist_ok=True))
        for above in _lineage(folder):
            self._sync_folder(above)

    def make_subfolder(self, folder: str) -> None:
        self.request("create", folder, partial(self._make_below_target, folder))

    def prune(self, folder: str) -> None:
        if not os.path.islink(self.path(folder)):
            for path, _, _ in os.walk(self.path(folder), topdown=False):
                with suppress(OSError):
                    os.rmdir(path)

    def rename_folder(self, folder: str, name: str) -> bool:
        self.request("rename", folder, partial(os.rename, self.path(folder), self.path(name)))
        self._sync_folder(os.path.dirname(name))
        return True

    def connect(self) -> None:
        posix.bounce_buffer()

    def classify(self, error: Exception) -> StorageError | None:
        if not isinstance(error, OSError):
            return None
        reason = error.strerror or str(error)
        if error.errno in (errno.ENOENT, errno.EISDIR, errno.ELOOP):
            return MissingError(reason)
        if error.errno == errno.EMFILE:
            reason += "; raise `ulimit -n` or lower --concurrency"
        return (RejectedError if error.errno in _REJECTIONS else StorageError)(reason)

    def open_to_read(self, key: str) -> int:
        return os.open(self.path(key), _READ)

    def create(self, key: str) -> int:
        """Open a new file for writing, and make its folders. Returns its descriptor."""

        def open_new() -> int:
            try:
                return os.open(self.path(key), _CREATE, 0o666)
            except FileNotFoundError:
                self._make_below_target(os.path.dirname(key))
                return os.open(self.path(key), _CREATE, 0o666)

        return self.request("create", key, open_new)

    def sync(self, key: str, fd: int) -> None:
        if self.config.fsync:
            self.request("fsync", key, partial(os.fsync, fd))

    def close(self, key: str, fd: int) -> None:
        """Network file systems write, and fail, as late as this."""
        self.request("close", key, partial(os.close, fd))

    def set_direct(self, fd: int, wanted: bool) -> bool:
        if self.direct:
            try:
                fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT if wanted else 0)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self.direct = False
        return wanted and self.direct

    def _write(self, fd: int, data: memoryview) -> None:
        small = len(data) < _DIRECT_FROM_BYTES
        bulk = 0 if small else posix.aligned_bytes(data, 0)
        if bulk and self.set_direct(fd, True):
            posix.preallocate(fd, len(data))
            posix.write_all(fd, data[:bulk], 0)
            if bulk < len(data):
                self.set_direct(fd, False)
                posix.write_all(fd, data[bulk:], bulk)
        else:
            posix.write_all(fd, data, 0)
            if small and self.config.fsync:
                posix.start_writeback(fd)

    def _open_for_load(self, key: str) -> tuple[int, bool]:
        """Open a file for reading. Returns its descriptor, and whether reads bypass the cache."""
        if self.direct:
            try:
                return os.open(self.path(key), _READ | os.O_DIRECT), True
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self.direct = False
        return self.open_to_read(key), False

    def _make_below_target(self, folder: str) -> None:
        """Make a folder and those above it. A target that has vanished must stay an error."""
        for each in _lineage(folder)[1:]:
            with suppress(FileExistsError):
                os.mkdir(self.path(each))

    def _sync_folder(self, folder: str) -> None:
        if self.config.fsync:
            self.request("fsync-dir", folder, partial(posix.sync_folder, self.path(folder)))

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        """Links are never followed, so that no key leads out of the target."""
        if folder and os.path.islink(self.path(folder)):
            return []
        try:
            return list(os.scandir(self.path(folder)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _walk(self, folder: str) -> Iterator[tuple[str, int]]:
        for entry in self._entries(folder):
            key = f"{folder}/{entry.name}" if folder else entry.name
            self.meter.tick()
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    yield from self._walk(key)
                else:
                    yield key, status.st_size


class _FileUpload(Upload):
    """Whole pages go direct, in parallel. What is left over goes through the cache at the end."""

    def __init__(self, backend: LocalBackend, key: str, size_bytes: int | None) -> None:
        self._backend, self._key = backend, key
        self._fd: int | None = backend.create(key)
        self._tails: list[tuple[int, bytes]] = []
        try:
            self._direct = self._call("allocate", self._prepare, size_bytes)
        except StorageError:
            self.abort()
            raise

    def put(self, index: int, offset: int, data: memoryview) -> None:
        self._call("write", self._write, data, offset, size_bytes=len(data))

    def finish(self) -> Sequence[str]:
        assert self._fd is not None
        for offset, tail in self._tails:
            self._backend.set_direct(self._fd, False)
            self._call("write", posix.write_all, memoryview(tail), offset, size_bytes=len(tail))
        self._backend.sync(self._key, self._fd)
        self._close()
        return ()

    def abort(self) -> None:
        self._close()
        self._backend.delete([self._key])

    def _close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            self._backend.close(self._key, fd)

    def _call(
        self, op: str, call: Callable[..., object], *arguments: object, size_bytes: int = 0
    ) -> object:
        return self._backend.request(op, self._key, partial(call, self._fd, *arguments), size_bytes)

    def _prepare(self, fd: int, size_bytes: int | None) -> bool:
        if size_bytes:
            posix.preallocate(fd, size_bytes)
        return self._backend.set_direct(fd, True)

    def _write(self, fd: int, data: memoryview, offset: int) -> None:
        bulk = len(data) - len(data) % PAGE_BYTES if self._direct else len(data)
        if not self._direct or posix.aligned_bytes(data, offset):
            posix.write_all(fd, data[:bulk], offset)
        else:
            bounce = posix.bounce_buffer()
            for start in range(0, bulk, len(bounce)):
                size = min(len(bounce), bulk - start)
                bounce[:size] = data[start : start + size]
                posix.write_all(fd, bounce[:size], offset + start)
        if bulk < len(data):
            self._tails.append((offset + bulk, bytes(data[bulk:])))


def _lineage(folder: str) -> list[str]:
    """List a folder and those above it, from the target down."""
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:depth]) for depth in range(len(parts) + 1)]
