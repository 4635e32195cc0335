"""The sizes of any folder's files, each on the rank that wrote it or else spread evenly."""

import functools
import heapq

from ckptbench.workloads.shards import FilePlan, Shard, Work


class FileSizesWork(Work, frozen=True, kw_only=True, tag="file-sizes", omit_defaults=True):
    sizes: tuple[int, ...]
    """The size of each file, largest first."""
    writers: tuple[int, ...] = ()

    def files_of(self, rank: int) -> list[FilePlan]:
        return [
            FilePlan(
                f"rank-{rank:05}/file-{index:05}",
                rank,
                (Shard.whole(f"file.{index}", "uint8", (self.sizes[index],)),),
            )
            for index in _dealt(self)[rank]
        ]

    def payload_bytes(self) -> int:
        return sum(self.sizes)

    def file_count(self) -> int:
        return len(self.sizes)

    def heaviest_ranks(self) -> list[int]:
        loads = [sum(self.sizes[index] for index in own) for own in _dealt(self)]
        return [loads.index(max(loads))]


@functools.lru_cache(maxsize=4)
def _dealt(work: FileSizesWork) -> list[list[int]]:
    hands: list[list[int]] = [[] for _ in range(work.ranks)]
    loads = [(0, rank) for rank in range(work.ranks)]
    for index, size in enumerate(work.sizes):
        if work.writers:
            hands[work.writers[index]].append(index)
            continue
        load, rank = loads[0]
        hands[rank].append(index)
        heapq.heapreplace(loads, (load + max(size, 1), rank))
    return hands
