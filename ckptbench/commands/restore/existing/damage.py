"""Before any load, check that a user's files are whole."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ckptbench.checkpoints.steps import damaged
from ckptbench.commands.restore.existing.discovery import Existing
from ckptbench.errors import UsageError
from ckptbench.transfer.store import OpenStore
from ckptbench.workloads import filenames, integrity


def check_whole(store: OpenStore, found: Existing) -> int:
    """Raise if a file is damaged or missing. Returns how many data files could not be checked."""
    sizes, read = found.sizes, partial(_read, store)
    findings: dict[str, integrity.Finding] = {}

    def check(name: str) -> None:
        findings[name] = integrity.check_file(name, sizes[name], partial(read, name))

    store.workers.run(partial(check, name) for name in sizes)
    if not found.is_one_file:
        findings.update(integrity.check_dcp(sizes, read))
        findings.update(integrity.check_indexes(sizes, read))
    if problems := {name: each.damage for name, each in findings.items() if each.damage}:
        raise damaged(found.location.shown, problems)
    if not any(sizes.values()):
        raise UsageError(f"there is no checkpoint in {found.location.shown}: it holds no data")
    return _count_unchecked(sizes, findings)


def _count_unchecked(sizes: Mapping[str, int], findings: Mapping[str, integrity.Finding]) -> int:
    data = [name for name, size_bytes in sizes.items() if filenames.is_state(name, size_bytes)]
    return sum(not findings[name].is_checked for name in data or sizes)


def _read(store: OpenStore, name: str, offset: int, size_bytes: int) -> bytes:
    """Links are followed, as a Hugging Face cache has nothing else."""
    if not store.file_system:
        data = bytearray(size_bytes)
        if data:
            store.backend.get(name, offset, memoryview(data))
        return bytes(data)

    def read() -> bytes:
        with open(Path(store.backend.target.place, name), "rb") as file:
            return os.pread(file.fileno(), size_bytes, offset)

    return store.backend.request("read", name, read, size_bytes)
