"""Move many files through any backend in parallel, straight from and into callers' memory."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import EntryPoint
from operator import attrgetter

from ckptbench.backends.base import UNFINISHED, Backend
from ckptbench.backends.local import LocalBackend
from ckptbench.backends.local.batches import Batches
from ckptbench.backends.local.batchreader import READING_THREADS, Read
from ckptbench.backends.local.files import SMALL_BYTES
from ckptbench.backends.meter import Meter
from ckptbench.backends.outage_detector import detect_outages
from ckptbench.backends.versions import OldVersion
from ckptbench.errors import (
    MissingError,
    RejectedError,
    StorageError,
    UnreachableError,
    UsageError,
)
from ckptbench.planning.targets import Target
from ckptbench.specs.stores import ENTRY_POINT_GROUP, client_for, entry_of
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.transfer.buffers import Buffers
from ckptbench.transfer.extents import Extent, PlainMemory, cut_into_parts, largest_part_bytes
from ckptbench.transfer.listinglag import ListingLag
from ckptbench.transfer.partedfile import Around, PartedFile
from ckptbench.transfer.workers import Task, Workers
from ckptbench.units import MIB
from ckptbench.workloads.image import round_up


class OpenStore:
    """A backend with the threads and buffers that move its files."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.meter = backend.meter
        self.file_system = backend if isinstance(backend, LocalBackend) else None
        """The backend again, if its files have paths and descriptors."""
        self.workers = Workers(backend.config.concurrency)
        self.buffers = Buffers()
        self.part_bytes = backend.config.part_size_bytes or 16 * MIB
        self.listing_lag = ListingLag(backend)
        self._may_purge = True
        self._closed = threading.Event()
        self.client = client_for(backend.target.kind, backend.config.client)
        self.batches: Batches | None = None
        if self.file_system and self.client.batches_small_files:
            self.batches = Batches(self.file_system)

    def __enter__(self) -> "OpenStore":
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.workers.close()

    def connect(self) -> None:
        self.workers.on_each(self.backend.connect)
        if self.batches:
            _ = self.batches.can_read  # That sets the reader up, before any clock runs.
        if self.client.retries_itself:
            threading.Thread(
                target=detect_outages, args=(self.backend, self._closed), daemon=True
            ).start()
        self.meter.take()

    def reconnect(self) -> None:
        """Replace the connections that the store closed while they were idle."""
        self.workers.run([self.backend.connect] * self.backend.drop_closed_connections())

    def make_durable_folder(self, folder: str) -> None:
        """Make a folder in the target, and the target too, so that both outlast a crash."""
        self.backend.make_folder("")
        self.backend.make_folder(folder)
        self.backend.seal([folder])

    def part_bytes_for(self, size_bytes: int) -> int:
        """Pick a file's part size: the configured one, or more if it would have too many parts."""
        least = math.ceil(size_bytes / self.backend.max_parts)
        return self.part_bytes if least <= self.part_bytes else round_up(least, MIB)

    @property
    def in_order(self) -> bool:
        """Whether this is a mount on which each file is read and written from start to end."""
        return bool(self.file_system and self.backend.ordered_parts)

    def write(self, files: Sequence[Extent], around: Around | None = None) -> None:
        """Write files, and return when each of them and its name is durable.

        With `around`, each large file's parts are taken in order, inside what that gives.
        """
        # A header's worth past the part size is no reason for a multipart upload.
        most_bytes, ordered = largest_part_bytes(self.part_bytes), _largest_first(files)
        large = [file for file in ordered if file.size_bytes > most_bytes]
        uploads = [PartedFile(self, file, len(large)) for file in large]
        tasks = [task for upload in uploads for task in upload.tasks(around)]
        tasks += self._puts(ordered[len(uploads) :])
        try:
            self.workers.run(tasks)
        except BaseException as error:
            if not isinstance(error, UnreachableError):
                for upload in uploads:
                    upload.abort()
            raise
        self.delete([key for upload in uploads for key in upload.temporary_keys])
        self.backend.seal([file.key for file in files])

    def read(self, extents: Sequence[Extent]) -> None:
        if not self.in_order:
            batches, others = self._batched_reads(extents)
            self.workers.run(task for each in _largest_first(others) for task in self._gets(each))
            self.workers.run(batches, READING_THREADS)
            return
        by_file: dict[str, list[Extent]] = {}
        for extent in _largest_first(extents):
            by_file.setdefault(extent.key, []).append(extent)
        self.workers.run(partial(self._read_in_order, file) for file in by_file.values())

    def read_published(self, key: str, most_bytes: int) -> Iterator[bytes]:
        """Yield what may be a published file's content, for the caller to take the first sound one.

        A mount that cannot rename has only the first copy while the file itself is replaced.
        """
        keys = [key]
        passed_over: tuple[type[StorageError], ...] = (MissingError,)
        if self.file_system and self.file_system.kind.is_fuse:
            keys, passed_over = [key, key + UNFINISHED, key], (MissingError, RejectedError)
        for each in keys:
            with suppress(*passed_over):
                yield self.read_bytes(each, min(self.backend.size(each), most_bytes))

    def read_bytes(self, key: str, size_bytes: int | None = None) -> bytes:
        data = bytearray(self.backend.size(key) if size_bytes is None else size_bytes)
        if data:
            self.backend.get(key, 0, memoryview(data))
        return bytes(data)

    def evict(self, keys: Sequence[str]) -> int:
        """Drop files from the client's cache. Returns the bytes that stayed there."""
        stayed_bytes = 0
        for key in keys:
            with suppress(MissingError):  # The load that follows names it.
                stayed_bytes += self.backend.evict(key)
        return stayed_bytes

    def delete(self, keys: Sequence[str]) -> None:
        batch = self.backend.delete_batch
        self.workers.run(
            partial(self.backend.delete, keys[start : start + batch])
            for start in range(0, len(keys), batch)
        )

    def old_versions(self, folder: str) -> list[OldVersion]:
        """List what a bucket keeps of a folder's deleted files, as far as it tells."""
        if self.backend.versions:
            with suppress(RejectedError, MissingError):
                return self.backend.versions.listing(folder)
        return []

    def purge(self, folder: str, sparing: str = "") -> None:
        """Delete the old versions in a folder of ours. A store that refuses is not asked again."""
        versions = self.backend.versions
        if not (versions and versions.may_exist and self._may_purge):
            return
        try:
            found = [each for each in versions.listing(folder) if each.key != sparing]
            batch = versions.delete_batch
            # Without its delete marker, a file that still has a version would be back.
            for are_markers in (False, True):
                due = [each for each in found if each.is_delete_marker == are_markers]
                self.workers.run(
                    partial(versions.delete, due[start : start + batch])
                    for start in range(0, len(due), batch)
                )
        except (RejectedError, MissingError):
            self._may_purge = False

    def announce(self, key: str, *, writing: bool, size_bytes: int) -> None:
        if self.meter.before_transfer:
            self.meter.before_transfer(key, writing, size_bytes)

    def _puts(self, files: list[Extent]) -> list[Task]:
        """Make a task for each file, or for each batch of small ones. Every thread gets a batch."""
        small = [file for file in files if file.size_bytes < SMALL_BYTES]
        if not (self.batches and self.batches.can_write and len(small) > self.workers.count):
            return [partial(self._put, file) for file in files]
        tasks: list[Task] = [partial(self._put, f) for f in files if f.size_bytes >= SMALL_BYTES]
        count = min(self.batches.most_files, math.ceil(len(small) / self.workers.count))
        starts = range(0, len(small), count)
        return tasks + [partial(self._put_batch, small[start : start + count]) for start in starts]

    def _put(self, file: Extent) -> None:
        self.announce(file.key, writing=True, size_bytes=file.size_bytes)
        with file.memory.reading(file.start, file.size_bytes) as view:
            self.backend.put(file.key, view)

    def _put_batch(self, files: list[Extent]) -> None:
        assert self.batches
        self.batches.write([(file.key, _lasting_view(file)) for file in files])

    def _batched_reads(self, extents: Sequence[Extent]) -> tuple[list[Task], Sequence[Extent]]:
        """Make a task for each batch of small reads. Returns those, and the other reads."""
        if not (self.batches and self.batches.can_read):
            return [], extents
        small: list[Read] = []
        others = []
        for extent in extents:
            key, memory, start, size_bytes, offset = extent
            if 0 < size_bytes < SMALL_BYTES and isinstance(memory, PlainMemory):
                small.append((key, offset, memory.view[start : start + size_bytes]))
            else:
                others.append(extent)
        count = self.batches.most_files
        starts = range(0, len(small), count)
        return [partial(self.batches.read, small[at : at + count]) for at in starts], others

    def _gets(self, extent: Extent) -> Iterator[Task]:
        parts = cut_into_parts(
            extent.size_bytes, self.part_bytes, largest_part_bytes(self.part_bytes)
        )
        return (partial(self._get, extent, offset, size) for offset, size in parts)

    def _read_in_order(self, extents: list[Extent]) -> None:
        assert self.file_system
        with self.file_system.holding():
            for extent in sorted(extents, key=lambda extent: extent.file_offset):
                for task in self._gets(extent):
                    task()

    def _get(self, extent: Extent, offset: int, size: int) -> None:
        self.announce(extent.key, writing=False, size_bytes=size)
        with extent.memory.writing(extent.start + offset, size) as view:
            self.backend.get(extent.key, extent.file_offset + offset, view)


def open_store(target: Target, config: TransferSettings, meter: Meter | None = None) -> OpenStore:
    """Open a target through its client. An SDK is imported only when its client is used."""
    target.remember_secrets()
    client = client_for(target.kind, config.client)
    entry = EntryPoint(target.backend, entry_of(client), ENTRY_POINT_GROUP)
    if not entry.value:
        raise UsageError(f"the {target.backend} backend is not installed on this host")
    try:
        kind: type[Backend] = entry.load()
    except ImportError as error:
        raise UsageError(f"the {target.backend} backend cannot be loaded: {error}") from error
    return OpenStore(kind(target, config, meter or Meter()))


def _lasting_view(extent: Extent) -> memoryview:
    """Show a small range for as long as it is needed. Memory that is only lent is copied."""
    _, memory, start, size_bytes, _ = extent
    if isinstance(memory, PlainMemory):
        return memory.view[start : start + size_bytes]
    with memory.reading(start, size_bytes) as view:
        return memoryview(bytes(view))


def _largest_first(extents: Sequence[Extent]) -> list[Extent]:
    return sorted(extents, key=attrgetter("size_bytes"), reverse=True)
