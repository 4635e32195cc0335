"""The thread that commits a save once every rank has written it, and then tidies up."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from ckptbench.backends.meter import Tally
from ckptbench.checkpoints.manifest import MANIFEST, Manifest, new_manifest
from ckptbench.errors import DataError, UsageError
from ckptbench.rank.bench import Bench
from ckptbench.rank.engines.base import DurableFiles, WrittenFiles
from ckptbench.rank.engines.group import RankGroup
from ckptbench.rank.strategies.base import Strategy
from ckptbench.units import format_size

T = TypeVar("T")
BeforeCommit = Callable[[int, RankGroup], None]


class Committed(NamedTuple):
    """A committed save, timed on this rank's clock. Only a rank that commits has a manifest."""

    written_s: float
    gathered_s: float
    committed_s: float
    cpu_s: float
    own: DurableFiles
    manifest: Manifest | None


class Tidied(NamedTuple):
    tally: Tally
    """The save's requests."""
    retention_s: float | None


class Committer:
    def __init__(
        self, bench: Bench, strategy: Strategy, before_commit: BeforeCommit | None = None
    ) -> None:
        self._strategy = strategy
        self._bench, self._before_commit = bench, before_commit
        with bench.link.starting("meeting the other ranks"):
            self._group = bench.group.twin()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="commit")
        self._retained = list(bench.assignment.retained)
        self._submit(self._group.barrier).result()

    def commit(
        self, step: int, written: Future[WrittenFiles], cpu_s: Callable[[], float]
    ) -> Future[Committed]:
        return self._submit(lambda: self._commit(step, written, cpu_s))

    def tidy(self, committed: Future[Committed]) -> Future[Tidied]:
        """Count the save's requests, audit the new checkpoint and apply retention."""
        meter = self._bench.link.meter
        return self._submit(lambda: Tidied(meter.take(), self._tidy(committed.result().manifest)))

    def _submit(self, call: Callable[[], T]) -> Future[T]:
        def guarded() -> T:
            try:
                return call()
            except BaseException as error:
                # The trainer may not look at this save again for a whole interval.
                self._bench.link.fail(error)

        return self._thread.submit(guarded)

    def _commit(
        self, step: int, written: Future[WrittenFiles], cpu_s: Callable[[], float]
    ) -> Committed:
        bench = self._bench
        with bench.link.working(f"saving step {step}"):
            files = written.result()
            written_s = time.monotonic()
            own = self._strategy.finish(files, bench.folder(step), self._group)
        written_s, spent_s = written_s + (own.sync_s or 0), cpu_s()
        if self._before_commit:
            self._before_commit(step, self._group)
        merged = self._merged(self._group.gather(own.files, WrittenFiles))
        gathered_s, manifest = time.monotonic(), None
        if merged is not None:
            manifest = new_manifest(step, bench.config, bench.assignment.work, merged)
            if bench.config.engine_spec.is_opaque:
                _check_found(manifest, bench.checkpoints.url(step))
            with bench.link.working(f"committing step {step}"):
                bench.checkpoints.commit(manifest)
        if bench.config.node_local:
            self._group.barrier()
        committed_s = time.monotonic()
        self._group.barrier()
        return Committed(written_s, gathered_s, committed_s, spent_s, own, manifest)

    def _merged(self, everyones: list[WrittenFiles]) -> WrittenFiles | None:
        """Join all ranks' files into those that this rank commits. `None` if it commits none."""
        assignment = self._bench.assignment
        if not assignment.config.node_local:
            if not everyones:
                return None
            return {name: size for files in everyones for name, size in files.items()}
        by_host: dict[int, WrittenFiles] = {}
        for rank, files in enumerate(everyones):
            by_host.setdefault(assignment.hosts[rank], {}).update(files)
        shares = [by_host.pop(assignment.hosts[rank], None) for rank in range(len(everyones))]
        return self._group.scatter(shares, WrittenFiles | None)

    def _tidy(self, manifest: Manifest | None) -> float | None:
        if manifest is None or self._bench.assignment.calibrating:
            return None
        with self._bench.link.working(f"tidying up after step {manifest.step}"):
            self._bench.checkpoints.audit(manifest)
        self._retained.append(manifest.step)
        return self.trim()

    def trim(self) -> float | None:
        """Apply retention, with no save in flight. Gives the time that deletes took."""
        bench, start_s = self._bench, time.monotonic()
        surplus = self._retained[: -bench.config.keep_last] if bench.config.keep_last else []
        if not surplus or not bench.assignment.commits(bench.rank):
            return None
        with bench.link.working("removing old checkpoints"):
            for step in surplus:
                bench.checkpoints.remove(step)
        del self._retained[: len(surplus)]
        return time.monotonic() - start_s


def _check_found(manifest: Manifest, place: str) -> None:
    """Refuse the files of a user's engine if they cannot be the checkpoint, whatever it loads."""
    engine, stored_bytes = manifest.config.engine, sum(manifest.files.values())
    if MANIFEST in manifest.files:
        raise UsageError(
            f"{engine} wrote {MANIFEST}, with which ckptbench commits a checkpoint; have it write "
            "into a subfolder"
        )
    least_bytes = manifest.work.payload_bytes() / 2 if manifest.config.data == "random" else 1
    if stored_bytes < least_bytes:
        raise DataError(
            f"{engine} left {format_size(stored_bytes)} in {place}, which cannot hold a state of "
            f"{format_size(manifest.work.payload_bytes())}; save must write all of it into that "
            "folder, before it returns or its future is done"
        )
