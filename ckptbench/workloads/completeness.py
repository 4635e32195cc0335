"""Which files a checkpoint lacks, by what its training stack declares."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ckptbench.probe.stacks import STACKS, Stack
from ckptbench.probe.stacks.layouts import Folder
from ckptbench.workloads.listing import Entry

_MOST_NEEDED = 2**17
"""A damaged header may claim any number of ranks."""


def folder_of(entry: Entry) -> Folder:
    """Describe a folder by its names alone."""
    return Folder(entry.name, {str(file.path.relative_to(entry.path)) for file in entry.walk()})


def stacks_of(folder: Folder) -> list[Stack]:
    """List the stacks that wrote this very folder. The first has called the others."""
    return [stack for stack in STACKS.values() if stack.layout and stack.layout.wrote(folder)]


def with_inner_folders(folder: Folder, prefix: str = "") -> Iterator[tuple[str, Folder]]:
    """Yield a folder and all below it, each after its path with a closing slash."""
    yield prefix, folder
    below = defaultdict(set)
    for path in folder.files:
        name, slash, rest = path.partition("/")
        if slash:
            below[name].add(rest)
    for name, files in sorted(below.items()):
        inner = Folder(name, files, _within(name, folder.read))
        yield from with_inner_folders(inner, f"{prefix}{name}/")


def missing_files(folder: Folder) -> list[str]:
    missing = (
        prefix + name
        for prefix, inner in with_inner_folders(folder)
        for stack in stacks_of(inner)
        if stack.layout
        for name in islice(stack.layout.needs(inner), _MOST_NEEDED)
        if name not in inner.files
    )
    return list(dict.fromkeys(missing))


def _within(name: str, read: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda file: read(f"{name}/{file}")
