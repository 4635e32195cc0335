"""The thread that commits a save once every rank has written it, and then tidies up."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from ckptbench.backends.meter import Tally
from ckptbench.engines.base import Files
from ckptbench.measure.bench import Bench
from ckptbench.measure.manifest import Manifest

T = TypeVar("T")


class Committed(NamedTuple):
    """Times are on this rank's clock. Only rank 0 has a manifest."""

    written_s: float
    gathered_s: float
    committed_s: float
    cpu_s: float
    files: Files
    tally: Tally
    manifest: Manifest | None


class Committer:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._group = bench.group.twin()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="commit")
        self._retained: list[int] = []
        self._submit(lambda: self._group.gather(None)).result()

    def commit(
        self, step: int, written: Future[Files], cpu_s: Callable[[], float]
    ) -> Future[Committed]:
        return self._submit(lambda: self._commit(step, written, cpu_s))

    def tidy(self, committed: Future[Committed]) -> Future[float | None]:
        """Audit the new checkpoint and apply retention. Gives the time that deletes took."""
        return self._submit(lambda: self._tidy(committed.result().manifest))

    def _submit(self, call: Callable[[], T]) -> Future[T]:
        def guarded() -> T:
            try:
                return call()
            except BaseException as error:
                # The trainer may not look at this save again for a whole interval.
                self._bench.link.fail(error)

        return self._thread.submit(guarded)

    def _commit(self, step: int, written: Future[Files], cpu_s: Callable[[], float]) -> Committed:
        bench = self._bench
        with bench.link.working(f"saving step {step}"):
            files = written.result()
        written_s, spent_s = time.monotonic(), cpu_s()
        everyones = self._group.gather(files)
        gathered_s, manifest = time.monotonic(), None
        if everyones:
            merged = {name: size for part in everyones for name, size in part.items()}
            manifest = Manifest(step=step, config=bench.config, work=bench.job.work, files=merged)
            with bench.link.working(f"committing step {step}"):
                bench.checkpoints.commit(manifest)
        committed_s = time.monotonic()
        self._group.barrier()
        tally = bench.link.meter.take()
        return Committed(written_s, gathered_s, committed_s, spent_s, files, tally, manifest)

    def _tidy(self, manifest: Manifest | None) -> float | None:
        if manifest is None:
            return None
        bench, keep_last = self._bench, self._bench.config.keep_last
        with bench.link.working(f"tidying up after step {manifest.step}"):
            bench.checkpoints.audit(manifest)
            self._retained.append(manifest.step)
            if not keep_last or len(self._retained) <= keep_last:
                return None
            start_s = time.monotonic()
            bench.checkpoints.remove(self._retained.pop(0))
            return time.monotonic() - start_s
