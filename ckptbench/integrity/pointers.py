"""The small files and links by which a job finds its newest checkpoint, such as `latest`."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from ckptbench.errors import MissingError, UsageError
from ckptbench.integrity.parts import Damage
from ckptbench.probe.stacks import STACKS
from ckptbench.probe.stacks.layouts import Folder
from ckptbench.workloads.completeness import folder_of, stacks_of, with_inner_folders
from ckptbench.workloads.inventory import Run
from ckptbench.workloads.listing import Entry
from ckptbench.workloads.numbering import numbers_in

TEXT_POINTER = re.compile(
    r"(latest|(latest|last)[-_](checkpoint|ckpt)(ed_iteration)?)(\.txt)?", re.I
)
_LINK_POINTER = re.compile(r"(latest|last)([-_](checkpoint|ckpt|model))?(\.(ckpt|pth?))?", re.I)
_MOST_BYTES = 4096

Targets = dict[str, list[str] | Damage]
"""For each pointer, the names that it gives, or what is wrong with it."""


def pointers_in(folder: Entry) -> Targets:
    """Read the pointers among a folder of checkpoints, and miss those that its stack needs."""
    entries = folder.children
    targets: Targets = {
        name: Damage("pointer", f"links to {target}, which is missing")
        for name, target in folder.broken_links.items()
        if _LINK_POINTER.fullmatch(name)
    }
    for name, entry in entries.items():
        if _LINK_POINTER.fullmatch(name) and (sibling := entry.linked_sibling()):
            targets[name] = [sibling]
        elif (
            TEXT_POINTER.fullmatch(name) and not entry.is_folder and entry.own_bytes <= _MOST_BYTES
        ):
            targets[name] = _resolved(_text_of(entry), entries)
        elif entry.is_folder:
            for needed in _pointers_to(folder_of(entry)):
                if needed not in entries:
                    targets[needed] = _missing()
    for stack in STACKS.values():
        if not (registry := stack.registry):
            continue
        if registry.file in entries:
            targets[registry.file] = _registered(entries[registry.file], registry.names, entries)
        elif any(re.fullmatch(registry.of_folders, name) for name in entries):
            targets[registry.file] = _missing()
    return targets


def is_a_registry(name: str) -> bool:
    return any(stack.registry and stack.registry.file == name for stack in STACKS.values())


def mark_unregistered(run: Run) -> None:
    """No job resumes from a checkpoint that its stack's list leaves out."""
    for folder in run.folders:
        for name, targets in pointers_in(folder).items():
            if is_a_registry(name) and not isinstance(targets, Damage):
                for each in run.checkpoints:
                    each.is_temporary |= each.is_numbered and each.path.name not in targets


def inner_pointer_flaws(
    folder: Folder, read: Callable[[str, int], bytes]
) -> Iterator[tuple[str, Damage]]:
    """Check those inside one checkpoint, which DeepSpeed writes under Trainer and Lightning."""
    inner = [each for prefix, each in with_inner_folders(folder) if prefix.count("/") == 1]
    for name in {needed for each in inner for needed in _pointers_to(each)} - {*folder.files}:
        yield name, _missing()
    for name in folder.matching(TEXT_POINTER.pattern):
        text = read(name, _MOST_BYTES).decode("utf-8-sig", "replace")
        names = {path.partition("/")[0] for path in folder.files}
        # Some jobs keep a copy of their tracker in each checkpoint.
        is_a_copy = name != "latest" and not inner
        if isinstance(damage := _resolved(text, names), Damage) and not is_a_copy:
            yield name, damage


def _pointers_to(folder: Folder) -> list[str]:
    needed = (stack.layout.pointer(folder.name) for stack in stacks_of(folder) if stack.layout)
    return list(filter(None, needed))


def _missing() -> Damage:
    return Damage("pointer", "is missing, so the stack's own resume finds no checkpoint")


def _text_of(entry: Entry) -> str:
    with suppress(UsageError, MissingError):
        return entry.text()
    return "\ufffd"


def _resolved(text: str, names: Collection[str]) -> list[str] | Damage:
    """A pointer holds a name, a path or a step."""
    if not (named := PurePath(text.strip()).name):
        return Damage("pointer", "is empty")
    step = (int(named),) if re.fullmatch(r"[0-9]{1,18}", named) else None
    found = [name for name in names if name == named or numbers_in(name).step[-1:] == step]
    return found or Damage("pointer", f"names {named[:100]}, which is missing")


def _registered(
    entry: Entry, names_in: Callable[[Any], Iterable[str]], present: Collection[str]
) -> list[str] | Damage:
    try:
        names = [PurePath(name).name for name in names_in(json.loads(_text_of(entry)))]
    except (ValueError, LookupError, TypeError, RecursionError):
        return Damage("pointer", "cannot be parsed, and may be cut off")
    if gone := [name for name in names if name not in present]:
        return Damage("pointer", f"names {gone[0]}, which is missing")
    return names
