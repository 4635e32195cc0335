"""Find the files of one checkpoint in a user's folder or bucket, and notice when they change."""

import os
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptbench.errors import MissingError, UsageError
from ckptbench.planning.targets import Target
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.transfer.coordinator_store import coordinator_store, refusing, unless_stalled
from ckptbench.transfer.store import OpenStore
from ckptbench.transfer.tree import tree_of
from ckptbench.units import listed
from ckptbench.workloads.locate import Found, find_checkpoint


class Existing(NamedTuple):
    location: Target
    """The folder that the names start from."""
    sizes: dict[str, int]
    note: str = ""
    """How it was found, where that was a choice."""
    is_one_file: bool = False
    """The user named this file, so the others of its checkpoint are not missing."""


def find_existing(location: Target, settings: TransferSettings, read_as: str | None) -> Existing:
    with coordinator_store(location, settings) as store, refusing(location):
        found = unless_stalled(store, lambda: _find(store, read_as))
    return found or _one_file(location, settings)


def versions_of(store: OpenStore, sizes: Mapping[str, int]) -> dict[str, Hashable]:
    """Give what changes when a file is written. In a bucket, only a checksum shows more."""
    if not store.file_system:
        listing = store.backend.listing("") if len(sizes) > 1 else {}
        return {name: listing.get(name) or _size_if_there(store, name) for name in sizes}
    versions: dict[str, Hashable] = dict.fromkeys(sizes)
    for name in sizes:
        with suppress(FileNotFoundError):
            status = os.stat(Path(store.backend.target.place, name))
            versions[name] = status.st_size, status.st_mtime_ns
        store.meter.tick()
    return versions


def _find(store: OpenStore, read_as: str | None) -> Existing | None:
    location = store.backend.target
    if not (tree := tree_of(store)):
        return None
    try:
        found = find_checkpoint(tree, read_as)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    except UsageError as error:
        message = str(error).replace(f"--workload {tree.path}", location.shown)
        message = message.replace(f"such as {tree.path}", f"such as {location.shown}")
        raise UsageError(f"{location.shown}: {message.replace('--workload ', '')}") from None
    inner = found.root.relative_to(tree.path)
    root = location.child(str(inner)) if inner.parts else location
    return Existing(root, dict(sorted(found.files.items())), _note(found))


def _note(found: Found) -> str:
    sentences = [f"it is {found.how}what is loaded"] if found.how else []
    if found.left_out:
        sentences.append(f"it leaves out {listed([path.name for path in found.left_out], 3)}")
    return "; ".join(sentences)


def _one_file(location: Target, settings: TransferSettings) -> Existing:
    above, name = location.parent()
    size_bytes = None
    if location.kind.is_file_system:
        size_bytes = os.path.getsize(location.place) if os.path.isfile(location.place) else None
    elif not above.place.endswith(":/"):
        with coordinator_store(above, settings) as store, refusing(location):
            size_bytes = unless_stalled(store, lambda: _size_if_there(store, name))
    if size_bytes is None:
        raise UsageError(f"there is no checkpoint in {location.shown}: nothing is there")
    return Existing(above, {name: size_bytes}, is_one_file=True)


def _size_if_there(store: OpenStore, name: str) -> int | None:
    try:
        return store.backend.size(name)
    except MissingError:
        return None
