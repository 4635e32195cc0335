"""A checkpoint as a training stack writes it: some files of one rank, and some of every rank."""

import functools

from msgspec import Struct

from ckptbench.workloads.shards import FilePlan, Shard, Work

OF_THE_OPTIMIZER = "optimizer."
"""Starts the name of each tensor that an optimizer holds, and not the model."""


class StackFile(Struct, frozen=True):
    name: str
    tensors: tuple[Shard, ...]
    writer: int | None
    """With `None`, every rank writes such a file of its own."""

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)

    @property
    def holds_weights(self) -> bool:
        return not all(tensor.name.startswith(OF_THE_OPTIMIZER) for tensor in self.tensors)


class StackWork(Work, frozen=True, kw_only=True, tag="stack"):
    files: tuple[StackFile, ...]
    world: int
    is_replicated: bool = False
    """Whether every rank holds and loads what rank 0 writes for all, as under DDP and ZeRO."""

    @property
    def world_size(self) -> int:
        return self.world

    @property
    def has_one_writer(self) -> bool:
        return all(file.writer == 0 for file in self.files)

    def files_of(self, rank: int) -> list[FilePlan]:
        plans = []
        for file in self.files:
            if file.writer is None:
                plans.append(FilePlan(f"rank-{rank:05}/{file.name}", rank, _own(file, rank)))
            elif file.writer == rank or self._is_held_by_all(file):
                name = f"rank-{file.writer:05}/{file.name}"
                plans.append(FilePlan(name, file.writer, file.tensors))
        return plans

    def payload_bytes(self) -> int:
        return sum(file.size_bytes * self._copies(file) for file in self.files)

    def loaded_bytes(self) -> int:
        replicated_bytes = sum(file.size_bytes for file in self.files if self._is_held_by_all(file))
        return self.payload_bytes() + (self.ranks - 1) * replicated_bytes

    def file_count(self) -> int:
        return sum(map(self._copies, self.files))

    def names(self) -> list[str]:
        return [file.name for file in self.files]

    def heaviest_ranks(self) -> list[int]:
        own = [file for file in self.files if file.writer and file.writer < self.ranks]
        largest = max(own, key=lambda file: file.size_bytes, default=None)
        return [0, largest.writer] if largest and largest.writer else [0]

    def _is_held_by_all(self, file: StackFile) -> bool:
        if not self.is_replicated or file.writer != 0:
            return False
        shares_the_optimizer = self.has_one_writer
        shares_the_weights = not any(each.writer and each.holds_weights for each in self.files)
        return shares_the_optimizer or (file.holds_weights and shares_the_weights)

    def _copies(self, file: StackFile) -> int:
        if file.writer is None:
            return self.ranks
        return int(file.writer < self.ranks)


@functools.lru_cache(maxsize=16)
def _own(file: StackFile, rank: int) -> tuple[Shard, ...]:
    return tuple(Shard.whole(f"{t.name}@{rank}", t.dtype, t.shape) for t in file.tensors)
