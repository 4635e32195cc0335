"""Check one checkpoint: first which files it must have, and then what reading them showed."""

import math
import posixpath
import re
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from msgspec import structs

from ckptbench.analysis.schema import CheckedCheckpoint, Depth, Flaw
from ckptbench.checkpoints.manifest import MANIFEST
from ckptbench.errors import MissingError
from ckptbench.integrity import formats, indexes
from ckptbench.integrity.orders import FileOrder, FileReport, Item
from ckptbench.integrity.parts import Damage, cut_off
from ckptbench.integrity.pointers import TEXT_POINTER, inner_pointer_flaws
from ckptbench.integrity.reader import Reader
from ckptbench.probe.stacks.layouts import Folder
from ckptbench.units import format_size
from ckptbench.workloads import filenames
from ckptbench.workloads.completeness import missing_files, stacks_of, with_inner_folders
from ckptbench.workloads.dtypes import DTYPES

_OWN_TITLE = "ckptbench"
_MOST_UNKNOWN_SHARE = 0.5
"""With more of its bytes in unknown formats, a checkpoint is not called whole."""


class Inspection:
    def __init__(
        self, reader: Reader, root: str, sizes: Mapping[str, int], folder_name: str | None
    ) -> None:
        """`root` is the files' folder in the store. It has no name if it holds other files too."""
        self._reader, self._root, self.sizes = reader, root, sizes
        self._folder = Folder(folder_name or "", sizes.keys(), cache(self._plain_values))
        self._is_a_folder = folder_name is not None
        self._listed: dict[str, indexes.Listed] = {}
        self._indexes: set[str] = set()
        self._counted: list[re.Pattern[str]] = []
        self.flaws: dict[str, Flaw] = {}
        self.stacks = stacks_of(self._folder) if self._is_a_folder else []
        self._is_own = False

    def orders(self) -> list[FileOrder]:
        """Read the indexes, note what is missing, and say what to check of the other files."""
        if self._is_a_folder:
            self._is_own = indexes.is_ckptbenchs(self._folder)
            for name in missing_files(self._folder) + [MANIFEST] * self._is_own:
                if name not in self.sizes:
                    self.note(name, Damage("missing", "is missing"))
            for prefix, folder in with_inner_folders(self._folder):
                layouts = (stack.layout for stack in stacks_of(folder) if stack.layout)
                self._counted += (re.compile(f"{re.escape(prefix)}({e.counted})") for e in layouts)
                self._read_indexes(prefix, folder)
                self._indexes |= {prefix + name for name in folder.matching(TEXT_POINTER.pattern)}
                for name, damage in inner_pointer_flaws(folder, partial(self._data, prefix)):
                    self.note(prefix + name, damage)
        self._folder = self._folder._replace(read=lambda _: None)  # That frees what was parsed.
        unread = [
            name for name in self.sizes if name not in self._indexes and name not in self.flaws
        ]
        return [self._order(name) for name in unread]

    def note(self, name: str, damage: Damage) -> None:
        self.flaws.setdefault(name, Flaw(file=name, kind=damage.kind, what=str(damage)))

    def is_decided_by_a_list(self, name: str) -> bool:
        """Tell whether the checkpoint itself, or its number of ranks, says if it has this file."""
        return self._is_own or any(pattern.fullmatch(name) for pattern in self._counted)

    def judged(
        self, row: CheckedCheckpoint, reports: Mapping[str, FileReport], *, is_quick: bool
    ) -> CheckedCheckpoint:
        """Fill a row in. The reports are by the names of the orders."""
        own = {name: reports[self._key(name)] for name in self.sizes if self._key(name) in reports}
        for name, report in own.items():
            if report.kind:
                self.note(name, Damage(report.kind, report.damage))
        unknown = {n: r.unknown_bytes for n, r in own.items() if r.unknown_bytes is not None}
        if self._is_own:  # The manifest has given their sizes.
            unprotected, unknown = [*unknown], {}
        else:
            unprotected = sorted(self._indexes)
        unprotected += [name for name, report in own.items() if report.lacks_checksum]
        data = [name for name, size in self.sizes.items() if filenames.is_state(name, size)]
        data = [*{*data, *self._listed} & self.sizes.keys()] or [*self.sizes]
        data_bytes = sum(self.sizes[name] for name in data)
        is_known = sum(unknown.get(name) or 0 for name in data) < _MOST_UNKNOWN_SHARE * data_bytes
        depth: Depth = "values" if any(name in unprotected for name in data) else "checksums"
        if is_quick or (self._is_own and depth == "values"):
            depth = "structure"
        if not (self.flaws or any(self.sizes.values())):
            self.note("", Damage("empty", "holds no data"))
        lists_files = any(each.layout and each.layout.is_complete_list for each in self.stacks)
        titles = [_OWN_TITLE] if self._is_own else [each.title for each in self.stacks]
        return structs.replace(
            row,
            stack=row.stack or next(iter(titles), None),
            state="damaged" if self.flaws else "whole" if is_known else "not-checked",
            depth=depth if is_known else "names",
            flaws=sorted(self.flaws.values(), key=self._weight),
            unprotected_files=[] if is_quick else sorted(unprotected),
            unchecked_files=sorted(unknown),
            may_lack_files=self._is_a_folder and not (lists_files or self._is_own),
        )

    def _weight(self, flaw: Flaw) -> tuple[bool, str]:
        """A file that is there and damaged says more than those that were to follow it."""
        return flaw.kind == "missing", flaw.file

    def _read_indexes(self, prefix: str, folder: Folder) -> None:
        for name in sorted(name for name in folder.files if "/" not in name):
            if not indexes.is_an_index(name, folder):
                continue
            self._indexes.add(prefix + name)
            try:
                if not self.sizes[prefix + name]:
                    raise Damage("empty", "is empty")
                source = indexes.Source(name, folder, partial(self._data, prefix, name))
                for file, listed in indexes.files_listed_in(source).items():
                    self._note_listed(prefix + file, listed)
            except Damage as damage:
                self.note(prefix + name, damage)

    def _note_listed(self, name: str, listed: indexes.Listed) -> None:
        size_bytes = self.sizes.get(name)
        if listed.size_bytes is None or name not in self._listed:
            self._listed[name] = listed
        if size_bytes is None:
            self.note(name, Damage("missing", "is missing"))
        elif listed.size_bytes is not None and size_bytes < listed.size_bytes:
            self.note(name, cut_off(size_bytes, listed.size_bytes))
        elif listed.size_bytes not in (None, size_bytes):
            extra = format_size(size_bytes - (listed.size_bytes or 0))
            self.note(name, Damage("structure", f"has {extra} more than its manifest says"))

    def _order(self, name: str) -> FileOrder:
        listed, size_bytes = self._listed.get(name, indexes.Listed()), self.sizes[name]
        return FileOrder(
            name=self._key(name),
            size_bytes=size_bytes,
            items=listed.items and [_with_its_size(item, size_bytes) for item in listed.items],
            tensor_names=list(listed.tensor_names) if filenames.is_safetensors(name) else [],
            has_random_values=self._is_own,
        )

    def _key(self, name: str) -> str:
        return posixpath.join(self._root, name)

    def _data(self, prefix: str, name: str, most_bytes: int = 2**30) -> bytes:
        try:
            read = self._reader.of(self._key(prefix + name))
            return read(0, min(self.sizes[prefix + name], most_bytes))
        except MissingError:  # It has changed since the listing, which the caller will notice.
            return b""

    def _plain_values(self, name: str) -> Any:
        try:
            return formats.plain_values(name, self.sizes[name], self._reader.of(self._key(name)))
        except (Damage, MissingError):
            return None


def _with_its_size(item: Item, file_bytes: int) -> Item:
    if item.size_bytes != indexes.WHOLE_FILE:
        return item
    if item.dtype not in DTYPES:
        return structs.replace(item, size_bytes=max(file_bytes, 1))
    return structs.replace(item, size_bytes=math.prod(item.shape) * DTYPES[item.dtype].size_bytes)
