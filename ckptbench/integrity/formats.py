"""Recognise a file's format, check its structure, and name the parts that hold its data."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ckptbench.errors import DataError
from ckptbench.integrity import torchfiles, zips
from ckptbench.integrity.parts import (
    MOST_HEADER_BYTES,
    Damage,
    Data,
    Parsed,
    Part,
    Read,
    Tensor,
    Unknown,
    cut_off,
)
from ckptbench.integrity.ranged import with_cached_ends
from ckptbench.units import MIB, format_size
from ckptbench.workloads import filenames
from ckptbench.workloads.pickles import outline
from ckptbench.workloads.pieces import safetensors_header

_HEAD_BYTES = 64
_HDF5, _LFS_POINTER, _PICKLE = b"\x89HDF\r\n\x1a\n", b"version https://git-lfs", b"\x80"
_TORCH_FILE = re.compile(r"\.(pt|pth|pth\.tar|ckpt|pkl)$", re.I)
_MOST_PARSED_BYTES = 48 * MIB
"""JSON and pickles take about ten times their size in memory."""
_BITSANDBYTES = ".absmax"
"""A tensor with this beside it holds packed 4-bit values, whatever its type says."""


def has_a_known_format(name: str, size_bytes: int) -> bool:
    """Tell whether a file is worth opening. Any large one may be a zip archive."""
    if name.endswith(".distcp"):  # Only DCP's metadata tells what is in it.
        return False
    is_named_so = filenames.is_tensor_file(name) or name.lower().endswith((".pkl", ".json"))
    return is_named_so or filenames.is_state(name, size_bytes)


def file_parts(name: str, size_bytes: int, read: Read, *, is_quick: bool = False) -> list[Part]:
    """Raises `Damage` for a fault in the structure. `is_quick` leaves the pickles unread."""
    if not has_a_known_format(name, size_bytes):
        return [Unknown(0, size_bytes)]
    if not size_bytes:
        raise Damage("empty", "is empty")
    read = with_cached_ends(read, size_bytes)
    head = read(0, min(_HEAD_BYTES, size_bytes))
    if head.startswith(_LFS_POINTER):
        raise Damage("structure", "is a Git LFS pointer, and holds no data")
    if name.lower().endswith(".json"):
        return [_json_part(size_bytes, read)]
    if filenames.is_safetensors(name):
        return list(safetensors_parts(size_bytes, read))
    if zips.MAGIC.startswith(head[: len(zips.MAGIC)]):
        archive = zips.Archive(read, size_bytes)
        return [] if is_quick else torchfiles.archive_parts(archive)
    if torchfiles.LEGACY.match(head):
        return torchfiles.legacy_parts(read, size_bytes)
    if head.startswith(_HDF5):
        _check_hdf5(head, size_bytes)
        return [Parsed()]
    if filenames.is_tensor_file(name) or _TORCH_FILE.search(name):
        check_lost_start(read, size_bytes, 0, is_torch=bool(_TORCH_FILE.search(name)))
        if head.startswith(_PICKLE) and (_TORCH_FILE.search(name) or size_bytes < _HEAD_BYTES):
            return [_pickle_part(size_bytes, read)]
    return [Unknown(0, size_bytes)]


def check_lost_start(read: Read, size_bytes: int, start: int, *, is_torch: bool) -> None:
    """Raise if bytes that do not begin as an archive does should have been one."""
    has_directory = zips.ends_as_an_archive(read, size_bytes, start)
    if (has_directory or is_torch) and not any(read(start, min(_HEAD_BYTES, size_bytes))):
        raise Damage("unwritten", "has zeros in place of its start, so that was never written")
    if has_directory:
        raise Damage("structure", "has a damaged zip header at its start")


def plain_values(name: str, size_bytes: int, read: Read) -> Any:
    """Give what a JSON, pickle or `torch.save` file holds, or `None` if it cannot be read."""
    read = with_cached_ends(read, size_bytes)
    with suppress(Damage):
        if size_bytes > len(zips.MAGIC) and read(0, len(zips.MAGIC)) == zips.MAGIC:
            return torchfiles.pickled_in(zips.Archive(read, size_bytes))
    if not 0 < size_bytes <= (8 * MOST_HEADER_BYTES if "metadata" in name else _MOST_PARSED_BYTES):
        return None
    data = read(0, size_bytes)
    try:
        return outline(io.BytesIO(data)) if data.startswith(_PICKLE) else json.loads(data)
    except Exception:
        return None


def safetensors_parts(size_bytes: int, read: Read) -> Iterator[Part]:
    """The library wants the tensors to fill the file exactly, with no gap and no overlap."""
    try:
        end, pieces = safetensors_header("", size_bytes, read)
    except DataError:
        raise _without_header(size_bytes, read) from None
    yield Data(0, end, "its header")
    needed_bytes = max((piece.offset + piece.size_bytes for piece in pieces), default=end)
    if needed_bytes > size_bytes:
        raise cut_off(size_bytes, needed_bytes)
    names = {piece.box.name for piece in pieces}
    for piece in pieces:
        box = piece.box
        if piece.offset != end:
            raise Damage("structure", f"has a damaged header: {box.name} is out of place")
        dtype = "uint8" if box.name + _BITSANDBYTES in names else box.dtype
        tensor = Tensor(end, piece.size_bytes, box.name, dtype, box.shape)
        yield Data(end, piece.size_bytes, box.name, None, (tensor,))
        end += piece.size_bytes
    if end < size_bytes:
        raise Damage("structure", f"has {size_bytes - end:,} bytes more than its header names")


def _without_header(size_bytes: int, read: Read) -> Damage:
    head = read(0, min(_HEAD_BYTES, size_bytes))
    if not any(head):
        return Damage("unwritten", "has zeros in place of its header, so that was never written")
    claimed_bytes = 8 + int.from_bytes(head[:8], "little")
    if size_bytes < claimed_bytes < MOST_HEADER_BYTES and head[8:9] in (b"{", b""):
        return Damage("cut-off", f"is cut off after {format_size(size_bytes)}, within its header")
    return Damage("structure", "has no valid safetensors header")


def _json_part(size_bytes: int, read: Read) -> Part:
    """Some logs with that ending hold a JSON value on each line."""
    if size_bytes > _MOST_PARSED_BYTES:
        return Unknown(0, size_bytes)
    data = read(0, size_bytes)
    lines = [line for line in data.splitlines() if line.strip()]
    if not (_is_json(data) or (len(lines) > 1 and all(map(_is_json, lines)))):
        raise Damage("structure", "is not valid JSON, and may be cut off")
    return Parsed()


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return False
    return True


def _pickle_part(size_bytes: int, read: Read) -> Part:
    """Other data may follow a pickle, or lie within it, as joblib's arrays do."""
    if size_bytes > _MOST_PARSED_BYTES:
        return Unknown(0, size_bytes)
    file = io.BytesIO(read(0, size_bytes))
    try:
        outline(file)
    except Exception:
        if file.tell() >= size_bytes:
            text = f"is cut off after {format_size(size_bytes)}, within its pickle"
            raise Damage("cut-off", text) from None
    return Parsed() if file.tell() == size_bytes else Unknown(0, size_bytes)


def _check_hdf5(head: bytes, size_bytes: int) -> None:
    """The superblock's third address is the end of the file."""
    if len(head) < _HEAD_BYTES:
        raise Damage("cut-off", f"is cut off after {format_size(size_bytes)}, within its header")
    width_at, addresses_at = {0: (13, 24), 1: (13, 28)}.get(head[len(_HDF5)], (9, 12))
    width = head[width_at]
    end = int.from_bytes(head[addresses_at + 2 * width :][:width][:8], "little")
    if end > size_bytes:
        raise cut_off(size_bytes, end)
