"""`staged`: the trainer writes to a folder on its host, and a thread uploads that."""

import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from msgspec import structs

from ckptbench.backends.copying import copy_files
from ckptbench.backends.meter import SideMeter
from ckptbench.backends.registry import open_store
from ckptbench.backends.store import Store
from ckptbench.engines.base import Engine, Files, InFlight, done
from ckptbench.planning.image import PAGE_BYTES, round_up
from ckptbench.planning.targets import Target
from ckptbench.strategies.base import Means, Strategy


class StagingArea:
    """A rank's own folder. Its requests are no part of the target's latencies."""

    def __init__(self, target: Store, scratch: str, rank: int, *, for_loads: bool = False) -> None:
        config = target.backend.config
        local = structs.replace(
            config,
            backend="local",
            direct=config.engine == "native"
            and (config.direct or config.backend != "local")
            and not for_loads,
            fsync=config.fsync and not for_loads,
            part_size_bytes=round_up(target.part_bytes, PAGE_BYTES),
        )
        place = Target(name="", backend="local", place=f"{scratch}/rank-{rank:05}")
        self._target = target
        self.store = open_store(place, local, SideMeter(target.meter))
        self.store.backend.make_folder("")
        self.store.connect()

    @contextmanager
    def serving(self, engine: Engine) -> Iterator[None]:
        """Inside this, the engine writes and reads here."""
        own, engine.store = engine.store, self.store
        try:
            yield
        finally:
            engine.store = own

    def upload(self, folder: str) -> Files:
        sizes = self.store.backend.listing(folder)
        copy_files(self.store, self._target, sizes)
        return {key.removeprefix(f"{folder}/"): size for key, size in sizes.items()}

    def download(self, source: Store, keys: Sequence[str]) -> None:
        sizes: dict[str, int] = {}

        def ask(key: str) -> None:
            sizes[key] = source.backend.size(key)

        source.workers.run(partial(ask, key) for key in keys)
        copy_files(source, self.store, sizes)

    def empty(self, folder: str) -> None:
        shutil.rmtree(self.store.backend.target.child(folder).place, ignore_errors=True)


class Staged(Strategy):
    def __init__(self, means: Means) -> None:
        super().__init__(means)
        self._area = StagingArea(self.engine.store, means.scratch, self.engine.role.rank)
        self.engine.prepare_write(self.state.arena)
        self._uploader = ThreadPoolExecutor(1, thread_name_prefix="writer")
        self._uploader.submit(self.engine.store.backend.connect).result()

    def start(self, folder: str) -> InFlight:
        with self._area.serving(self.engine):
            self.engine.write(self.state.arena, folder, self.state.step)
        return InFlight(done(None), self._uploader.submit(self._area.upload, folder))

    def tidy(self, folder: str) -> None:
        self._area.empty(folder)
