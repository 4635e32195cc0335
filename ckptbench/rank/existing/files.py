"""The user's files, each loaded by the library of its format."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

from ckptbench.errors import DataError
from ckptbench.rank.engines.base import parsing
from ckptbench.rank.existing.memory import Memory, Placed, end_of, place
from ckptbench.rank.existing.source import Range, Source
from ckptbench.units import MIB
from ckptbench.workloads.dcp_metadata import METADATA
from ckptbench.workloads.filenames import dcp_folders, is_safetensors
from ckptbench.workloads.pieces import Piece, grouped, plain_piece, safetensors_pieces

if TYPE_CHECKING:
    from ckptbench.rank.existing.dcpfolder import DcpFolder

PIECE_BYTES = 128 * MIB
"""The most that passes through a buffer at once."""


class Files:
    def __init__(self, source: Source, sizes: Mapping[str, int], *, uses_safetensors: bool) -> None:
        self.source, self.sizes, self._uses_safetensors = source, sizes, uses_safetensors
        self._buffer: Memory | None = None
        self._dcp = {folder: _open_dcp(source, folder, sizes) for folder in dcp_folders(sizes)}

    def pieces(self) -> list[Piece]:
        """Read the headers. Raises `DataError`, with a file's name, for what cannot be loaded."""
        pieces = [piece for folder in self._dcp.values() for piece in folder.pieces()]
        of_dcp = {piece.file for piece in pieces}
        of_dcp |= {posixpath.join(folder, METADATA) for folder in self._dcp}
        for file, size_bytes in self.sizes.items():
            if file not in of_dcp:
                pieces += self._pieces_of(file, size_bytes)
        return [piece for piece in pieces if piece.size_bytes]

    def forget(self) -> None:
        """Have the load read DCP's metadata again, as a new process would."""
        for folder in self._dcp.values():
            folder.forget()

    def prepare(self, placed: Sequence[Placed], memory: Memory) -> None:
        """Set the buffer aside that these will need, before any clock runs."""
        largest = max((each.piece.size_bytes for each in _buffered(placed, memory)), default=0)
        if largest > (len(self._buffer.bytes) if self._buffer else 0):
            self._buffer = Memory(max(largest, PIECE_BYTES) + MIB)

    def load(self, placed: Sequence[Placed], memory: Memory, *, is_mapped: bool) -> None:
        by_reader: dict[str, list[Placed]] = {"dcp": [], "safetensors": [], "bytes": []}
        for each in placed:
            by_reader[each.piece.reader].append(each)
        self.load_dcp(by_reader["dcp"], memory)
        for file, own in groupby(by_reader["safetensors"], key=lambda each: each.piece.file):
            self._load_safetensors(file, list(own), memory, "mmap" if is_mapped else "pread")
        self._load_bytes(by_reader["bytes"], memory, is_mapped)

    def load_dcp(self, placed: Sequence[Placed], memory: Memory) -> None:
        for folder, own in groupby(placed, key=lambda each: posixpath.dirname(each.piece.file)):
            self._dcp[folder].load(list(own), memory)

    def _pieces_of(self, file: str, size_bytes: int) -> Iterator[Piece]:
        if not is_safetensors(file):
            yield plain_piece(file, 0, size_bytes)
            return
        try:
            pieces = safetensors_pieces(file, size_bytes, partial(self.source.read, file))
        except DataError as error:
            raise DataError(f"{file}: {str(error).removeprefix(f'{file}: ')}") from None
        for piece in pieces:
            yield piece if self._uses_safetensors else piece._replace(reader="bytes")

    def _load_safetensors(
        self, file: str, placed: Sequence[Placed], memory: Memory, backend: str
    ) -> None:
        from safetensors import safe_open

        assert self.source.root
        with parsing(file), safe_open(self.source.root / file, "pt", backend=backend) as opened:
            for each in placed:
                if each.box == each.piece.box:
                    loaded = opened.get_tensor(each.box.name)
                else:
                    loaded = opened.get_slice(each.box.name)[each.within]
                memory.tensor(each).copy_(loaded)
                self.source.store.meter.tick()

    def _load_bytes(self, placed: Sequence[Placed], memory: Memory, is_mapped: bool) -> None:
        read = self.source.read_mapped if is_mapped else self.source.read_plainly
        if memory.host:
            read([_rows_of(each) for each in placed if _is_whole_rows(each)], memory.host)
        wanted = {each.piece: each for each in _buffered(placed, memory)}
        for pieces in grouped(wanted, PIECE_BYTES):
            buffer, wholes = self._buffer, place(pieces)
            assert buffer and buffer.host and end_of(wholes) <= len(buffer.host)
            read([_rows_of(each) for each in wholes], buffer.host)
            for whole in wholes:
                own = wanted[whole.piece]
                memory.tensor(own).copy_(buffer.tensor(whole)[own.within])


def _open_dcp(source: Source, folder: str, sizes: Mapping[str, int]) -> "DcpFolder":
    from ckptbench.rank.existing.dcpfolder import DcpFolder  # It needs a recent torch.

    return DcpFolder(source, folder, sizes)


def _buffered(placed: Sequence[Placed], memory: Memory) -> list[Placed]:
    """Pick the plain bytes that cannot be read into their place: columns, and all for a GPU."""
    plain = (each for each in placed if each.piece.reader == "bytes")
    return [each for each in plain if not (memory.host and _is_whole_rows(each))]


def _is_whole_rows(placed: Placed) -> bool:
    return placed.box.size[1:] == placed.piece.box.size[1:]


def _rows_of(placed: Placed) -> Range:
    piece, box = placed.piece, placed.box
    skipped_bytes = placed.within[0].start * (box.size_bytes // box.size[0]) if box.size else 0
    return Range(piece.file, piece.offset + skipped_bytes, placed.start, box.size_bytes)
