"""`staged`: the trainer writes to a folder on its host, and a thread uploads that."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from ckptbench.backends.meter import SideMeter
from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target
from ckptbench.rank.engines.base import DurableFiles, InFlight, StepFolder, WrittenFiles, done
from ckptbench.rank.engines.group import RankGroup
from ckptbench.rank.strategies.base import Strategy, StrategyInputs
from ckptbench.specs.stores import LOCAL
from ckptbench.transfer.copying import copy_files
from ckptbench.transfer.store import OpenStore, open_store
from ckptbench.workloads.image import PAGE_BYTES, round_up


class StagingArea:
    """A rank's folder on its host. Its requests are no part of the target's latencies.

    Under an opaque engine the ranks of a host share one, as any of them may open any file.
    """

    def __init__(
        self, target: OpenStore, config: Config, scratch: str, rank: int, *, for_loads: bool = False
    ) -> None:
        direct = config.direct or not config.store_kind.is_file_system
        local = replace(
            config,
            backend=LOCAL.name,
            direct=direct and config.engine_spec.is_ceiling and not for_loads,
            fsync=config.fsync and not for_loads,
            part_size_bytes=round_up(target.part_bytes, PAGE_BYTES),
        )
        name = "host" if config.engine_spec.is_opaque else f"rank-{rank:05}"
        place = Target(name="", backend=LOCAL.name, place=f"{scratch}/{name}")
        self._store = open_store(place, local, SideMeter(target.meter))
        self._store.backend.make_folder("")
        self._store.connect()

    def twin_of(self, folder: StepFolder) -> StepFolder:
        """Give the place here that stands for a folder on the target."""
        return StepFolder(self._store, folder.key, is_staging=True)

    def upload(self, files: WrittenFiles, folder: StepFolder) -> WrittenFiles:
        sizes = {folder.key_of(name): size for name, size in files.items()}
        copy_files(self._store, folder.store, sizes)
        return files

    def download(self, names: Sequence[str], folder: StepFolder) -> None:
        sizes: dict[str, int] = {}

        def ask(key: str) -> None:
            sizes[key] = folder.store.backend.size(key)

        folder.store.workers.run(partial(ask, folder.key_of(name)) for name in names)
        copy_files(folder.store, self._store, sizes)

    def empty(self, folder: StepFolder) -> None:
        shutil.rmtree(self.twin_of(folder).location, ignore_errors=True)


class StagedStrategy(Strategy):
    def __init__(self, inputs: StrategyInputs) -> None:
        super().__init__(inputs)
        self._group = inputs.group
        self._area = StagingArea(
            self.store, self.engine.config, inputs.scratch, self.engine.role.rank
        )
        self.engine.prepare_write(self.state.arena, self.store)
        self._uploader = ThreadPoolExecutor(1, thread_name_prefix="writer")
        self._uploader.submit(self.store.backend.connect).result()
        self._staged = DurableFiles({})

    def start(self, folder: StepFolder) -> InFlight:
        local = self._area.twin_of(folder)
        written = self.engine.write(self.state.arena, local, self.state.step)
        self._staged = self.engine.finish(written, local, self._group)
        upload = self._uploader.submit(self._area.upload, self._staged.files, folder)
        return InFlight(done(None), upload)

    def finish(self, written: WrittenFiles, folder: StepFolder, group: RankGroup) -> DurableFiles:
        """Pass on the uploaded files, which are durable, and what the staging left unsynced."""
        return DurableFiles(written, unsynced_bytes=self._staged.unsynced_bytes)

    def tidy(self, folder: StepFolder) -> None:
        self._area.empty(folder)
