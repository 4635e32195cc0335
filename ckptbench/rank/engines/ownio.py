"""The base of the engines that open their files themselves, out of sight of our backends."""

import os
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from ckptbench.backends.activity import watching
from ckptbench.backends.local import LocalBackend, posix
from ckptbench.errors import MissingError, StorageError
from ckptbench.rank.engines.base import DurableFiles, Engine, StepFolder, WrittenFiles
from ckptbench.rank.engines.group import RankGroup
from ckptbench.rank.state.arena import Arena
from ckptbench.rank.state.state import State


class OwnIoEngine(Engine):
    """It finds the engine's files, makes them durable, and keeps the hang watch fed."""

    @abstractmethod
    def save(self, source: Arena, folder: StepFolder, step: int) -> None:
        """Have the framework write into the folder, which exists."""

    @abstractmethod
    def load(self, state: State, folder: StepFolder) -> None:
        """Have the framework fill the state."""

    def own_files(self, folder: StepFolder) -> list[str]:
        """Name the files that this rank has just written. An opaque engine is not asked."""
        raise NotImplementedError

    def write(self, source: Arena, folder: StepFolder, step: int) -> WrittenFiles:
        with self.saving_into(folder):
            self.save(source, folder, step)
        return {}

    def read(self, state: State, folder: StepFolder) -> None:
        with watching(folder.store.backend, folder.key):
            self.load(state, folder)

    @contextmanager
    def saving_into(self, folder: StepFolder) -> Iterator[None]:
        """Goes around the framework's save, or around the start of one in the background."""
        folder.store.backend.make_folder(folder.key)
        try:
            with watching(folder.store.backend, folder.key):
                yield
        except OSError as error:
            place = folder.store.backend.url(folder.key)
            raise StorageError(f"cannot write {place}: {error.strerror or error}") from error

    def finish(self, written: WrittenFiles, folder: StepFolder, group: RankGroup) -> DurableFiles:
        opaque = self.config.engine_spec.is_opaque
        if opaque:
            group.barrier()  # Any rank may still be writing any file.
        start_s = time.monotonic()
        flushed = opaque and self._flush_hosts(folder, group)
        names = self._share_of_listing(folder, group) if opaque else self.own_files(folder)
        files, _, unsynced_bytes = made_durable(folder, names)
        return DurableFiles(files, time.monotonic() - start_s, None if flushed else unsynced_bytes)

    def _flush_hosts(self, folder: StepFolder, group: RankGroup) -> bool:
        """Have each of several hosts send out what it holds, as any of them may sync a file."""
        (number, count), file_system = self.role.on_host, folder.store.file_system
        if not file_system or folder.is_staging or count == group.size:
            return False
        if number == 0 and self.config.fsync:
            flush = partial(posix.sync_file_system, folder.location)
            file_system.request("syncfs", folder.key, flush)
        group.barrier()
        return True

    def _share_of_listing(self, folder: StepFolder, group: RankGroup) -> list[str]:
        if folder.is_staging:
            number, count = self.role.on_host
            return sorted(folder.listing())[number::count]
        if group.rank == 0:
            folder.store.listing_lag.wait()
        names = sorted(folder.listing()) if group.rank == 0 else []
        shares = [names[rank :: group.size] for rank in range(group.size)]
        return group.scatter(shares if group.rank == 0 else [], list[str])


def made_durable(folder: StepFolder, names: Iterable[str]) -> DurableFiles:
    """Sync and size the files that an engine has left as they were."""
    store, start_s = folder.store, time.monotonic()
    files: WrittenFiles = {}
    unsynced: list[int | None] = []

    def take(name: str) -> None:
        if store.file_system:
            unsynced.append(_sync(store.file_system, folder.key_of(name)))
        files[name] = store.backend.size(folder.key_of(name))

    store.workers.run(partial(take, name) for name in names)
    store.backend.seal([folder.key_of(name) for name in files])
    known = store.file_system and None not in unsynced
    unsynced_bytes = sum(filter(None, unsynced)) if known else None
    return DurableFiles(files, time.monotonic() - start_s, unsynced_bytes)


def _sync(backend: LocalBackend, key: str) -> int | None:
    """Sync a file. Returns how much of it was not on storage yet, if the kernel tells."""
    with suppress(MissingError):  # A link, which its folder's sync covers.
        fd = backend.request("open", key, partial(backend.open_to_read, key))
        try:
            unsynced_bytes = posix.unsynced_bytes(fd)
            backend.sync(key, fd)
            return unsynced_bytes
        finally:
            os.close(fd)
    return 0
