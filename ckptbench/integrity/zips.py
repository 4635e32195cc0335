"""Zip archives, as `torch.save` and NumPy write them. Each entry has a CRC-32."""

import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from ckptbench.integrity.parts import (
    MOST_HEADER_BYTES,
    Damage,
    Data,
    Packed,
    Part,
    Read,
    Tensor,
    Unknown,
)
from ckptbench.integrity.ranged import RangedFile
from ckptbench.units import MIB, format_size

MAGIC = b"PK\x03\x04"

_LOCAL_HEADER = struct.Struct("<4s2xHH16xHH")
"""The magic number, the flags, the method, and the lengths of the name and of the extra field."""
_ENTRY_LENGTHS = struct.Struct("<28xHHH12x")
"""Those of the name, the extra field and the comment, in an entry of the directory."""
_END = struct.Struct("<4sHHHHIIH")
_END_64 = struct.Struct("<4sQ4xIIQQQQ4sIQI")
"""The ZIP64 end record with its locator."""
_IS_ENCRYPTED_OR_PATCHED, _IS_UTF_8 = 0x2061, 0x800
_MOST_INFLATION, _HARMLESS_BYTES = 100, 256 * MIB
_MOST_DIRECTORY_BYTES = 32 * MIB
"""Python's zipfile needs about ten times a directory's size in memory."""

TensorsAt = Callable[[int, int], tuple[Tensor, ...]]
"""Lists an entry's tensors, given the offset and the size of its data."""


class Entry(NamedTuple):
    info: zipfile.ZipInfo
    offset: int
    """That of its local header, in the whole file."""
    size_bytes: int
    """Up to the next entry."""

    @property
    def name(self) -> str:
        """torch puts all entries into one folder, which is left out."""
        return self.info.filename.partition("/")[2] or self.info.filename


class Archive:
    """Raises `Damage` unless its directory is sound."""

    def __init__(self, read: Read, size_bytes: int, start: int = 0) -> None:
        self._read = read
        file = RangedFile(_bounded(read), size_bytes, start)
        try:
            with zipfile.ZipFile(file) as archive:
                infos, directory_at = archive.infolist(), archive.start_dir
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError, struct.error):
            infos, directory_at = [], 0
        infos.sort(key=lambda info: info.header_offset)
        # A cut archive may end in the directory of another that it holds.
        if not infos or infos[0].header_offset:
            raise _without_directory(read, size_bytes, start)
        _check_directory(file, len(infos), directory_at)
        ends = [*(info.header_offset for info in infos[1:]), directory_at]
        self.entries = [
            Entry(info, start + info.header_offset, end - info.header_offset)
            for info, end in zip(infos, ends, strict=True)
        ]
        for entry in self.entries:
            _check_entry(entry)
        inflated_bytes = sum(info.file_size for info in infos)
        if inflated_bytes > max(_HARMLESS_BYTES, _MOST_INFLATION * size_bytes):
            raise Damage("structure", f"is refused: it unpacks to {format_size(inflated_bytes)}")
        # `torch.serialization.set_crc32_options(False)` stores 0 for each.
        self.has_crcs = any(info.CRC for info in infos)

    def named(self, name: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.name == name), None)

    def content(self, entry: Entry) -> bytes | None:
        """Read a small entry. Gives `None` if it is too large, or packed in an unknown way."""
        info = entry.info
        if info.file_size > MOST_HEADER_BYTES or not _is_readable(info):
            return None
        data = b"".join(_pieces(entry, _data_offset(entry, self._read), self._read))
        if self.has_crcs and zlib.crc32(data) != info.CRC:
            raise crc_failure(entry.name)
        return data

    def part(self, entry: Entry, label: str, tensors_at: TensorsAt | None = None) -> Packed:
        unpack = partial(_unpack, entry, label, self.has_crcs, tensors_at)
        return Packed(entry.offset, entry.size_bytes, unpack)


def crc_failure(label: str) -> Damage:
    return Damage("checksum", f"fails its CRC-32 check in {label}")


def ends_as_an_archive(read: Read, size_bytes: int, start: int = 0) -> bool:
    return size_bytes > _END.size and read(start + size_bytes - _END.size, 4) == b"PK\x05\x06"


def _bounded(read: Read) -> Read:
    def bounded(offset: int, count: int) -> bytes:
        if count > _MOST_DIRECTORY_BYTES:
            raise Damage("structure", f"is refused: its zip directory has {format_size(count)}")
        return read(offset, count)

    return bounded


def _without_directory(read: Read, size_bytes: int, start: int) -> Damage:
    tail = read(start + max(size_bytes - _END.size, 0), min(size_bytes, _END.size))
    if ends_as_an_archive(read, size_bytes, start):
        return Damage("structure", "has a damaged zip directory")
    if size_bytes > _END.size and not any(tail):
        return Damage("unwritten", "ends in zeros where its zip directory should be")
    return Damage(
        "cut-off", f"is cut off after {format_size(size_bytes)}, before its zip directory"
    )


def _check_directory(file: RangedFile, count: int, directory_at: int) -> None:
    """Check the fields that torch's reader depends on, and that Python's ignores."""
    file.seek(directory_at)
    directory, end = file.read(), 0
    for _ in range(count):
        end += _ENTRY_LENGTHS.size + sum(_ENTRY_LENGTHS.unpack_from(directory, end))
    if not directory.startswith((b"PK\x05\x06", b"PK\x06\x06"), end):
        raise Damage("structure", "has a damaged zip directory")
    size_bytes, tail = directory_at + len(directory), directory[end:]
    magic, *disks, here, total, _, _, _ = _END.unpack(tail[-_END.size :])
    if magic != b"PK\x05\x06":  # It ends in a comment, so torch did not write it.
        return
    is_sound = not any(disks) and here == total and total in (count, 0xFFFF)
    if len(tail) == _END.size + _END_64.size and tail.startswith(b"PK\x06\x06"):
        _, length, *disks, here, total, _, at, _, disk, own_at, disk_count = _END_64.unpack_from(
            tail
        )
        has_its_place = own_at == size_bytes - len(tail) and length == 44 and at == directory_at
        is_sound = (
            has_its_place and not any((*disks, disk, disk_count - 1)) and here == total == count
        )
    if not is_sound:
        raise Damage("structure", "has a damaged zip directory")


def _check_entry(entry: Entry) -> None:
    info = entry.info
    is_stored = info.compress_type == zipfile.ZIP_STORED
    is_sound = (
        entry.size_bytes >= _LOCAL_HEADER.size + info.compress_size
        and not (is_stored and info.compress_size != info.file_size)
        and not (info.flag_bits & _IS_ENCRYPTED_OR_PATCHED or info.volume)
        and not (info.file_size and info.external_attr & 0x10)  # That marks a folder.
    )
    if not is_sound:
        raise Damage("structure", f"has a damaged zip directory at {entry.name}")


def _is_readable(info: zipfile.ZipInfo) -> bool:
    return info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def _data_offset(entry: Entry, read: Read) -> int:
    """Read an entry's local header, which must agree with the directory."""
    info = entry.info
    name = info.orig_filename.encode("utf-8" if info.flag_bits & _IS_UTF_8 else "cp437")
    head = read(entry.offset, min(_LOCAL_HEADER.size + len(name), entry.size_bytes))
    magic, _, method, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(head)
    header_bytes = _LOCAL_HEADER.size + name_bytes + extra_bytes
    if not any(head):
        raise Damage("unwritten", f"has zeros in place of {entry.name}")
    agrees = (magic, method, head[_LOCAL_HEADER.size :]) == (MAGIC, info.compress_type, name)
    if not agrees or header_bytes + info.compress_size > entry.size_bytes:
        raise Damage("structure", f"has a damaged zip header at {entry.name}")
    offset: int = entry.offset + header_bytes
    return offset


def _unpack(
    entry: Entry, label: str, has_crc: bool, tensors_at: TensorsAt | None, read: Read
) -> Iterator[Part]:
    info, offset = entry.info, _data_offset(entry, read)
    if info.compress_type == zipfile.ZIP_STORED:
        tensors = tensors_at(offset, info.file_size) if tensors_at else ()
        yield Data(offset, info.file_size, label, info.CRC if has_crc else None, tensors)
    elif _is_readable(info):
        crc = 0
        for piece in _pieces(entry, offset, read):
            crc = zlib.crc32(piece, crc)
        if has_crc and crc != info.CRC:
            raise crc_failure(label)
    else:
        yield Unknown(offset, info.compress_size)


def _pieces(entry: Entry, offset: int, read: Read) -> Iterator[bytes]:
    """Yield an entry's content, and never more than the size that it declares."""
    info, inflater = entry.info, zlib.decompressobj(-zlib.MAX_WBITS)
    left_bytes, end = info.file_size, offset + info.compress_size
    for start in range(offset, end, 4 * MIB):
        data = read(start, min(4 * MIB, end - start))
        if info.compress_type == zipfile.ZIP_STORED:
            yield data
            continue
        try:
            while left_bytes > 0 and (piece := inflater.decompress(data, min(MIB, left_bytes))):
                left_bytes, data = left_bytes - len(piece), inflater.unconsumed_tail
                yield piece
        except zlib.error:
            raise Damage("structure", f"cannot be unpacked at {entry.name}") from None
