"""Read files through in parallel, each byte about once, with a fixed amount of memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from zlib_ng import zlib_ng

from ckptbench.errors import MissingError
from ckptbench.integrity import values, zips
from ckptbench.integrity.items import parts_of
from ckptbench.integrity.orders import FileOrder, FileReport
from ckptbench.integrity.parts import Damage, Data, Packed, Parsed, Part, Read, Tensor, Unknown
from ckptbench.integrity.reader import Reader
from ckptbench.transfer.workers import Task
from ckptbench.units import MIB
from ckptbench.workloads.image import PAGE_BYTES, round_up

_CACHED_BYTES = MIB // 2
"""A piece of this size stays in a core's cache from its CRC to its check for NaN."""


@dataclass
class _File:
    order: FileOrder
    report: FileReport
    zeros: list[values.Run] = field(default_factory=list)
    unprotected: list[Tensor] = field(default_factory=list)
    crcs: dict[Data, list[tuple[int, int, int]]] = field(default_factory=dict)
    """For data that is read in several chunks, the offset, the size and the CRC of each."""


def scan(reader: Reader, orders: Sequence[FileOrder], *, is_quick: bool) -> list[FileReport]:
    files = [_File(order, FileReport(name=order.name)) for order in orders]
    _Scanner(reader, is_quick).run(files)
    return [file.report for file in files]


class _Scanner:
    """Works in waves. A task reads one range, and leaves the ranges that it finds to the next."""

    def __init__(self, reader: Reader, is_quick: bool) -> None:
        self._reader, self._is_quick = reader, is_quick
        self._tasks: list[Task] = []

    def run(self, files: Sequence[_File]) -> None:
        for file in files:
            unpack = partial(parts_of, file.order, is_quick=self._is_quick)
            whole = Packed(0, file.order.size_bytes, unpack)
            is_worth_reading = file.order.items is not None or file.order.size_bytes > MIB // 16
            if is_worth_reading and not self._is_quick:
                self._plan(file, [whole])
            else:
                self._add(file, self._unpack, whole)
        self._drain()
        for file in files:
            self._add(file, self._conclude)
        self._drain()

    def _drain(self) -> None:
        while self._tasks:
            tasks, self._tasks = self._tasks, []
            self._reader.store.workers.run(tasks)

    def _add(self, file: _File, action: Callable[..., None], *arguments: object) -> None:
        def task() -> None:
            try:
                if not file.report.kind:
                    action(file, *arguments)
            except Damage as damage:
                file.report.kind, file.report.damage = damage.kind, str(damage)
            except MissingError:
                file.report.kind, file.report.damage = "missing", "changed while it was read"

        self._tasks.append(task)

    def _unpack(self, file: _File, packed: Packed) -> None:
        self._plan(file, packed.unpack(self._reader.of(file.order.name)))

    def _plan(self, file: _File, parts: Iterable[Part]) -> None:
        """Put small neighbours into one read, and cut large data into several."""
        most_bytes = self._reader.chunk_bytes
        batch: list[Data | Packed] = []
        for part in sorted(self._to_read(file, parts), key=lambda part: part.offset):
            if batch and part.offset + part.size_bytes - batch[0].offset > most_bytes:
                self._add(file, self._read_batch, batch)
                batch = []
            if part.size_bytes <= most_bytes:
                batch.append(part)
            elif isinstance(part, Packed):
                self._add(file, self._unpack, part)
            else:
                end = part.offset + part.size_bytes
                for start, stop in pairwise([*range(part.offset, end, most_bytes), end]):
                    self._add(file, self._read_chunk, part, start, stop)
        if batch:
            self._add(file, self._read_batch, batch)

    def _to_read(self, file: _File, parts: Iterable[Part]) -> Iterator[Data | Packed]:
        report = file.report
        for part in parts:
            if isinstance(part, Unknown):
                report.unknown_bytes = (report.unknown_bytes or 0) + part.size_bytes
            elif isinstance(part, Parsed):
                report.lacks_checksum = True
            elif not self._is_quick:
                if isinstance(part, Data) and part.crc is None:
                    report.lacks_checksum = True
                    file.unprotected += part.tensors
                yield part

    def _read_batch(self, file: _File, parts: list[Data | Packed]) -> None:
        end = max(part.offset + part.size_bytes for part in parts)
        first, last = self._in_pages(file, parts[0].offset, end)
        if first == last:
            return self._check_held(file, parts, memoryview(b""), first)
        with self._reader.view(file.order.name, first, last) as view:
            self._check_held(file, parts, view, first)
            self._note_zeros(file, view, first)
        return None

    def _check_held(
        self, file: _File, parts: Iterable[Data | Packed], view: memoryview, first: int
    ) -> None:
        def read(offset: int, size_bytes: int) -> bytes:
            return bytes(view[offset - first : offset - first + size_bytes])

        for part in parts:
            if isinstance(part, Packed):
                self._check_held(file, self._to_read(file, part.unpack(read)), view, first)
                continue
            data = view[part.offset - first : part.offset - first + part.size_bytes]
            crc, with_nan = _examine(file, part, data, part.offset)
            if part.crc not in (None, crc):
                raise zips.crc_failure(part.name)
            if with_nan:
                raise _nan_in(with_nan)

    def _read_chunk(self, file: _File, part: Data, start: int, stop: int) -> None:
        first, last = self._in_pages(file, start, stop)
        with self._reader.view(file.order.name, first, last) as view:
            crc, with_nan = _examine(file, part, view[start - first : stop - first], start)
            self._note_zeros(file, view, first)
        if with_nan:
            raise _nan_in(with_nan)
        if part.crc is not None:
            file.crcs.setdefault(part._replace(tensors=()), []).append((start, stop - start, crc))

    def _conclude(self, file: _File) -> None:
        for part, chunks in file.crcs.items():
            whole = 0
            for _, size_bytes, crc in sorted(chunks):
                whole = zlib_ng.crc32_combine(whole, crc, size_bytes)
            if whole != part.crc:
                raise zips.crc_failure(part.name)
        read: Read = self._reader.of(file.order.name)
        values.check_zeros(file.zeros, file.unprotected, file.order.size_bytes, read)

    @staticmethod
    def _in_pages(file: _File, start: int, end: int) -> tuple[int, int]:
        return start - start % PAGE_BYTES, min(round_up(end, PAGE_BYTES), file.order.size_bytes)

    @staticmethod
    def _note_zeros(file: _File, view: memoryview, offset: int) -> None:
        if file.unprotected:
            file.zeros += values.zero_blocks(view, offset)


def _examine(file: _File, part: Data, data: memoryview, offset: int) -> tuple[int, Tensor | None]:
    """Give the CRC of some of a part's data, and a tensor with a NaN in it."""
    crc, with_nan = 0, None
    tensors = (
        [] if file.order.has_random_values else [*filter(values.must_be_numbers, part.tensors)]
    )
    step = _CACHED_BYTES if tensors and part.crc is not None else max(len(data), 1)
    for at in range(0, len(data), step):
        piece, start = data[at : at + step], offset + at
        if part.crc is not None:
            crc = zlib_ng.crc32(piece, crc)
        for tensor in tensors:
            own = piece[
                max(tensor.offset - start, 0) : max(tensor.offset + tensor.size_bytes - start, 0)
            ]
            if own and not with_nan and values.has_nan(own, tensor.dtype):
                with_nan = tensor
    return crc, with_nan


def _nan_in(tensor: Tensor) -> Damage:
    return Damage("nan", f"has NaN in {tensor.name or 'its tensor'}")
