"""A user's folder as a tree of names and sizes. Only the parts that are asked for are listed."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ckptbench.errors import UsageError
from ckptbench.textfile import decode, read_text
from ckptbench.workloads import filenames
from ckptbench.workloads.shards import MAX_FILES_PER_RANK

ALIKE = 0.9
"""Two saves of one job differ by less than this share of their bytes."""


class FileStatus(NamedTuple):
    size_bytes: int
    modified_s: float | None = None
    """Since 1970. Not every kind of storage tells it."""


class Entry:
    """A file or a folder, or a link to one. If a running job deletes it, it reads as empty."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name
        self.is_folder = path.is_dir()

    @cached_property
    def children(self) -> dict[str, "Entry"]:
        """What is in a folder, without hidden folders and links that lead nowhere."""
        return {
            path.name: Entry(path)
            for path in self._paths
            if path.is_file() or (path.is_dir() and not path.name.startswith("."))
        }

    @cached_property
    def _paths(self) -> list[Path]:
        try:
            return sorted(self.path.iterdir()) if self.is_folder else []
        except FileNotFoundError:
            return []

    @cached_property
    def _stat(self) -> os.stat_result | None:
        try:
            return self.path.stat()
        except FileNotFoundError:
            return None

    @cached_property
    def status(self) -> FileStatus:
        return FileStatus(self._stat.st_size, self._stat.st_mtime) if self._stat else FileStatus(0)

    @property
    def own_bytes(self) -> int:
        return self.status.size_bytes

    @property
    def is_link(self) -> bool:
        return self.path.is_symlink()

    @property
    def identity(self) -> Hashable:
        """All names of one file share it."""
        # Some mounts make inode numbers up, so only a hard link's is trusted.
        if self._stat and self._stat.st_nlink > 1:
            return self._stat.st_dev, self._stat.st_ino
        return os.path.realpath(self.path)

    @property
    def broken_links(self) -> dict[str, str]:
        """The symbolic links in a folder that lead nowhere, each with its target."""
        paths = (path for path in self._paths if path.name not in self.children)
        return {p.name: os.readlink(p) for p in paths if p.is_symlink() and not p.exists()}

    def text(self) -> str:
        return read_text(self.path)

    @cached_property
    def files(self) -> dict[str, int]:
        """Each file's size, by its path within this entry."""
        return files_of(self.children.values()) if self.is_folder else {"": self.own_bytes}

    @property
    def size_bytes(self) -> int:
        return sum(self.files.values())

    @property
    def last_change_s(self) -> float:
        return max((file.status.modified_s or 0 for file in self.walk()), default=0)

    @cached_property
    def holds_state(self) -> bool:
        """Whether it holds more than logs, pictures, settings and code."""
        return any(filenames.is_state(file.name, file.own_bytes) for file in self.walk())

    @property
    def holds_tensors(self) -> bool:
        return any(filenames.is_tensor_file(file.name) for file in self.walk())

    def walk(self) -> Iterator["Entry"]:
        """Yield its files. A link to a folder within it is not followed: it may lead anywhere."""
        if not self.is_folder:
            yield self
        for child in self.children.values():
            if not (child.is_folder and child.is_link):
                yield from child.walk()

    def linked_sibling(self) -> str | None:
        """Name the entry beside it that it is a link to, or into."""
        if not self.is_link:
            return None
        real, above = self.path.resolve(), self.path.parent.resolve()
        return real.relative_to(above).parts[0] if above in real.parents else None

    def is_like(self, other: "Entry") -> bool:
        """Tell whether both are of one size, and their files' names differ only in numbers."""
        mine, theirs = (
            {filenames.template(name) for name in entry.files} for entry in (self, other)
        )
        return mine == theirs and are_close(self.size_bytes, other.size_bytes)


class BucketEntry(Entry):
    """An object or a prefix in a bucket. Its path only carries its names."""

    def __init__(
        self, path: Path, below: Mapping[str, FileStatus], read: Callable[[Path], bytes]
    ) -> None:
        """`below` has the objects by their paths within it. An object itself has the path `""`."""
        self.path, self.name, self._below, self._read = path, path.name, below, read
        self.is_folder = set(below) != {""}

    @cached_property
    def children(self) -> dict[str, Entry]:
        groups: dict[str, dict[str, FileStatus]] = {}
        for key, status in sorted(self._below.items()):
            name, slash, rest = key.partition("/")
            if name not in ("", ".", "..") and not (slash and name.startswith(".")):
                # Some tools mark a folder with an empty object whose key ends in a slash.
                groups.setdefault(name, {}).update({rest: status} if rest or not slash else {})
        return {
            name: BucketEntry(self.path / name, group, self._read) for name, group in groups.items()
        }

    @cached_property
    def status(self) -> FileStatus:
        return self._below.get("", FileStatus(0))

    @property
    def is_link(self) -> bool:
        return False

    @property
    def identity(self) -> Hashable:
        return self.path

    @property
    def broken_links(self) -> dict[str, str]:
        return {}

    def text(self) -> str:
        return decode(self._read(self.path), self.name)


def are_close(one_bytes: int, other_bytes: int) -> bool:
    return min(one_bytes, other_bytes) >= ALIKE * max(one_bytes, other_bytes)


def files_of(entries: Iterable[Entry]) -> dict[str, int]:
    """Size the files of some entries of one folder. A file with several names counts once."""
    found = ((entry, file) for entry in entries for file in entry.walk())
    sizes: dict[object, tuple[str, int]] = {}
    for entry, file in islice(found, MAX_FILES_PER_RANK + 1):
        name = str(file.path.relative_to(entry.path.parent))
        sizes.setdefault(file.identity, (name, file.own_bytes))
    if next(found, None):
        raise UsageError(f"it is past the limit of {MAX_FILES_PER_RANK:,} files")
    return dict(sizes.values())
