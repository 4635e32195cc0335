"""The vocabulary of a plan: which part of which tensor goes in which file, on which rank."""

import math
import operator
from collections.abc import Iterator

from msgspec import Struct

from ckptbench.workloads.dtypes import DTYPES

MAX_RANKS = 131_072
MAX_FILES_PER_RANK = 1_000_000


class Shard(Struct, frozen=True):
    """A box of one tensor. Only the first two dimensions are ever split."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, name: str, dtype: str, shape: tuple[int, ...]) -> "Shard":
        return cls(name, dtype, shape, (0,) * len(shape), shape)

    @property
    def size_bytes(self) -> int:
        return math.prod(self.size) * DTYPES[self.dtype].size_bytes

    def overlap(self, other: "Shard") -> "Shard | None":
        """Find the box that two shards of one tensor share."""
        start = tuple(map(max, self.start, other.start))
        ends = (map(operator.add, each.start, each.size) for each in (self, other))
        size = tuple(map(operator.sub, map(min, *ends), start))
        if any(length <= 0 for length in size):
            return None
        return Shard(self.name, self.dtype, self.shape, start, size)

    def rectangle(self) -> "Rectangle":
        item = DTYPES[self.dtype].size_bytes
        cell = math.prod(self.shape[2:]) * item
        shape, start, size = (*self.shape, 1, 1), (*self.start, 0, 0), (*self.size, 1, 1)
        return Rectangle(shape[1] * cell, start[0], size[0], start[1] * cell, size[1] * cell)


class Rectangle(Struct, frozen=True):
    """A shard as rows of bytes within its tensor's rows."""

    stride_bytes: int
    first_row: int
    rows: int
    column_bytes: int
    width_bytes: int

    @property
    def contiguous(self) -> bool:
        return self.width_bytes == self.stride_bytes or self.rows <= 1

    @property
    def position(self) -> int:
        """The offset of the first byte in the whole tensor."""
        return self.first_row * self.stride_bytes + self.column_bytes


class FilePlan(Struct, frozen=True):
    name: str
    """The path within a checkpoint's folder, without the engine's extension."""
    writer: int
    shards: tuple[Shard, ...]

    @property
    def payload_bytes(self) -> int:
        return sum(shard.size_bytes for shard in self.shards)


class Work(Struct, frozen=True, kw_only=True, tag_field="kind"):
    """A workload resolved for some ranks. Manifests store it, so its plans must never change."""

    ranks: int

    def files_of(self, rank: int) -> list[FilePlan]:
        """List the files whose tensors a rank holds and loads. It writes only its own."""
        raise NotImplementedError

    def written_by(self, rank: int) -> list[FilePlan]:
        return [file for file in self.files_of(rank) if file.writer == rank]

    def each_file(self, rank: int) -> Iterator[FilePlan]:
        """Yield what `files_of` lists, where that could be too much to hold at once."""
        return iter(self.files_of(rank))

    @property
    def job(self) -> "Work":
        """The work whose ranks are those of the job. That differs only under `--whole-job`."""
        return self

    @property
    def world_size(self) -> int:
        """The size of the job whose first `ranks` are played."""
        return self.ranks

    @property
    def is_subset(self) -> bool:
        return self.world_size > self.ranks

    @property
    def has_trainer_state(self) -> bool:
        """Whether a checkpoint also holds a little that is no tensor."""
        return False

    def parameters(self) -> int | None:
        return None

    def payload_bytes(self) -> int:
        raise NotImplementedError

    def loaded_bytes(self) -> int:
        """Add up what all ranks load, so that a replicated tensor counts for each replica."""
        return self.payload_bytes()

    def file_count(self) -> int:
        raise NotImplementedError

    def names(self) -> list[str]:
        """List the free text that goes into file names, which a manifest's reader checks."""
        return []

    def kinds_of_file(self, rank: int) -> list[tuple[FilePlan, int]]:
        """List a rank's files for sizing: one of each shape, and how many there are of it."""
        return [(file, 1) for file in self.files_of(rank)]

    def heaviest_ranks(self) -> list[int]:
        """Pick a few ranks, among which are those that hold and write the most."""
        return [0]
