"""One cold load of the user's files: evict, read against the clock, then take checksums."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

import msgspec
import torch
from msgspec import structs

from ckptbench.analysis.schema import Load
from ckptbench.errors import DataError, MissingError
from ckptbench.launch.assignment import ReadAssignment, ReadSample
from ckptbench.launch.link import Link
from ckptbench.planning.secrets import rewritten
from ckptbench.rank.between import run_between
from ckptbench.rank.collector import Collector, open_gpu
from ckptbench.rank.engines.group import RankGroup
from ckptbench.rank.engines.torchgroup import start_torch
from ckptbench.rank.existing.files import PIECE_BYTES, Files
from ckptbench.rank.existing.memory import Memory, Placed, end_of, place
from ckptbench.rank.existing.share import Sharing, round_bytes
from ckptbench.rank.existing.source import Source
from ckptbench.rank.loadclock import LoadClock
from ckptbench.specs.ways import MMAP, PREFETCH, SHARE
from ckptbench.transfer.cachefill import Span, prefetch
from ckptbench.transfer.store import open_store
from ckptbench.workloads.pieces import Piece, grouped, split

_BATCH_BYTES = 2 * PIECE_BYTES


def main(link: Link, payload: bytes) -> None:
    assignment = msgspec.json.decode(payload, type=ReadAssignment)
    torch.set_num_threads(1)  # As inference servers do while their ranks load.
    _Replica(link, assignment).load()
    link.beat_once()


class _Replica:
    def __init__(self, link: Link, assignment: ReadAssignment) -> None:
        self._link, self._assignment, self._way = (
            link,
            assignment,
            assignment.config.safetensors_load,
        )
        gpu = open_gpu(link, assignment.config.device)
        with link.starting("meeting the other ranks"):
            group = self._group = RankGroup.join(link.listen_fd)
            if self._way == SHARE.name:
                start_torch(group.store)
        with link.working("connecting"):
            store = open_store(
                rewritten(assignment.location, link.secrets.reveal), assignment.config, link.meter
            )
            store.connect()
        self._collector = Collector(link, group, store, gpu)
        self._files = Files(
            Source(store), assignment.sizes, uses_safetensors=assignment.uses_safetensors
        )
        self._neighbours = [
            r for r, at in enumerate(assignment.hosts) if at == assignment.hosts[group.rank]
        ]
        self._problems: dict[str, str] = {}
        with link.working("reading the headers"):
            pieces = self._files.pieces() if group.rank == 0 else []
        pieces = self._cut_to_size(group.from_first(pieces, list[Piece]))
        parts = assignment.config.tp or 1
        self._batches = [
            (batch, place(batch, group.rank % parts, parts))
            for batch in grouped(pieces, _BATCH_BYTES if assignment.is_bounded else math.inf)
        ]
        with link.working("allocating its memory"):
            self._memory = Memory(max(end_of(placed) for _, placed in self._batches), gpu)
            self._sharing: Sharing | None = None
            if self._way == SHARE.name:
                self._sharing = Sharing(
                    self._files, group, pieces, is_in_place=parts == 1 and not gpu
                )
            else:
                for _, placed in self._batches:
                    self._files.prepare(placed, self._memory)

    def load(self) -> None:
        link, group, assignment = self._link, self._group, self._assignment
        between = assignment.between and link.secrets.reveal(assignment.between)
        run_between(link, group, between, assignment.hosts, assignment.config.hang_timeout_s)
        self._files.forget()
        group.barrier()
        cached_bytes = 0
        with link.working("evicting the files"), self._noting_damage():
            if group.rank == self._neighbours[0]:
                cached_bytes = self._files.source.evict(assignment.sizes)
        link.expect(0)
        clock = LoadClock(group, link.meter)
        checksums: dict[str, int] = {}
        for pieces, placed in self._batches:
            with clock.timing():
                self._read(pieces, placed)
            self._add_checksums(placed, checksums)
        payload_bytes = sum(each.box.size_bytes for _, placed in self._batches for each in placed)
        own, tally = clock.own_part(assignment.elapsed_s, payload_bytes, cached_bytes)
        findings = group.gather((checksums, self._problems), tuple[dict[str, int], dict[str, str]])
        if collected := self._collector.collect("load", own, tally, 0.0):
            ranks, sample = collected
            load = Load(
                step=0,
                started_at=clock.started_at,
                throttled_s=max(rank.throttled_s for rank in ranks),
                load_s=clock.load_s,
                verified=False,
                needed_bytes=sum(rank.payload_bytes for rank in ranks),
                ranks=ranks,
            )
            problems = {name: why for _, found in findings for name, why in found.items()}
            sample = structs.replace(sample, load=load, problems=problems)
            if self._files.source.has_hidden_pages:
                sample.storage.cache = "unchecked"
            link.report(ReadSample(sample, [sums for sums, _ in findings]))
        group.leave()

    def _cut_to_size(self, pieces: list[Piece]) -> list[Piece]:
        if not pieces:
            raise DataError("its files hold no data")
        if self._way == SHARE.name:
            total_bytes = sum(piece.size_bytes for piece in pieces)
            return list(split(pieces, round_bytes(total_bytes, self._group.size)))
        cut: list[Piece] = []
        for piece in pieces:
            is_the_librarys = piece.is_plain_tensor and not self._assignment.is_bounded
            cut += [piece] if is_the_librarys else split([piece], PIECE_BYTES)
        return cut

    def _read(self, pieces: Sequence[Piece], placed: Sequence[Placed]) -> None:
        if self._way == PREFETCH.name:
            with self._link.working("prefetching"), self._noting_damage():
                position = self._neighbours.index(self._group.rank)
                spans = list(self._spans(pieces))
                prefetch(self._files.source.store, spans, position, len(self._neighbours))
            self._group.barrier()
        with self._link.working("loading"), self._noting_damage():
            if self._sharing:
                self._sharing.load(pieces, placed, self._memory)
            else:
                self._files.load(
                    placed, self._memory, is_mapped=self._way in (MMAP.name, PREFETCH.name)
                )
            self._memory.settle()

    def _spans(self, pieces: Sequence[Piece]) -> Iterator[Span]:
        root = self._files.source.root
        assert root
        for file, group in groupby(pieces, key=lambda piece: piece.file):
            own = list(group)
            end = min(own[-1].offset + own[-1].size_bytes, self._assignment.sizes[file])
            yield Span(root / file, own[0].offset, end - own[0].offset)

    def _add_checksums(self, placed: Sequence[Placed], checksums: dict[str, int]) -> None:
        with self._link.working("taking checksums"):
            for each in placed:
                file = each.piece.file
                checksums[file] = self._memory.checksum(each, checksums.get(file, 0))
                self._link.meter.tick()
            if len(self._batches) > 1:
                self._memory.spoil()

    @contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except (MissingError, DataError) as error:
            self._problems = self._problems or {str(error): ""}
