"""From the measured runs of one way to save on one store, to the same on a whole cluster."""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.schema import Case, Load, Save
from ckptbench.commands.advise.cluster import Cluster, Forecast, forecast
from ckptbench.commands.advise.quotes import Quote
from ckptbench.commands.advise.scaling import rate_bounds
from ckptbench.errors import UsageError
from ckptbench.workloads.catalog import load_workload, preset_files
from ckptbench.workloads.fullsize import FullSize, full_size

Rates = tuple[float, float]
"""The bytes a second that all ranks together write, and read."""
_FLUSHED_AT_CLOSE = ("nfs", "nfs4")
# Linux holds a writer halfway between the limit and the point at which it begins to slow it.
_HELD_SHARE = 0.875


class Projection:
    def __init__(
        self, family: Sequence[CaseRun], loaded: Sequence[CaseRun], cluster: Cluster, quote: Quote
    ) -> None:
        """The family's runs differ only in their size. Those in `loaded` all load as they do."""
        self._cluster, self.quote = cluster, quote
        self.top = max(family, key=lambda run: run.case.config.ranks)
        case = self._case = self.top.case
        self.top_runs = [run for run in family if run.case.config.ranks == case.config.ranks]
        """The largest test, and its repeats."""
        self._config = case.config
        self._whole = case.full_size or _of_preset(case)
        self.size_bytes = cluster.checkpoint_size_bytes or self._usual_size()
        self.ranks_per_host = math.ceil(case.config.ranks / self.top.hosts)
        self.gpus_per_host = cluster.gpus_per_host or self.ranks_per_host
        self.writing_hosts = math.ceil(self._writers() / self.gpus_per_host)
        byte_cost_s = _by_ranks(family, _cost_of_a_byte)[case.config.ranks]
        self.own_cost_s = byte_cost_s * self._copied_bytes() * self._staging_contention()
        """What a save costs training where it waits for no storage."""
        self.save_rates = _by_ranks(family, lambda each: (each.summary.steady_save_mb_s or 0) * 1e6)
        self.load_rates = _by_ranks(loaded, _read_rate)
        saves = rate_bounds(self.save_rates, self._as_test_ranks(self._writers()))
        loads = rate_bounds(self.load_rates, self._as_test_ranks(self._readers()))
        saves, loads = _within(saves, quote.write_limit), _within(loads, quote.read_limit)
        self.worst: Rates = saves[0], loads[0]
        self.best: Rates = saves[1], loads[1]

    @property
    def dirty_limit_bytes(self) -> int | None:
        """Set if its stall ends in the page cache, which holds only so much."""
        case, config = self._case, self._config
        if config.syncs or not config.strategy_spec.blocks or not config.store_kind.is_file_system:
            return None
        unsynced = [save.unsynced_bytes for save in case.measured_saves]
        if case.storage.filesystem in _FLUSHED_AT_CLOSE or (
            unsynced and max(map(_or_all, unsynced)) == 0
        ):
            return None
        return self._cluster.dirty_limit_bytes or case.storage.dirty_limit_bytes

    def _stall_s(self, save_s: float) -> float:
        """Project what training waits for a save that takes this long to be durable."""
        if not self._config.strategy_spec.blocks:
            return self.own_cost_s
        summary, dirty_limit_bytes = self._case.summary, self.dirty_limit_bytes
        if self._config.syncs or not (summary.stall_s and summary.save_s):
            return save_s
        if not dirty_limit_bytes:  # The store sets the pace: it is a bucket, or flushes at `close`.
            return save_s * summary.stall_s.median / summary.save_s.median
        held_bytes = min(_HELD_SHARE * dirty_limit_bytes * self.writing_hosts, self.size_bytes)
        # What fits is only copied. For the rest, training waits until the store has made room.
        copied_s = self.own_cost_s * held_bytes / self.size_bytes
        return max(self.own_cost_s, copied_s + save_s * (1 - held_bytes / self.size_bytes))

    def _staging_contention(self) -> float:
        """A host's ranks stage to one disk, so with more of them each gets less of it."""
        if not self._config.strategy_spec.stages:
            return 1.0
        writers = self._model_parts() if self._config.layout == "rank0" else self._config.ranks
        in_the_test = min(writers, self.ranks_per_host)
        return max(min(self._writers(), self.gpus_per_host) / in_the_test, 1.0)

    def capped(self, limit: float) -> Rates:
        """Give the rates on a store that sustains this much, as far as the hosts can use that."""
        return min(self.best[0], limit), min(self.best[1], limit)

    def at(self, rates: Rates) -> Forecast:
        save_s, load_s = self.size_bytes / rates[0], self._loaded_bytes() / rates[1]
        cost_s, price = self._stall_s(save_s), self.quote.price or 0.0
        return forecast(self._cluster, cost_s, max(save_s, cost_s), load_s, store_price=price)

    def _usual_size(self) -> int:
        if self._whole:
            return self._whole.payload_bytes
        config = self._config
        if not self._case.parameters:
            raise UsageError(
                f"the workload {config.workload} is no real job's checkpoint; give yours, such as "
                "--checkpoint-size 500GB, or measure with --workload job.json or a model"
            )
        players = config.world_size or config.ranks
        played = config.world_size if config.whole_job and config.world_size else config.ranks
        return round(self._case.payload_bytes / played * players / (config.scale or 1))

    def _as_test_ranks(self, gpus: int) -> int:
        """A host of the cluster moves what a host of the test did, however many GPUs it has."""
        return min(gpus, math.ceil(gpus / self.gpus_per_host) * self.ranks_per_host)

    @property
    def _is_replay(self) -> bool:
        """A user's own files stay as many as they are, in a job of any size."""
        return bool(self._whole) and not (self._config.layout or self._case.parameters)

    def _model_parts(self) -> int:
        return (self._config.tp or 1) * (self._config.pp or 1)

    def _writers(self) -> int:
        if self._config.layout == "rank0":
            return min(self._model_parts(), self._cluster.gpus)
        return self._readers()

    def _readers(self) -> int:
        return (
            min(self._config.ranks, self._cluster.gpus) if self._is_replay else self._cluster.gpus
        )

    def _replicas(self) -> float:
        if self._config.layout in ("ddp", "rank0"):
            return max(self._cluster.gpus / self._model_parts(), 1)
        return self._config.replicas or 1

    def _loaded_bytes(self) -> float:
        """Every replica reads its own copy."""
        return self.size_bytes * self._replicas()

    def _copied_bytes(self) -> float:
        """Size the snapshot of the cluster's heaviest rank."""
        if self._is_replay:
            return self.size_bytes * _snapshot_bytes(self._case) / self._case.payload_bytes
        if self._config.engine_spec.copies_replicas and not self._config.strategy_spec.blocks:
            return self._loaded_bytes() / self._cluster.gpus
        share_bytes = self.size_bytes / self._writers()
        if self._config.layout == "ddp" and self._whole:
            largest = self._whole.largest_tensor_bytes / self._whole.payload_bytes
            return max(share_bytes, self.size_bytes * largest / (self._config.tp or 1))
        return share_bytes


def _by_ranks(runs: Sequence[CaseRun], figure: Callable[[Case], float]) -> dict[int, float]:
    cases = [run.case for run in runs]
    return {
        ranks: statistics.median(figure(case) for case in cases if case.config.ranks == ranks)
        for ranks in sorted({case.config.ranks for case in cases})
    }


def _within(bounds: tuple[float, float], limit: float | None) -> tuple[float, float]:
    """A quoted rate settles both bounds, as far as the hosts can use it."""
    return (min(bounds[1], limit),) * 2 if limit else bounds


def _or_all(unsynced_bytes: int | None) -> float:
    return math.inf if unsynced_bytes is None else unsynced_bytes


def _of_preset(case: Case) -> FullSize | None:
    """Size the model of a result of release 1.0, which did not record that."""
    with suppress(UsageError):
        if case.config.workload in preset_files() and case.parameters:
            return full_size(load_workload(case.config.workload), case.config)
    return None


def _snapshot_bytes(case: Case) -> float:
    """Size the snapshot of the test's heaviest rank. A load's payload is all that a rank holds."""
    samples: Sequence[Save | Load] = case.loads if case.config.engine_spec.copies_replicas else ()
    held = [rank.payload_bytes for sample in (samples or case.saves)[:1] for rank in sample.ranks]
    return max(held, default=0) or case.payload_bytes / case.config.ranks


def _cost_of_a_byte(case: Case) -> float:
    """Average what a background save costs training, leaving back-pressure out."""
    costs = (
        max(
            (rank.stall_s - rank.backpressure_s + (rank.slowdown_s or 0) for rank in save.ranks),
            default=save.stall_s,
        )
        for save in case.measured_saves
        if save.ranks or not case.config.duration_s
    )
    return statistics.fmean(costs) / _snapshot_bytes(case)


def _read_rate(case: Case) -> float:
    needed_bytes = case.verified_loads[0].needed_bytes or case.payload_bytes
    return (case.summary.load_mb_s or 0) * 1e6 * needed_bytes / case.payload_bytes
