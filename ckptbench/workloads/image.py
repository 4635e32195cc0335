"""Lay out a rank's files in memory, byte for byte as safetensors files lie on storage."""

import json
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckptbench.units import KIB
from ckptbench.workloads.dtypes import DTYPES
from ckptbench.workloads.shards import FilePlan, Shard

PAGE_BYTES = 4 * KIB
"""Stored files are padded to this, whatever the kernel's page."""
_LARGE_FILE_BYTES = 64 * KIB


@dataclass(frozen=True, slots=True, eq=False)
class FileImage:
    plan: FilePlan
    offset: int
    """The offset in the arena, which is always the start of a page, as direct I/O needs."""
    header: bytes
    shards: tuple[tuple[Shard, int], ...]
    """Each shard, with its offset in the file."""
    size_bytes: int


@dataclass(frozen=True)
class Layout:
    """A rank's files in memory. Those that it writes come first, so a snapshot copies a prefix."""

    files: tuple[FileImage, ...]
    written: tuple[FileImage, ...]

    @property
    def size_bytes(self) -> int:
        return _end(self.files)

    @property
    def snapshot_bytes(self) -> int:
        return _end(self.written)

    def placed_shards(self) -> Iterator[tuple[Shard, int]]:
        """Yield every shard with its offset in the arena."""
        for file in self.files:
            for shard, offset in file.shards:
                yield shard, file.offset + offset


def lay_out(plans: Sequence[FilePlan], rank: int) -> Layout:
    files: list[FileImage] = []
    for plan in sorted(plans, key=lambda plan: plan.writer != rank):
        # The kernel's page, to which direct I/O aligns, is 64 KiB on some Arm hosts.
        large = mmap.PAGESIZE > PAGE_BYTES and plan.payload_bytes >= _LARGE_FILE_BYTES
        files.append(image_of(plan, round_up(_end(files), mmap.PAGESIZE if large else 1)))
    return Layout(tuple(files), tuple(file for file in files if file.plan.writer == rank))


def image_of(plan: FilePlan, offset: int = 0) -> FileImage:
    # The format allows no gaps, so only the order keeps each tensor aligned: widest first.
    shards = sorted(plan.shards, key=lambda shard: -DTYPES[shard.dtype].size_bytes)
    entries, starts, end = {}, [], 0
    for shard in shards:
        starts.append(end)
        end += shard.size_bytes
        entries[shard.name] = {
            "dtype": DTYPES[shard.dtype].safetensors,
            "shape": shard.size,
            "data_offsets": (starts[-1], end),
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    length = round_up(8 + len(text), PAGE_BYTES if end >= _LARGE_FILE_BYTES else 64)
    header = (length - 8).to_bytes(8, "little") + text.ljust(length - 8)
    placed = tuple((shard, length + start) for shard, start in zip(shards, starts, strict=True))
    return FileImage(plan, offset, header, placed, length + end)


def payload_bytes(files: Sequence[FileImage]) -> int:
    return sum(file.size_bytes - len(file.header) for file in files)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _end(files: Sequence[FileImage]) -> int:
    return round_up(files[-1].offset + files[-1].size_bytes, PAGE_BYTES) if files else 0
