"""Keep the states that a folder passes through, and put any of them back.

A hard link keeps each file, so a state is only names and sizes until it is put back.
"""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptbench.commands.drill.job.faults import SkippedError
from ckptbench.commands.drill.job.folder import File, Listing, version_of

FOLDER, LINK = -1, -2
_UNREAD_NS = 1
"""An access time that any read renews, also on a mount with `relatime`."""


class Node(NamedTuple):
    content: int
    """The number of a kept file, whose first bytes it holds, or else `FOLDER` or `LINK`."""
    size_bytes: int = 0
    link: str = ""


class FolderState(NamedTuple):
    nodes: dict[str, Node]
    stamps: dict[str, tuple[int, str]]
    """Each name's time of change, and its version as a listing has it."""

    def with_node(self, name: str, node: Node, changed_ns: int) -> "FolderState":
        return FolderState(self.nodes | {name: node}, self.stamps | {name: (changed_ns, name)})

    def cut_to(self, sizes: dict[int, int]) -> "FolderState":
        """Shorten the files whose contents have a size here."""
        nodes = {
            name: node._replace(
                size_bytes=min(node.size_bytes, sizes.get(node.content, node.size_bytes))
            )
            for name, node in self.nodes.items()
        }
        return FolderState(nodes, self.stamps)

    @property
    def listing(self) -> Listing:
        files = ((name, node) for name, node in self.nodes.items() if node.content >= 0)
        return {name: File(node.size_bytes, self.stamps[name][1]) for name, node in files}

    def is_part_of(self, other: "FolderState") -> bool:
        """Tell whether the other has all of this one's names, and at least as much of each file."""
        theirs = other.nodes
        return all(
            name in theirs and theirs[name].content == node.content and theirs[name] >= node
            for name, node in self.nodes.items()
        )


class Stash:
    def __init__(self, folder: Path, kept: Path) -> None:
        """`kept` is a new folder on the same file system."""
        self._folder, self._kept = folder, kept
        self._contents: dict[int, int] = {}
        """By inode, which the kept link stops from being used again."""
        self._count = 0
        kept.mkdir()
        (trial := kept / "trial").write_bytes(b".")
        try:
            os.link(trial, kept / "link")
        except OSError:
            raise SkippedError(
                "this file system has no hard links, which the drill needs to keep each state"
            ) from None
        os.utime(trial, ns=(_UNREAD_NS, trial.stat().st_mtime_ns))
        self._shows_reads = bool(trial.read_bytes()) and trial.stat().st_atime_ns != _UNREAD_NS

    def snapshot(self) -> FolderState:
        state = FolderState({}, {})
        for name, path in self._walk():
            with suppress(FileNotFoundError):
                status = os.lstat(path)
                if stat.S_ISREG(status.st_mode):
                    node = Node(self._content_of(path, status), status.st_size)
                elif stat.S_ISLNK(status.st_mode):
                    node = Node(LINK, link=os.readlink(path))
                else:
                    node = Node(FOLDER)
                state.nodes[name], state.stamps[name] = (
                    node,
                    (status.st_mtime_ns, version_of(status)),
                )
        return state

    def before_overwriting(self, name: str) -> None:
        """Copy a file that is about to change in place. Its inode then holds a new content."""
        with suppress(OSError, KeyError):
            kept = self._kept / str(self._contents.pop((self._folder / name).stat().st_ino))
            os.replace(shutil.copyfile(kept, self._kept / "copy"), kept)

    def restore(self, state: FolderState, below: str = "") -> None:
        """Copy a state into the folder, or into a new one, so that no job harms a kept file."""
        root = self._folder / below
        if not below:
            self.clear()
        root.mkdir(exist_ok=True)
        for name, node in sorted(state.nodes.items()):
            path = root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if node.content == FOLDER:
                path.mkdir(exist_ok=True)
            elif node.content == LINK:
                path.symlink_to(node.link)
            else:
                shutil.copyfile(self._kept / str(node.content), path)
                os.truncate(path, min(node.size_bytes, path.stat().st_size))

    def set_times(self, state: FolderState) -> None:
        """A job may pick its newest checkpoint by these. Nothing counts as read afterwards."""
        for name in state.nodes:
            os.utime(
                self._folder / name, ns=(_UNREAD_NS, state.stamps[name][0]), follow_symlinks=False
            )

    def files_read(self, state: FolderState) -> set[str]:
        """Name the files that were read since. Where access times are off, that may be all."""
        unread = set()
        for name in state.listing if self._shows_reads else ():
            with suppress(OSError):
                if os.lstat(self._folder / name).st_atime_ns == _UNREAD_NS:
                    unread.add(name)
        return state.listing.keys() - unread

    def clear(self) -> None:
        for path in self._folder.iterdir():
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def close(self) -> None:
        shutil.rmtree(self._kept, ignore_errors=True)

    def _walk(self) -> Iterator[tuple[str, str]]:
        for top, folders, files in os.walk(self._folder):
            for path in (os.path.join(top, name) for name in (*folders, *files)):
                yield os.path.relpath(path, self._folder), path

    def _content_of(self, path: str, status: os.stat_result) -> int:
        if status.st_ino not in self._contents:
            os.link(path, self._kept / str(self._count))
            self._contents[status.st_ino], self._count = self._count, self._count + 1
        return self._contents[status.st_ino]
