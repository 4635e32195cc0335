"""`share`: each rank reads a part of the bytes, and passes it to all the others."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from ckptbench.rank.engines.group import RankGroup
from ckptbench.rank.engines.shared_reads import SharedRead
from ckptbench.rank.existing.files import PIECE_BYTES, Files
from ckptbench.rank.existing.memory import Memory, Placed, end_of, place
from ckptbench.rank.existing.source import Range
from ckptbench.units import MIB
from ckptbench.workloads.pieces import Piece, grouped

_ROUNDS = 8


def round_bytes(total_bytes: int, ranks: int) -> int:
    """A round is passed on while the next is read, so only the last one's passing takes time."""
    return min(max(total_bytes // _ROUNDS, ranks * MIB), PIECE_BYTES)


class Sharing:
    def __init__(
        self, files: Files, group: RankGroup, pieces: Sequence[Piece], *, is_in_place: bool
    ) -> None:
        """Set `is_in_place` if every rank holds every piece whole, in host memory."""
        self._files, self._group = files, group
        self._round_bytes = round_bytes(sum(piece.size_bytes for piece in pieces), group.size)
        self._buffers: list[Memory] = []
        if not is_in_place:
            largest = max(piece.size_bytes for piece in pieces)
            self._buffers = [Memory(max(largest, self._round_bytes) + MIB) for _ in range(2)]

    def load(self, pieces: Sequence[Piece], placed: Sequence[Placed], memory: Memory) -> None:
        own = {each.piece: each for each in placed}
        shared, previous = SharedRead(), None
        for number, part in enumerate(grouped(pieces, self._round_bytes)):
            if not self._buffers:
                self._begin(shared, [own[piece] for piece in part], memory)
                continue
            buffer, wholes = self._buffers[number % 2], place(part)
            self._begin(shared, wholes, buffer)
            if previous:
                shared.wait(but_for=1)
                _copy_out(*previous, own, memory)
            previous = wholes, buffer
        shared.finish()
        if previous:
            _copy_out(*previous, own, memory)

    def _begin(self, shared: SharedRead, wholes: Sequence[Placed], area: Memory) -> None:
        """Read this rank's part of a round, and start passing all parts on."""
        bounds = _bounds(wholes, self._group.size)
        first, end = bounds[self._group.rank : self._group.rank + 2]
        shared.read(partial(self._read, wholes, area, first, end))
        shared.pass_on(
            {rank: area.bytes[a:b] for rank, (a, b) in enumerate(pairwise(bounds)) if a < b}
        )

    def _read(self, wholes: Sequence[Placed], area: Memory, first: int, end: int) -> None:
        assert area.host
        ranges, of_dcp = [], []
        for each in wholes:
            start, stop = max(each.start, first), min(each.end, end)
            if start < stop and each.piece.needs_library:
                of_dcp.append(each)
            elif start < stop:
                offset = each.piece.offset + start - each.start
                ranges.append(Range(each.piece.file, offset, start, stop - start))
        self._files.source.read_at_once(ranges, area.host)
        self._files.load_dcp(of_dcp, area)


def _bounds(wholes: Sequence[Placed], ranks: int) -> list[int]:
    """Divide a round's bytes evenly. DCP can read only a whole entry, so none of those is cut."""
    first, end = wholes[0].start, end_of(wholes)
    bounds = [first + (end - first) * rank // ranks for rank in range(ranks + 1)]
    for each in (each for each in wholes if each.piece.needs_library):
        middle = (each.start + each.end) / 2
        for index in range(bisect_right(bounds, each.start), bisect_left(bounds, each.end)):
            bounds[index] = each.start if bounds[index] < middle else each.end
    return bounds


def _copy_out(
    wholes: Sequence[Placed],
    buffer: Memory,
    own: dict[Piece, Placed],
    memory: Memory,
) -> None:
    for whole in wholes:
        if placed := own.get(whole.piece):
            memory.tensor(placed).copy_(buffer.tensor(whole)[placed.within])
