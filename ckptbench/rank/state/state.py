"""A rank's training state: filled once, changed by each step, and checked after each load."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import torch

from ckptbench.rank.state.arena import Arena, DeviceArena, HostBlock
from ckptbench.rank.state.cuda import CudaDevice
from ckptbench.rank.state.pattern import PERIOD_BYTES, Bytes, Pattern
from ckptbench.units import MIB
from ckptbench.workloads.image import FileImage, Layout
from ckptbench.workloads.shards import Rectangle, Shard

SPOILED = 0xA5
_TILE_BYTES = 16 * PERIOD_BYTES
# The most that filling or verifying moves at once.
_PIECE_BYTES = MIB
_CHUNKS_IN_A_PIECE = 4
_MARK_STRIDE_BYTES = 16 * MIB


class State:
    def __init__(
        self,
        layout: Layout,
        pattern: Pattern,
        *,
        separate: bool = False,
        room_bytes: int = 0,
        device: CudaDevice | None = None,
        buffer_bytes: int = 0,
        buffers: int = 1,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Allocate one block of at least `room_bytes`, or each tensor apart if `separate`.

        On a device, I/O goes through `buffers` pinned buffers that hold its largest request.
        """
        self.layout, self.device = layout, device
        self.step = 0
        self._pattern, self._on_progress, self._separate = pattern, on_progress, separate
        self._buffers = max(buffer_bytes, _PIECE_BYTES), buffers
        self.arena = self._allocate(max(layout.size_bytes, room_bytes))
        self._marked = False
        self._marks: list[torch.Tensor] = []

    def rearrange(self, layout: Layout) -> None:
        """Hold another rank's tensors from now on. A single block has room for them already."""
        self.layout, self._marks, self._marked = layout, [], False
        if self._separate:
            self.arena.release()
            self.arena = self._allocate(layout.size_bytes)

    def new_snapshot(self, size_bytes: int, shared_fd: int = -1) -> HostBlock:
        """Allocate host memory for a copy of the arena's first bytes."""
        snapshot = HostBlock(size_bytes, self._on_progress, shared_fd)
        if self.device:
            self.device.pin(snapshot.tensor, owner=snapshot)
        return snapshot

    def adopt(self, step: int) -> None:
        """Take the tensors as this step's, and put the files' headers between them."""
        if not self._separate:
            for file in self.layout.files:
                self._put(file.offset, np.frombuffer(file.header, np.uint8))
        self.step = step

    def fill(self, step: int) -> None:
        for shard, start in self.layout.placed_shards():
            for offset, data in self._chunks(shard, step):
                self._put(start + offset, data)
        self.adopt(step)
        self._marked = False
        self._marks = [
            self.arena.span(start, size)[(size - 1) % _MARK_STRIDE_BYTES :: _MARK_STRIDE_BYTES]
            for shard, start in self.layout.placed_shards()
            if (size := shard.size_bytes)
        ]

    def mark(self) -> None:
        """Change a few bytes of each tensor, its last among them, until the next `advance`.

        A snapshot that is not complete by now fails verification, and a save loses no time to this.
        """
        if self._marks:
            torch._foreach_add_(self._marks, 1)
            self._marked = True

    def go_on_from(self, loaded_step: int) -> None:
        """Return to this step, after an older one was loaded and verified in its place."""
        step, self.step, self._marked = self.step, loaded_step, False
        if self._marks:
            self.advance(step - loaded_step)
        else:  # It has held another rank's tensors, or holds none.
            self.fill(step)

    def advance(self, steps: int = 1) -> None:
        """Transform the bytes that are there, so that an earlier mistake stays visible."""
        if self._marked:
            torch._foreach_sub_(self._marks, 1)
            self._marked = False
        tiles: dict[str, torch.Tensor] = {}
        for shard, start in self.layout.placed_shards():
            if not shard.size_bytes:
                continue
            if shard.dtype not in tiles:
                old = self._pattern.mask(shard.dtype, self.step)
                new = self._pattern.mask(shard.dtype, self.step + steps)
                tile = np.tile(old ^ new, _TILE_BYTES // PERIOD_BYTES + 1)
                tiles[shard.dtype] = torch.from_numpy(tile).to(self.arena.device)
            data, box = self.arena.span(start, shard.size_bytes), shard.rectangle()
            if box.contiguous:
                _xor_run(data, tiles[shard.dtype], box)
            else:
                _xor_rows(data, tiles[shard.dtype], box)
            self._on_progress()
        self.arena.settle()
        self.step += steps

    def spoil(self) -> None:
        self.arena.overwrite(SPOILED)

    def wrong_tensors(self, step: int) -> list[tuple[FileImage, Shard, int]]:
        """Find the first tensor of each file that is not a step's, and its first wrong byte."""
        wrong = []
        for file in self.layout.files:
            for shard, start in file.shards:
                found = (
                    offset + index
                    for offset, data in self._chunks(shard, step)
                    if (index := self.difference(file.offset + start + offset, data)) is not None
                )
                if (index := next(found, None)) is not None:
                    wrong.append((file, shard, index))
                    break
        return wrong

    def difference(self, start: int, expected: Bytes) -> int | None:
        """Find the first byte in which the arena differs from what is expected."""
        for offset in range(0, len(expected), _PIECE_BYTES):
            piece = expected[offset : offset + _PIECE_BYTES]
            with self.arena.reading(start + offset, len(piece)) as view:
                differs = np.frombuffer(view, np.uint8) != piece
            self._on_progress()
            if differs.any():
                return offset + int(differs.argmax())
        return None

    def _allocate(self, size_bytes: int) -> Arena:
        tensors = [
            (start, shard.size_bytes)
            for shard, start in self.layout.placed_shards()
            if shard.size_bytes
        ]
        if self.device:
            regions = tensors if self._separate else [(0, size_bytes)]
            return DeviceArena(self.device, regions, *self._buffers)
        if self._separate:
            return Arena.on_host(tensors)
        return HostBlock(size_bytes, self._on_progress)

    def _chunks(self, shard: Shard, step: int) -> Iterator[tuple[int, Bytes]]:
        """Yield a shard's bytes. For a GPU they are joined, as each copy has a fixed cost."""
        chunks = self._pattern.chunks(shard, step)
        if not self.device:
            yield from chunks
            return
        while joined := list(islice(chunks, _CHUNKS_IN_A_PIECE)):
            yield joined[0][0], np.concatenate([data for _, data in joined])

    def _put(self, start: int, data: Bytes) -> None:
        for offset in range(0, len(data), _PIECE_BYTES):
            piece = data[offset : offset + _PIECE_BYTES]
            with self.arena.writing(start + offset, len(piece)) as view:
                view[:] = piece.data
            self._on_progress()


def _xor_run(data: torch.Tensor, tile: torch.Tensor, box: Rectangle) -> None:
    tile = tile[box.position % PERIOD_BYTES :][:_TILE_BYTES]
    bulk = len(data) - len(data) % _TILE_BYTES
    if bulk:
        data[:bulk].view(-1, _TILE_BYTES).bitwise_xor_(tile)
    data[bulk:].bitwise_xor_(tile[: len(data) - bulk])


def _xor_rows(data: torch.Tensor, tile: torch.Tensor, box: Rectangle) -> None:
    """Apply a mask to a shard of columns, each row of which starts at a phase of its own."""
    repeated = tile[:PERIOD_BYTES].repeat(box.width_bytes // PERIOD_BYTES + 2)
    windows = repeated.unfold(0, box.width_bytes, 1)
    rows = data.view(box.rows, box.width_bytes)
    numbers = torch.arange(box.rows, device=data.device)
    phases = (box.position + numbers * box.stride_bytes) % PERIOD_BYTES
    batch = max(1, _PIECE_BYTES // max(box.width_bytes, 1))
    for row in range(0, box.rows, batch):
        rows[row : row + batch].bitwise_xor_(windows[phases[row : row + batch]])
