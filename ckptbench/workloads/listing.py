"""A user's folder as a tree of names and sizes. Only the parts that are asked for are listed."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

from ckptbench.errors import UsageError
from ckptbench.workloads import filenames
from ckptbench.workloads.shards import MAX_FILES_PER_RANK

ALIKE = 0.9
"""Two saves of one job differ by less than this share of their bytes."""


class Entry:
    """A file or a folder, or a link to one."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name
        self.is_folder = path.is_dir()

    @cached_property
    def children(self) -> dict[str, "Entry"]:
        """What is in a folder, without hidden folders and links that lead nowhere."""
        paths = sorted(self.path.iterdir()) if self.is_folder else []
        return {
            path.name: Entry(path)
            for path in paths
            if path.is_file() or (path.is_dir() and not path.name.startswith("."))
        }

    @cached_property
    def own_bytes(self) -> int:
        return self.path.stat().st_size

    @cached_property
    def files(self) -> dict[str, int]:
        """Each file's size, by its path within this entry."""
        return files_of(self.children.values()) if self.is_folder else {"": self.own_bytes}

    @property
    def size_bytes(self) -> int:
        return sum(self.files.values())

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
            if not (child.is_folder and child.path.is_symlink()):
                yield from child.walk()

    def linked_sibling(self) -> str | None:
        """Name the entry beside it that it is a link to, or into."""
        real, above = self.path.resolve(), self.path.parent.resolve()
        if self.path.is_symlink() and above in real.parents:
            return real.relative_to(above).parts[0]
        return None

    def is_like(self, other: "Entry") -> bool:
        """Tell whether both are of one size, and their files' names differ only in numbers."""
        mine, theirs = (
            {filenames.template(name) for name in entry.files} for entry in (self, other)
        )
        return mine == theirs and are_close(self.size_bytes, other.size_bytes)


def are_close(one_bytes: int, other_bytes: int) -> bool:
    return min(one_bytes, other_bytes) >= ALIKE * max(one_bytes, other_bytes)


def files_of(entries: Iterable[Entry]) -> dict[str, int]:
    """Size the files of some entries of one folder. A file with several names counts once."""
    found = ((entry, file) for entry in entries for file in entry.walk())
    sizes: dict[object, tuple[str, int]] = {}
    for entry, file in islice(found, MAX_FILES_PER_RANK + 1):
        name = str(file.path.relative_to(entry.path.parent))
        sizes.setdefault(_identity(file.path), (name, file.own_bytes))
    if next(found, None):
        raise UsageError(f"it is past the limit of {MAX_FILES_PER_RANK:,} files")
    return dict(sizes.values())


def _identity(path: Path) -> object:
    status = path.stat()
    # Some mounts make inode numbers up, so only a hard link's is trusted.
    return (status.st_dev, status.st_ino) if status.st_nlink > 1 else os.path.realpath(path)
