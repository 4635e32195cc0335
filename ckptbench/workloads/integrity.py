"""Tell whether a checkpoint's files are whole, from their structure and with a few small reads.

Nothing here imports torch, runs a pickle's code or looks at a tensor's bytes.
"""

import io
import json
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from ckptbench.errors import DataError
from ckptbench.units import MIB
from ckptbench.workloads import filenames
from ckptbench.workloads.dcp_metadata import METADATA, file_ends
from ckptbench.workloads.pickles import LEGACY_TORCH, legacy_torch_end
from ckptbench.workloads.pieces import safetensors_pieces

Read = Callable[[int, int], bytes]
"""Takes an offset and a size, both within the file."""

_HEAD_BYTES, _MOST_READ_BYTES = 64, 256 * MIB
_ZIP, _HDF5, _LFS_POINTER = b"PK\x03\x04", b"\x89HDF\r\n\x1a\n", b"version https://git-lfs"
# `torch.save`'s older format needs more than this for its magic number and version alone.
_PICKLE, _LEAST_TORCH_BYTES = b"\x80", 32
_TORCH_FILE = re.compile(r"\.(pt|pth|pth\.tar|ckpt)$", re.I)
_NEEDED_JSON = re.compile(r"(^|/)(trainer_state|(adapter_)?config|metadata|.*\.index)\.json$")
_INDEX = re.compile(r"\.(safetensors|bin)\.index\.json$")


class Finding(NamedTuple):
    is_checked: bool
    """Whether the file's format is known, and tells where the file must end."""
    damage: str | None = None


WHOLE, NOT_CHECKED = Finding(True), Finding(False)
_MISSING = Finding(True, "it is missing")


def check_file(name: str, size_bytes: int, read: Read) -> Finding:
    """Judge one file by itself. DCP's files need `check_dcp`."""
    is_json = _NEEDED_JSON.search(name)
    if name.endswith(".distcp") or not (is_json or _holds_tensors(name)):
        return NOT_CHECKED
    if not size_bytes:
        return Finding(True, "it is empty")
    try:
        if is_json:
            return _check_json(size_bytes, read)
        return _check_tensor_file(name, size_bytes, read)
    except DataError as error:
        return Finding(True, str(error))


def check_dcp(
    sizes: Mapping[str, int], read: Callable[[str, int, int], bytes]
) -> Iterator[tuple[str, Finding]]:
    """Judge each DCP folder's files by the offsets in its `.metadata`."""
    for folder in {posixpath.dirname(name) for name in sizes if name.endswith(".distcp")}:
        metadata = posixpath.join(folder, METADATA)
        if metadata not in sizes:
            # With `use_collectives=False` each rank writes one of its own.
            if posixpath.join(folder, f"__0{METADATA}") not in sizes:
                yield metadata, Finding(True, "it is missing, so DCP never finished this save")
            continue
        try:
            ends = file_ends(read(metadata, 0, sizes[metadata]))
        except DataError as error:
            yield metadata, Finding(True, str(error))
            continue
        yield metadata, WHOLE
        for name, end in ends.items():
            file = posixpath.join(folder, name)
            yield file, _reaches(end, sizes[file]) if file in sizes else _MISSING


def check_indexes(
    sizes: Mapping[str, int], read: Callable[[str, int, int], bytes]
) -> Iterator[tuple[str, Finding]]:
    """Name each shard that a Hugging Face index lists, and that is not there."""
    for index in filter(_INDEX.search, sizes):
        document = _json(sizes[index], partial(read, index))
        places = document.get("weight_map") if isinstance(document, dict) else None
        names = places.values() if isinstance(places, dict) else ()
        wanted = {posixpath.join(posixpath.dirname(index), str(name)) for name in names}
        if wanted & sizes.keys():  # A folder may keep the index of a copy that was left out.
            yield from ((name, _MISSING) for name in wanted - sizes.keys())


def _holds_tensors(name: str) -> bool:
    return filenames.is_tensor_file(name) or name.endswith(".pkl")


def _check_tensor_file(name: str, size_bytes: int, read: Read) -> Finding:
    if filenames.is_safetensors(name):
        safetensors_pieces(name, size_bytes, read)
        return WHOLE
    head = read(0, min(_HEAD_BYTES, size_bytes))
    if head.startswith(_LFS_POINTER):
        return Finding(True, "it is a Git LFS pointer, and holds no data")
    if _ZIP.startswith(head[: len(_ZIP)]):
        return _check_zip(_RangedFile(size_bytes, read))
    if LEGACY_TORCH.match(head):
        end = legacy_torch_end(io.BufferedReader(_RangedFile(size_bytes, read)))
        return NOT_CHECKED if end is None else _reaches(end, size_bytes)
    if head.startswith(_PICKLE) and size_bytes < _LEAST_TORCH_BYTES and not head.endswith(b"."):
        return _reaches(_LEAST_TORCH_BYTES, size_bytes)
    if head.startswith(_HDF5):
        return _check_hdf5(head, size_bytes)
    if _TORCH_FILE.search(name) and not any(head):
        return Finding(True, "it starts with zeros, as a file does whose data was never written")
    return NOT_CHECKED


def _check_zip(file: "_RangedFile") -> Finding:
    """`torch.save` writes a zip archive, whose directory comes last."""
    try:
        with zipfile.ZipFile(file) as archive:
            offsets = [entry.header_offset for entry in archive.infolist()]
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError):
        offsets = []
    if min(offsets, default=None) == 0:  # Or it is the directory of an archive inside this one.
        return WHOLE
    return Finding(True, f"it is cut off: its {file.size_bytes:,} bytes end in no zip directory")


def _check_hdf5(head: bytes, size_bytes: int) -> Finding:
    """The superblock's third address is the end of the file."""
    if len(head) < _HEAD_BYTES:
        return _reaches(_HEAD_BYTES, size_bytes)
    version = head[len(_HDF5)]
    width_at, addresses_at = {0: (13, 24), 1: (13, 28)}.get(version, (9, 12))
    width = head[width_at]
    end = head[addresses_at + 2 * width :][:width]
    return _reaches(int.from_bytes(end, "little"), size_bytes)


def _check_json(size_bytes: int, read: Read) -> Finding:
    if size_bytes > _MOST_READ_BYTES:
        return NOT_CHECKED
    if _json(size_bytes, read) is None:
        return Finding(True, "it is not valid JSON, and may be cut off")
    return WHOLE


def _json(size_bytes: int, read: Read) -> Any:
    try:
        return json.loads(read(0, size_bytes)) if size_bytes <= _MOST_READ_BYTES else None
    except (ValueError, RecursionError):
        return None


def _reaches(end: int, size_bytes: int) -> Finding:
    if end <= size_bytes:
        return WHOLE
    return Finding(True, f"it is cut off: it has {size_bytes:,} bytes, and needs at least {end:,}")


class _RangedFile(io.RawIOBase):
    """A seekable file over ranged reads, for the standard library's parsers."""

    def __init__(self, size_bytes: int, read: Read) -> None:
        self.size_bytes, self._read, self._position = size_bytes, read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size_bytes)[whence]
        if position < 0:
            raise OSError("negative seek position")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self.size_bytes - self._position, 0)
        count = left if size < 0 else min(size, left)
        if count > _MOST_READ_BYTES:
            raise DataError(f"its header is damaged: it claims {count:,} bytes")
        data = self._read(self._position, count) if count else b""
        self._position += count
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
