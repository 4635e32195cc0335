"""How a stack declares the files that its checkpoints need."""

from __future__ import annotations

import re
from typing import Any, Callable, Collection, Iterable, Iterator, NamedTuple

_MOST_RANKS = 2**17
WEIGHTS = r"(.*/)?(adapter_|pytorch_)?model[^/]*\.(safetensors|bin)|pytorch_model[^/]*/.*"
"""The weights, as Hugging Face's libraries name them."""


class Folder(NamedTuple):
    """A checkpoint's folder, or one inside it."""

    name: str
    files: Collection[str]
    """The paths of all files below it."""
    read: Callable[[str], Any] = lambda _: None
    """Gives the plain values in a JSON or pickle file, and `None` if it cannot be read."""

    def matching(self, pattern: str) -> list[str]:
        return sorted(filter(re.compile(pattern).fullmatch, self.files))

    def has(self, pattern: str) -> bool:
        return any(map(re.compile(pattern).fullmatch, self.files))

    def value(self, file: str, *keys: str) -> Any:
        """Look a nested key up in one of its files. Gives `None` for anything that is not there."""
        value = self.read(file) if file in self.files else None
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def count(self, file: str, *keys: str) -> int:
        """Look a number of ranks up. Gives 0 if there is none."""
        value = self.value(file, *keys)
        return value if type(value) is int and 0 < value <= _MOST_RANKS else 0

    def numbered(self, template: str, least: int = 0) -> Iterator[str]:
        """Name the files from number 0 to the highest that is there, and at least that many."""
        pattern = re.escape(template).replace(r"\{\}", r"(\d{1,5})")
        found = filter(None, map(re.compile(pattern).fullmatch, self.files))
        highest = max((int(match[1]) for match in found), default=-1)
        return (template.format(number) for number in range(max(highest + 1, least)))


class Registry(NamedTuple):
    """A JSON file beside the checkpoints. Only those that it lists count."""

    file: str
    names: Callable[[Any], Iterable[str]]
    of_folders: str
    """The folders with such names must have one."""


class Layout(NamedTuple):
    wrote: Callable[[Folder], object]
    """Tells whether the stack wrote a folder, even one that has lost any one file."""
    needs: Callable[[Folder], Iterable[str]]
    """Names the files that a resume needs. It may leave out those that are there."""
    counted: str = ""
    """The files whose number follows from the ranks, and so may differ between checkpoints."""
    is_complete_list: bool = False
    """Its checkpoints list all of their own files."""
    pointer: Callable[[str], str | None] = lambda _: None
    """Given a checkpoint's name, names the file beside it by which the stack finds the newest."""
