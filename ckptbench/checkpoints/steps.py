"""The checkpoints of one case on storage: commit, find, audit and remove them."""

import itertools
import re
from contextlib import suppress
from functools import partial

from ckptbench.backends.base import UNFINISHED
from ckptbench.checkpoints.manifest import (
    MANIFEST,
    Manifest,
    decode_manifest,
    encode_manifest,
    files_fit_plan,
)
from ckptbench.errors import DataError, MissingError
from ckptbench.transfer.copying import copy_files
from ckptbench.transfer.store import OpenStore
from ckptbench.units import GIB, counted, format_size

_STEP_FOLDER = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,17})")
_MAX_MANIFEST_BYTES = GIB
_MOST_NAMED = 8


def step_folder(step: int) -> str:
    return f"step-{step:06}"


def step_of(folder: str) -> int | None:
    match = _STEP_FOLDER.fullmatch(folder)
    return int(match[1]) if match else None


def damaged(place: str, problems: dict[str, str]) -> DataError:
    lines = [
        f"  {name}: {why}".removesuffix(": ")
        for name, why in sorted(problems.items())[:_MOST_NAMED]
    ]
    if len(problems) > _MOST_NAMED:
        lines.append(f"  and {len(problems) - _MOST_NAMED:,} more")
    return DataError("\n".join([f"{counted(len(problems), 'bad file')} in {place}:", *lines]))


class Checkpoints:
    def __init__(self, store: OpenStore, folder: str = "") -> None:
        """`folder` is the case's, within the store."""
        self._store, self._backend, self._folder = store, store.backend, folder

    def folder(self, step: int) -> str:
        return f"{self._folder}/{step_folder(step)}".lstrip("/")

    def url(self, step: int) -> str:
        return self._backend.url(self.folder(step))

    def commit(self, manifest: Manifest) -> None:
        key = f"{self.folder(manifest.step)}/{MANIFEST}"
        self._backend.publish(key, memoryview(encode_manifest(manifest)))

    def steps(self) -> list[int]:
        """List the steps that have a folder, committed or torn, oldest first."""
        found = map(step_of, self._backend.folders(self._folder))
        return sorted(step for step in found if step is not None)

    def is_committed(self, step: int) -> bool:
        """A manifest that is shorter than its first copy was cut off, on a mount with no rename."""
        key, size_bytes = f"{self.folder(step)}/{MANIFEST}", None
        with suppress(MissingError):
            size_bytes = self._backend.size(key)
            if self._store.file_system:
                return size_bytes >= self._backend.size(key + UNFINISHED)
        return size_bytes is not None

    def manifest(self, step: int) -> Manifest:
        key = f"{self.folder(step)}/{MANIFEST}"
        name = self._backend.url(key)
        try:
            size_bytes = self._backend.size(key)
            if size_bytes > _MAX_MANIFEST_BYTES:
                raise DataError(f"{name} is past the limit of {format_size(_MAX_MANIFEST_BYTES)}")
            manifest = decode_manifest(self._store.read_bytes(key, size_bytes), name)
        except MissingError as error:
            raise DataError(str(error)) from error
        if manifest.step != step:
            raise DataError(f"{name} belongs to step {manifest.step}")
        if not files_fit_plan(manifest):
            raise DataError(f"{name} is damaged: its plan and its list of files disagree")
        return manifest

    def audit(self, manifest: Manifest) -> None:
        """Check, with one listing, that storage holds every file at its size.

        A listing may lag, so a file that it leaves out or sizes otherwise is asked for by name.
        """
        folder = self.folder(manifest.step)
        listing = self._backend.listing(folder)

        def ask(key: str) -> None:
            with suppress(MissingError):
                listing[key] = self._backend.size(key)
                self._store.listing_lag.note()

        keys = {f"{folder}/{name}": size for name, size in manifest.files.items()}
        self._store.workers.run(partial(ask, key) for key in keys if listing.get(key) != keys[key])
        problems = {
            name: "it is missing" if found is None else f"it has {found:,} bytes, not {size:,}"
            for name, size in manifest.files.items()
            if (found := listing.get(f"{folder}/{name}")) != size
        }
        if problems:
            raise damaged(self.url(manifest.step), problems)

    def remove(self, step: int) -> None:
        """Delete a checkpoint, the manifest first, so a crash leaves none with files missing."""
        folder, lag = self.folder(step), self._store.listing_lag
        manifest, keys = f"{folder}/{MANIFEST}", self._backend.listing(folder)
        if manifest not in keys and lag.is_suspected:  # It is written last.
            lag.wait(self._folder)
            keys = self._backend.listing(folder)
        self._backend.retract(manifest)
        self._store.delete([key for key in keys if key != manifest])
        self._store.purge(folder)
        self._backend.prune(folder)

    def set_aside(self, step: int) -> str:
        """Move a checkpoint to where it is only evidence, and return that place."""
        held = self._backend.folders(self._folder)
        names = (f"corrupt-{number}" for number in itertools.count(1))
        folder = f"{self._folder}/{next(name for name in names if name not in held)}".lstrip("/")
        aside = f"{folder}/{step_folder(step)}"
        self._backend.make_folder(folder)
        if not self._backend.rename_folder(self.folder(step), aside):
            sizes = self._backend.listing(self.folder(step))
            copy_files(
                self._store,
                self._store,
                sizes,
                lambda key: key.replace(self.folder(step), aside, 1),
            )
            self.remove(step)
        return self._backend.url(aside)
