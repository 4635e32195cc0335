"""The files that list a checkpoint's other files, and what each of those must hold."""

import math
import operator
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ckptbench.checkpoints.manifest import MANIFEST, decode_manifest
from ckptbench.errors import CkptbenchError
from ckptbench.integrity.orders import Item
from ckptbench.integrity.parts import Damage
from ckptbench.probe.stacks.layouts import WEIGHTS, Folder
from ckptbench.probe.stacks.torchsnapshot import SNAPSHOT_METADATA
from ckptbench.workloads.dcp_metadata import METADATA, dtype_in, sizes_in

WHOLE_FILE = -1
"""The size of an item that has a file to itself, for which torchsnapshot stores none."""


class Listed(NamedTuple):
    """What an index says of one file."""

    items: list[Item] | None = None
    tensor_names: tuple[str, ...] = ()
    size_bytes: int | None = None
    """It is set in ckptbench's own checkpoints."""


class Source(NamedTuple):
    """An index, and the folder that it lies in."""

    name: str
    folder: Folder
    data: Callable[[], bytes]


def is_an_index(name: str, folder: Folder) -> bool:
    if name == MANIFEST:
        return bool(re.fullmatch(r"step-\d{6,}", folder.name)) and is_ckptbenchs(folder)
    return any(re.fullmatch(pattern, name) for pattern in _READERS)


def is_ckptbenchs(folder: Folder) -> bool:
    manifest = folder.value(MANIFEST)
    is_marked = isinstance(manifest, dict) and {"work", "sha256"} <= manifest.keys()
    return is_marked or folder.has(r"rank-00000/.*")


def files_listed_in(source: Source) -> dict[str, Listed]:
    """Raises `Damage` if the index itself is not sound."""
    read = next(each for pattern, each in _READERS.items() if re.fullmatch(pattern, source.name))
    try:
        listed = read(source)
    except CkptbenchError:
        raise
    except Exception:
        raise Damage("structure", "cannot be parsed, and may be cut off") from None
    if not all(isinstance(name, str) and name == posixpath.normpath(name) for name in listed):
        raise Damage("structure", "names a file that cannot be in its folder")
    return listed


def _of_dcp(source: Source) -> dict[str, Listed]:
    metadata = source.folder.value(source.name)
    chunks = {
        (name, sizes_in(chunk["offsets"])): (dtype_in(tensor), sizes_in(chunk["sizes"]))
        for name, tensor in metadata["state_dict_metadata"].items()
        for chunk in tensor.get("chunks", ())
    }
    items, stored = defaultdict(list), set()
    for index, place in metadata["storage_data"].items():
        key = (
            _text(index["fqn"]),
            None if index.get("offset") is None else sizes_in(index["offset"]),
        )
        stored.add(key)
        dtype, shape = chunks.get(key, (None, ()))  # type: ignore[arg-type]
        offset, size_bytes = _count(place["offset"]), _count(place["length"])
        is_transformed = bool(place.get("transform_descriptors"))
        item = Item(offset, size_bytes, key[0], dtype, shape, is_transformed)
        items[_text(place["relative_path"])].append(item)
    if source.name == METADATA:  # A rank's own metadata has only that rank's part.
        _check_coverage(metadata["state_dict_metadata"], stored)
    return {name: Listed(own) for name, own in items.items()}


def _check_coverage(entries: dict[str, Any], stored: set[tuple[str, Any]]) -> None:
    """DCP loads a tensor with a chunk missing without an error, and leaves that part as it was."""
    for name, entry in entries.items():
        if "chunks" not in entry:
            is_covered = (name, None) in stored
        else:
            chunks = {
                sizes_in(each["offsets"]): sizes_in(each["sizes"]) for each in entry["chunks"]
            }
            held = sum(math.prod(size) for start, size in chunks.items() if (name, start) in stored)
            is_covered = held >= math.prod(sizes_in(entry["size"]))
        if not is_covered:
            raise Damage("structure", f"lists no data for a part of {_text(name)}")


def _of_snapshot(source: Source) -> dict[str, Listed]:
    manifest = source.folder.value(source.name, "manifest")
    items: dict[str, dict[int, Item]] = defaultdict(dict)
    for name, entry in manifest.items():
        for leaf in _leaves_of(entry):
            is_raw = leaf.get("serializer") == "buffer_protocol"
            dtype = _text(leaf["dtype"]).removeprefix("torch.") if is_raw else None
            shape = tuple(map(_count, leaf["shape"])) if is_raw else ()
            start, end = map(_count, leaf.get("byte_range") or (0, 0))
            size_bytes = _count(end - start) if leaf.get("byte_range") else WHOLE_FILE
            item = Item(start, size_bytes, name.partition("/")[2], dtype, shape)
            items[_text(leaf["location"])][start] = item
    return {name: Listed(list(own.values())) for name, own in items.items()}


def _leaves_of(entry: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "location" in entry:
        yield entry
    yield from (part["tensor"] for key in ("shards", "chunks") for part in entry.get(key, ()))


def _of_shards(source: Source) -> dict[str, Listed]:
    """Read a Hugging Face index. A folder may keep that of a copy which was left out."""
    names = defaultdict(list)
    for tensor, file in source.folder.value(source.name, "weight_map").items():
        names[_text(file)].append(tensor)
    if names.keys().isdisjoint(source.folder.files) and source.folder.has(WEIGHTS):
        return {}
    return {file: Listed(tensor_names=tuple(own)) for file, own in names.items()}


def _of_manifest(source: Source) -> dict[str, Listed]:
    try:
        files = decode_manifest(source.data(), MANIFEST).files
    except CkptbenchError as error:
        if error.exit_code != Damage.exit_code:
            raise
        raise Damage("checksum", str(error).removeprefix(f"{MANIFEST} ")) from None
    return {name: Listed(size_bytes=size_bytes) for name, size_bytes in files.items()}


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _count(value: Any) -> int:
    if not 0 <= operator.index(value) < 2**63:
        raise ValueError
    return int(value)


_READERS: dict[str, Callable[[Source], dict[str, Listed]]] = {
    r"(__\d+)?\.metadata": _of_dcp,
    re.escape(SNAPSHOT_METADATA): _of_snapshot,
    r"[^/]*\.(safetensors|bin)\.index(\.\w+)?\.json": _of_shards,
    re.escape(MANIFEST): _of_manifest,
}
