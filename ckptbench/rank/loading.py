"""One cold load: evict and spoil, read against the clock, then verify."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import structs

from ckptbench.analysis.schema import Load
from ckptbench.errors import DataError, MissingError
from ckptbench.rank.bench import Bench
from ckptbench.rank.engines.base import StepFolder
from ckptbench.rank.idleclock import IdleClock
from ckptbench.rank.loadclock import LoadClock
from ckptbench.rank.strategies.staged import StagingArea
from ckptbench.transfer.store import OpenStore


class Loader:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._problems: dict[str, str] = {}
        self._area: StagingArea | None = None
        if bench.assignment.scratch:
            with bench.link.working("preparing to load"):
                self._area = StagingArea(
                    bench.store,
                    bench.config,
                    f"{bench.assignment.scratch}/loads",
                    bench.rank,
                    for_loads=True,
                )

    def load(self, step: int, source: OpenStore | None = None) -> bool:
        """Load a step from the target, or from `source`. Returns whether all ranks got it right."""
        bench, link = self._bench, self._bench.link
        folder = bench.folder(step)._replace(store=source or bench.load_store)
        self._problems, names = {}, []
        with link.working(f"preparing to load step {step}"):
            bench.state.spoil()
            with suppress(MissingError, DataError):  # The read names the file.
                names = bench.engine.prepare_read(bench.state, folder)
        bench.group.barrier()
        with link.working(f"evicting step {step}"):
            cached_bytes = folder.store.evict([folder.key_of(name) for name in names])
        with link.working("connecting"):
            bench.load_store.reconnect()
        link.expect(0 if bench.config.engine_spec.owns_io else bench.engine.loaded_bytes)

        clock, idle = LoadClock(bench.group, link.meter), IdleClock(bench.store)
        with clock.timing(), link.working(f"loading step {step}"):
            download_s = self._read(folder, names)
        idle.stop()

        start_s = clock.start_s - bench.origin_s
        own, tally = clock.own_part(start_s, bench.engine.loaded_bytes, cached_bytes)
        own.download_s, own.data_s = download_s, bench.engine.take_data_s()
        own.idle_cores = idle.cores
        with link.working(f"verifying step {step}"):
            found: dict[str, str] = {}
            if not bench.assignment.calibrating:
                found = self._problems or self._verify(step)
            if self._area:
                self._area.empty(folder)
        parts = bench.group.gather(found, dict[str, str])
        problems = {name: why for part in parts for name, why in part.items()}
        if collected := bench.collect("load", own, tally):
            ranks, sample = collected
            read_bytes = sum(rank.read_bytes for rank in ranks)
            # An engine with I/O of its own may still read all of it through us, as Megatron does.
            metered = not bench.config.engine_spec.owns_io or bool(self._area)
            metered = metered or read_bytes >= bench.assignment.work.payload_bytes()
            load = Load(
                step=step,
                started_at=clock.started_at,
                throttled_s=max(rank.throttled_s for rank in ranks),
                load_s=clock.load_s,
                verified=not problems,
                download_s=max(rank.download_s or 0 for rank in ranks) if self._area else None,
                read_bytes=read_bytes if metered else None,
                needed_bytes=sum(rank.payload_bytes for rank in ranks),
                ranks=ranks,
            )
            link.report(structs.replace(sample, load=load, problems=problems))
        return not bench.group.any(bool(problems))

    def _read(self, folder: StepFolder, names: list[str]) -> float | None:
        """Fill the state. Returns the time of the download, if there is one."""
        bench, start_s, download_s = self._bench, time.monotonic(), None
        if self._area:
            with self._noting_damage():
                self._area.download(names, folder)
            download_s, folder = time.monotonic() - start_s, self._area.twin_of(folder)
            if bench.config.engine_spec.is_opaque:
                bench.group.barrier()  # It may open what another rank of its host has fetched.
        with self._noting_damage():
            bench.engine.read(bench.state, folder)
        bench.state.arena.settle()
        return download_s

    @contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except (MissingError, DataError) as error:
            self._problems = self._problems or {str(error): ""}

    def _verify(self, step: int) -> dict[str, str]:
        state, engine = self._bench.state, self._bench.engine
        engine.hand_over(state)
        wrong = {
            engine.source_of(file, shard): f"the tensor {shard.name} differs at byte {index:,}"
            for file, shard, index in state.wrong_tensors(step)
        }
        return wrong | engine.problems(state, step)
