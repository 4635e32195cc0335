"""A pinned copy of the small files on a GPU, which moves there and back in a few large copies.

One copy between GPU and host takes longer than a fast disk needs for a small file.
"""

from collections.abc import Sequence
from itertools import groupby

from ckptbench.planning.tuning import MIRRORED_BELOW_BYTES
from ckptbench.rank.state.arena import DeviceArena, HostBlock
from ckptbench.rank.state.cuda import Copy, CopyStream
from ckptbench.workloads.image import PAGE_BYTES, FileImage, round_up


class Mirror:
    def __init__(self, arena: DeviceArena, files: Sequence[FileImage]) -> None:
        """`files` are all that the arena holds, in the order of their offsets."""
        by_size = groupby(files, lambda file: file.size_bytes < MIRRORED_BELOW_BYTES)
        runs = [list(run) for is_small, run in by_size if is_small]
        sizes = [run[-1].offset + run[-1].size_bytes - run[0].offset for run in runs]
        self.block = HostBlock(sum(round_up(size, PAGE_BYTES) for size in sizes))
        arena.gpu.pin(self.block.tensor, owner=self.block)
        self.starts: dict[int, int] = {}
        """Where each small file lies in the block, by its offset in the arena."""
        self._stream = CopyStream(arena.gpu)
        self._to_host: list[Copy] = []
        start = 0
        for run, size in zip(runs, sizes, strict=True):
            self.starts |= {file.offset: start + file.offset - run[0].offset for file in run}
            self._to_host.append((arena.span(run[0].offset, size), self.block.span(start, size)))
            start += round_up(size, PAGE_BYTES)

    def copy_to_host(self) -> None:
        self._stream.copy(self._to_host)

    def copy_to_gpu(self) -> None:
        self._stream.copy((on_host, on_gpu) for on_gpu, on_host in self._to_host)
