"""Any mounted file system: parallel direct I/O, or what a mount allows in its place."""

import os
import shutil
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

from msgspec import structs

from ckptbench import host
from ckptbench.analysis.schema import StorageInfo
from ckptbench.backends.base import UNFINISHED, Upload, too_short
from ckptbench.backends.local import lustre, posix
from ckptbench.backends.local.files import SMALL_BYTES, PosixFiles, lineage
from ckptbench.backends.local.fileupload import FileUpload
from ckptbench.backends.meter import Meter
from ckptbench.errors import MissingError, StorageError
from ckptbench.planning.targets import Target
from ckptbench.redaction import SECRET_NAME
from ckptbench.specs.storesettings import TransferSettings


class LocalBackend(PosixFiles):
    max_parts = 2**40
    delete_batch = 64

    def __init__(self, target: Target, config: TransferSettings, meter: Meter) -> None:
        super().__init__(target, config, meter)
        self._renames = True
        self._held = threading.local()

    @cached_property
    def _of_the_mount(self) -> StorageInfo:
        """Look once: after a mount has gone, its folder would tell of the disk beneath it."""
        place, mount = Path(self.target.place), self.kind.mount
        existing = next(path for path in (place, *place.parents) if os.path.exists(path))
        usage = self.request("inspect", "", partial(shutil.disk_usage, existing))
        options = [o for o in mount.options.split(",") if not ("=" in o and SECRET_NAME.search(o))]
        striping = lustre.striping_of(existing)
        return StorageInfo(
            filesystem=mount.filesystem,
            mount_point=mount.point,
            mount_options=",".join(options),
            durability=self.kind.durability if self.config.fsync else "none",
            free_bytes=usage.free if usage.total else None,
            striping=striping,
            storage_targets=lustre.storage_targets(mount.source) if striping else None,
        )

    def describe(self) -> StorageInfo:
        adaptations = {
            "each file is written and read in order, with files in parallel (--file-order)": (
                self.ordered_parts and self.config.file_order == "auto"
            ),
            "it cannot rename, so a manifest is committed by a second copy": not self._renames,
            "it refused O_DIRECT, so I/O is buffered": self.config.direct and not self.direct,
        }
        cache = "bypassed" if self.direct else "evicted"
        return structs.replace(
            self._of_the_mount,
            io_mode="direct" if self.direct and not self.ordered_parts else "buffered",
            cache="uncontrolled" if self.kind.has_own_cache else cache,
            dirty_limit_bytes=host.dirty_limit_bytes(self._of_the_mount.mount_point or "/"),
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
        for folder in {above for parent in parents for above in lineage(parent)}:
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
        if folder:
            self.request("create", folder, partial(self._make_below_target, folder))
        else:
            self.request("create", "", partial(os.makedirs, self.path(""), exist_ok=True))

    def prune(self, folder: str) -> None:
        if not os.path.islink(self.path(folder)):
            for path, _, _ in os.walk(self.path(folder), topdown=False):
                with suppress(OSError):
                    os.rmdir(path)

    def rename_folder(self, folder: str, name: str) -> bool:
        if self.kind.may_be_bucket:  # It would refuse, or move one file after another.
            return False
        self.request("rename", folder, partial(os.rename, self.path(folder), self.path(name)))
        self.seal([name])
        return True

    def connect(self) -> None:
        posix.bounce_buffer()
        _ = self.kind, self.ordered_parts  # Look the mount up before any clock runs.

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
