"""The files outside a trial's folder: the user's checkpoints, and what the job writes there."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePath

from ckptbench.commands.drill.job.folder import FolderView
from ckptbench.commands.drill.job.history import LEAST_SHARE_OF_WEIGHTS
from ckptbench.commands.drill.job.hosts.scratch import Scratch
from ckptbench.commands.drill.job.hosts.syscalls import Syscall
from ckptbench.units import MIB

_CHECKPOINT_ENDINGS = (".pt", ".pth", ".ckpt", ".safetensors", ".distcp")
_CACHES = {".cache", "__pycache__", ".triton", ".nv"}
_NO_STORAGE = ("/dev/", "/proc/", "/sys/", "/memfd:")
_LEAST_COPY_BYTES = 2**14
_MOST_FILES_SEARCHED = 10_000


@dataclass
class Write:
    """A file outside that the job has opened to write, or given its name."""

    began_s: float = field(default_factory=time.monotonic)
    size_bytes: int = 0
    changed_s: float = field(default_factory=time.monotonic)


class Outside:
    """Judges one start's system calls before they run."""

    def __init__(self, folder: FolderView, scratch: Scratch) -> None:
        self._folder, self._scratch, self._created = folder, scratch, scratch.created_outside
        self._linked: dict[tuple[int, int], str] = {}
        """By device and inode, the user's files to which the job has made a hard link."""
        self.writes: dict[str, Write] = {}
        """Those since the first step. Before it, a job opens its logs and fills its caches."""
        self.is_training = False

    def is_the_drills(self, path: str) -> bool:
        return self._folder.name_of(path) is not None or self._scratch.holds(path)

    def holds(self, path: str) -> bool:
        is_kept_in_memory = path.startswith("/dev/shm/") and _is_named_as_checkpoint(path)
        is_storage = is_kept_in_memory or not path.startswith(_NO_STORAGE)
        return is_storage and not self.is_the_drills(path)

    def victim_of(self, call: Syscall) -> str | None:
        """Name the user's checkpoint that a call would overwrite, move or delete."""
        if call.kind == "open":
            return self._victim_of_open(call)
        if call.kind in ("rename", "unlink"):
            files = (file for path in filter(self.holds, call.paths) for file in _files_at(path))
            return next(filter(self._is_users_checkpoint, files), None)
        return None

    def note(self, call: Syscall) -> None:
        """Take in a call that will run."""
        if call.kind in ("mkdir", "symlink", "sync"):
            return
        source, path = call.paths[0], call.paths[-1]
        if call.kind == "open":
            path = os.path.realpath(path)
        if call.kind == "link" and self.holds(os.path.realpath(source)):
            with suppress(OSError):
                self._linked[_inode(source)] = os.path.realpath(source)
        if call.kind == "unlink" or not self.holds(path):
            return
        is_new = not os.path.lexists(path)
        if is_new:
            self._created.add(path)
        if self.is_training and (is_new or _replaces(call)) and not call.flags & os.O_APPEND:
            self.writes[path] = Write()

    def written_checkpoint(self, weight_bytes: int) -> str | None:
        """Find a file that the job has written outside, and that may hold its state."""
        least_bytes = max(LEAST_SHARE_OF_WEIGHTS * weight_bytes, MIB)
        sizes = {file: size_of(file) for path in list(self.writes) for file in _files_at(path)}
        sizes = {file: size for file, size in sizes.items() if not _is_cache(file)}
        may_be_copies = any(size >= _LEAST_COPY_BYTES for size in sizes.values())
        inside = {f.size_bytes for f in self._folder.listing().values()} if may_be_copies else set()
        for file, size_bytes in sizes.items():
            is_copy = size_bytes >= _LEAST_COPY_BYTES and size_bytes in inside
            if is_copy or size_bytes >= least_bytes or _is_named_as_checkpoint(file):
                return file
        return None

    def _victim_of_open(self, call: Syscall) -> str | None:
        [named] = call.paths
        path = os.path.realpath(named)
        if call.flags & (os.O_APPEND | os.O_EXCL) or not os.path.isfile(path):
            return None
        with suppress(OSError):
            if (linked := self._linked.get(_inode(path))) and linked not in self._created:
                return linked
        if not self.holds(path):
            return None
        if self.is_the_drills(named):  # A symbolic link leads out of the folder.
            return None if path in self._created else path
        # Databases and mapped data sets are opened with `O_RDWR` too.
        may_write = _replaces(call) or (self.is_training and _is_named_as_checkpoint(path))
        return path if may_write and self._is_users_checkpoint(path) else None

    def _is_users_checkpoint(self, path: str) -> bool:
        """A small file counts if the folder has one of its name, as a mirror begins with any."""
        if not self._created.isdisjoint((path, *map(str, PurePath(path).parents))):
            return False
        if _is_named_as_checkpoint(path):
            return True
        if _is_cache(path):
            return False
        if size_of(path) >= MIB:
            return True
        names = self._folder.listing() if self.is_training and not self._folder.is_bucket else ()
        return os.path.basename(path) in map(os.path.basename, names)


def linked_outside(folder: FolderView) -> str | None:
    """Find a file in the folder through which a save would reach one outside it."""
    listing = folder.listing()
    for parent, _, names in os.walk(folder.place):
        for path in (os.path.join(parent, name) for name in names):
            with suppress(OSError, KeyError):
                if folder.name_of(os.path.realpath(path)) is None:
                    return os.path.realpath(path)
                file = listing[os.path.relpath(path, folder.place)]
                if os.stat(path).st_nlink > list(listing.values()).count(file):
                    return path
    return None


def size_of(path: str) -> int:
    with suppress(OSError):
        return os.path.getsize(path)
    return 0


def _replaces(call: Syscall) -> bool:
    return call.kind != "open" or bool(call.flags & (os.O_TRUNC | os.O_WRONLY))


def _is_named_as_checkpoint(path: str) -> bool:
    return path.lower().endswith(_CHECKPOINT_ENDINGS)


def _is_cache(path: str) -> bool:
    return not (_CACHES.isdisjoint(PurePath(path).parts) or _is_named_as_checkpoint(path))


def _inode(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _files_at(path: str) -> Iterator[str]:
    """Yield a regular file, or those in a folder."""
    with suppress(OSError):
        mode = os.lstat(path).st_mode
        if stat.S_ISREG(mode):
            yield path
        elif stat.S_ISDIR(mode):
            files = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
            yield from islice(files, _MOST_FILES_SEARCHED)
