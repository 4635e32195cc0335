"""Any mounted file system: parallel direct I/O, or what a mount allows in its place."""

import errno
import fcntl
import os
import resource
import shutil
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

from msgspec import structs

from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends.base import SMALL_BYTES, UNFINISHED, Backend, Read, Upload, too_short
from ckptbench.backends.local import lustre, posix
from ckptbench.backends.local.batchreader import BatchReader
from ckptbench.backends.local.batchwriter import write_batch
from ckptbench.backends.local.fileupload import FileUpload
from ckptbench.backends.local.mounts import MountKind
from ckptbench.backends.meter import Meter
from ckptbench.errors import MissingError, RejectedError, StorageError
from ckptbench.planning.targets import Target
from ckptbench.redaction import SECRET_NAME
from ckptbench.specs.storesettings import TransferSettings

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
# Follows no link, and does not wait for a pipe.
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class LocalBackend(Backend):
    max_parts = 2**40
    delete_batch = 64

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(target, config, meter)
        self.direct = config.direct
        """Turns false once the file system refuses direct I/O."""
        self._renames = True
        self._held = threading.local()
        spare_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        self._batch = max(1, min(_MOST_IN_A_BATCH, spare_files // config.concurrency))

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

    def describe(self) -> StorageInfo:
        place, mount = Path(self.target.place), self.kind.mount
        existing = next(path for path in (place, *place.parents) if os.path.exists(path))
        usage = self.request("inspect", "", partial(shutil.disk_usage, existing))
        options = [o for o in mount.options.split(",") if not ("=" in o and SECRET_NAME.search(o))]
        striping = lustre.striping_of(existing)
        info = StorageInfo(
            filesystem=mount.filesystem,
            mount_point=mount.point,
            mount_options=",".join(options),
            durability=self.kind.durability if self.config.fsync else "none",
            free_bytes=usage.free if usage.total else None,
            striping=striping,
            storage_targets=lustre.storage_targets(mount.source) if striping else None,
        )
        return self.revised(info)

    def revised(self, info: StorageInfo) -> StorageInfo:
        adaptations = {
            "each file is written and read in order, with files in parallel (--file-order)": (
                self.ordered_parts and self.config.file_order == "auto"
            ),
            "it cannot rename, so a manifest is committed by a second copy": not self._renames,
            "it refused direct I/O, so I/O is buffered": self.config.direct and not self.direct,
        }
        cache = "bypassed" if self.direct else "evicted"
        return structs.replace(
            info,
            io_mode="direct" if self.direct and not self.ordered_parts else "buffered",
            cache="uncontrolled" if self.kind.has_own_cache else cache,
            adaptations=[text for text, applies in adaptations.items() if applies],
        )

    def put(self, key: str, data: memoryview) -> None:
        # A small file goes through the page cache, where its write and sync are one disk request.
        small = len(data) < SMALL_BYTES
        # The kernel may hand the pieces of one direct write to a FUSE mount in any order.
        bulk = 0 if small or self.ordered_parts else posix.aligned_bytes(data, 0)
        fd = self.create(key, direct=bool(bulk))
        try:
            self.request("write", key, partial(self._write, fd, data, bulk), len(data))
            self.sync(key, fd)
        except BaseException:
            with suppress(OSError):
                os.close(fd)
            raise
        self.close(key, fd)

    def batch_for(self, size_bytes: int) -> int:
        return self._batch if size_bytes < SMALL_BYTES and self._takes_batches else 1

    def put_many(self, files: Iterable[tuple[str, memoryview]]) -> None:
        batch = list(files)
        return write_batch(self, batch) if len(batch) > 1 else super().put_many(batch)

    @property
    def _takes_batches(self) -> bool:
        """A batch goes past single requests, which `--inject` or a subclass may want to see."""
        return type(self) is LocalBackend and not (self.meter.after_request or self.ordered_parts)

    def failure(self, op: str, key: str, error: OSError) -> StorageError:
        cause = self.classify(error)
        assert cause
        final = type(cause)(f"cannot {op} {self.url(key)}: {cause}")
        final.reason = str(cause)
        return final

    def begin(self, key: str, size_bytes: int | None) -> Upload:
        return FileUpload(self, key, size_bytes)

    def get(self, key: str, offset: int, into: memoryview) -> None:
        def read() -> None:
            held: dict[str, int] | None = getattr(self._held, "files", None)
            fd = held[key] if held and key in held else self._open_for_load(key)
            try:
                count = self._read(fd, into, offset)
            finally:
                if held is None:
                    os.close(fd)
                else:
                    held[key] = fd
            if count < len(into):
                raise too_short(offset + len(into))

        self.request("read", key, read, len(into))

    def reads_at_once(self) -> int:
        return self._batch if self.direct and self._takes_batches and self._reader else 1

    def get_many(self, reads: Sequence[Read]) -> None:
        """What fails in the batch is read again alone, which adapts to the error or names it."""
        for key, offset, into in self._reader.read(reads) if self._reader else reads:
            self.get(key, offset, into)

    @cached_property
    def _reader(self) -> BatchReader | None:
        if not (self.direct and self.kind.is_on_own_disk and self._batch > 1):
            return None
        reader = BatchReader(self.target.place, self.meter, self._batch)
        return reader if reader.works else None

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Inside this, the thread's reads of a file share one descriptor, and so one read-ahead."""
        self._held.files = {}
        try:
            yield
        finally:
            for fd in vars(self._held).pop("files").values():
                os.close(fd)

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
        """Without rename, the whole first copy shows a reader whether the second was cut off."""
        first_copy = key + UNFINISHED
        self.put(first_copy, data)
        if not self._renamed(first_copy, key):
            self.put(key, data)
            self.delete([first_copy])
        self._sync_folder(os.path.dirname(key))

    def retract(self, key: str) -> None:
        self.delete([key])
        with suppress(MissingError):
            self._sync_folder(os.path.dirname(key))

    def seal(self, keys: Sequence[str]) -> None:
        parents = {key.rpartition("/")[0] for key in keys}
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
        if self.kind.may_be_bucket:  # It would refuse, or move one file after another.
            return False
        self.request("rename", folder, partial(os.rename, self.path(folder), self.path(name)))
        self._sync_folder(os.path.dirname(name))
        return True

    def connect(self) -> None:
        posix.bounce_buffer()
        self.batch_for(0)  # Looks the mount up.
        self.reads_at_once()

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
        try:
            return (posix.read_direct if self.direct else posix.read_buffered)(fd, into, offset)
        except OSError as error:
            self._give_up_direct(fd, error)
            return posix.read_buffered(fd, into, offset)

    def _give_up_direct(self, fd: int, error: OSError) -> None:
        if error.errno != errno.EINVAL or not self.config.direct:
            raise error
        if posix.is_direct(fd):  # Otherwise only a tail was refused.
            self.direct = False
        posix.reopen_buffered(fd)

    def _renamed(self, key: str, name: str) -> bool:
        """Rename a file. A FUSE mount that fails to, and still has the file, is not asked again."""
        if self._renames:
            try:
                self.request("rename", name, partial(os.replace, self.path(key), self.path(name)))
            except StorageError:
                if not (self.kind.is_fuse and os.path.isfile(self.path(key))):
                    raise
                self._renames = False
        return self._renames

    def _write(self, fd: int, data: memoryview, bulk: int) -> None:
        if bulk and posix.is_direct(fd):
            posix.preallocate(fd, len(data))
            self.write_all(fd, data[:bulk], 0)
            if bulk < len(data):
                self.write_tail(fd, data[bulk:], bulk)
        else:
            posix.write_all(fd, data, 0)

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


def _lineage(folder: str) -> list[str]:
    """List a folder and those above it, from the target down."""
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:depth]) for depth in range(len(parts) + 1)]
