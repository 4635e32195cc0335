"""`manifest.json`: what makes a folder a checkpoint, and all that a restore needs."""

import hashlib
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct

from ckptbench.errors import DataError, UsageError
from ckptbench.planning.config import Config
from ckptbench.specs.strategies import STRATEGIES
from ckptbench.textfile import parse_stored_json
from ckptbench.workloads.image import lay_out
from ckptbench.workloads.kinds import AnyWork
from ckptbench.workloads.shards import MAX_FILES_PER_RANK, MAX_RANKS, Work

MANIFEST = "manifest.json"
FORMAT_VERSION = 2
"""Version 1 has no streamed checkpoints, and is otherwise the same."""

# More than any engine stores around one tensor.
_FRAMING_BYTES = 8192


class Manifest(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    step: int
    config: Config
    work: AnyWork
    files: dict[str, int]
    """Sizes, by name within the checkpoint's folder."""


def new_manifest(step: int, config: Config, work: AnyWork, files: dict[str, int]) -> Manifest:
    return Manifest(step=step, config=replace(config, inject=()), work=work, files=files)


def encode_manifest(manifest: Manifest) -> bytes:
    document = msgspec.to_builtins(manifest)
    return msgspec.json.encode(document | {"sha256": _checksum(document)})


def decode_manifest(data: bytes, name: str) -> Manifest:
    try:
        document = parse_stored_json(data, name)
    except UsageError as error:
        raise DataError(str(error)) from None
    if not isinstance(document, dict):
        raise DataError(f"{name} is no manifest of ckptbench's")
    version = document.get("format_version")
    # Every version keeps this checksum, so that damage is never taken for a newer format.
    if document.pop("sha256", None) != _checksum(document):
        raise DataError(f"{name} is damaged: its checksum does not match")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(f"{name} has format version {version}; upgrade ckptbench to read it")
    try:
        manifest = msgspec.convert(document, Manifest)
    except (msgspec.ValidationError, UsageError) as error:
        raise DataError(f"{name} is damaged: {error}") from None
    if problem := _absurdity(manifest):
        raise DataError(f"{name} is damaged: {problem}")
    for file in (*manifest.files, *manifest.work.names()):
        if {"", ".", ".."} & set(file.split("/")) or "\0" in file:
            raise DataError(f"{name} names a file outside its checkpoint: {file!r}")
    return manifest


def _absurdity(manifest: Manifest) -> str | None:
    """Say what makes no sense in a manifest. Its checksum does not show that we wrote it."""
    config = manifest.config
    work: Work = manifest.work
    if config.strategy not in STRATEGIES:
        return "this version of ckptbench knows no such strategy"
    if not 0 < config.ranks == work.ranks <= work.world_size <= MAX_RANKS:
        return "its ranks do not agree"
    if config.stream and manifest.format_version < 2:
        return "its format version does not fit its settings"
    if work.job is not work and not config.stream:
        return "only a streamed checkpoint can be shared out"
    if config.stream and not config.engine_spec.stream_entry:
        return "its engine cannot stream"
    work = work.job
    try:
        if not 0 < work.ranks <= MAX_RANKS:
            return "its ranks do not agree"
        if not 0 <= work.file_count() <= MAX_FILES_PER_RANK * work.ranks:
            return "it has too many files"
        layouts = [lay_out(work.files_of(rank), rank) for rank in work.heaviest_ranks()]
        sizes = [file.size_bytes for layout in layouts for file in layout.files]
        return None if min([work.payload_bytes(), *sizes]) >= 0 else "it has a size below zero"
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        return f"its plan cannot be laid out ({type(error).__name__}: {error})"


def files_fit_plan(manifest: Manifest) -> bool:
    """Tell whether the files can hold the plan, and no more: a load verifies only the plan."""
    config, work, stored_bytes = manifest.config, manifest.work.job, sum(manifest.files.values())
    if config.engine_spec.is_opaque or config.node_local:
        return work.payload_bytes() > 0
    layouts = [lay_out(work.files_of(rank), rank) for rank in work.heaviest_ranks()]
    if not config.engine_spec.files_per_rank:
        stems = {name.rpartition(".")[0] for name in manifest.files if "/" in name}
        planned = {file.plan.name for layout in layouts for file in layout.written}
        if len(stems) != work.file_count() or not planned <= stems:
            return False
    shards = work.ranks * max(sum(1 for _ in layout.placed_shards()) for layout in layouts)
    shards = max(shards, work.file_count())
    framing_bytes = _FRAMING_BYTES * (shards + work.ranks + 64)
    return 0 < work.payload_bytes() <= stored_bytes <= work.payload_bytes() + framing_bytes


def _checksum(document: dict[str, Any]) -> str:
    """Hash a manifest's values, so that an editor may change its white space."""
    try:
        return hashlib.sha256(msgspec.json.encode(document, order="sorted")).hexdigest()
    except UnicodeError:
        return "not text"
