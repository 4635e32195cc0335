"""The memory and space that a case takes, worked out without allocating any."""

from typing import NamedTuple

from msgspec import Struct, structs

from ckptbench.planning.adapting import at_its_largest, search_bytes
from ckptbench.planning.config import Config
from ckptbench.planning.tuning import MIRRORED_BELOW_BYTES, STREAM_BYTES
from ckptbench.specs.method import Method
from ckptbench.units import GIB, MIB
from ckptbench.workloads.image import PAGE_BYTES, FileImage, image_of, round_up
from ckptbench.workloads.shards import Work
from ckptbench.workloads.stackwork import OF_THE_OPTIMIZER

# An interpreter that shares torch's pages with its siblings, and a CUDA context's host side.
_PROCESS_BYTES = {"cpu": 64 * MIB, "cuda": GIB}
_SPAWNED_BYTES = 300 * MIB
# The shared pages that a full garbage collection copies.
_COLLECTED_BYTES = 100 * MIB
# On a GPU: a process's context, NCCL's buffers, and the model of `--compute train` as it trains.
_CONTEXT_BYTES, _NCCL_BYTES, _TRAINING_BYTES = 768 * MIB, 768 * MIB, 4 * GIB
# torch's allocator rounds each tensor on a GPU up, which came to 3% of a Llama's state.
_ROUNDING_SHARE = 0.05


class Needs(Struct, frozen=True, kw_only=True):
    """The memory that a case's heaviest rank needs, and the peak space that all ranks need."""

    host_memory_bytes: int
    device_memory_bytes: int = 0
    shared_memory_bytes: int = 0
    staging_bytes: int = 0
    checkpoints: int
    space_bytes: int


def needs_of(config: Config, work: Work, *, saves: bool = True) -> Needs:
    config = at_its_largest(config)
    checkpoints = config.warmup + config.iterations
    if config.keep_last:
        # Retention runs after a commit, so one more than is kept exists for a moment.
        at_once = config.keep_last + 1
        checkpoints = at_once if config.duration_s else min(at_once, checkpoints)
    space_bytes = checkpoints * (work.payload_bytes() + work.file_count() * PAGE_BYTES)
    if config.stream:
        parts = min(config.concurrency * config.part_size_bytes, STREAM_BYTES, work.payload_bytes())
        host = _PROCESS_BYTES["cpu"] + parts
        return Needs(host_memory_bytes=host, checkpoints=checkpoints, space_bytes=space_bytes)
    ranks = [_Rank.of(work, rank) for rank in work.heaviest_ranks()]
    state = max(rank.size_bytes for rank in ranks)
    copy = max(_copy_bytes(config, rank) for rank in ranks) if saves else 0
    on_gpu = config.device == "cuda"
    has_worker = saves and config.strategy_spec.needs_process and config.delegates
    worker_on_gpu = has_worker and on_gpu and config.engine_spec.worker_uses_gpu

    processes = 2 if worker_on_gpu else 1
    shared = copy if has_worker and not worker_on_gpu else 0
    host = copy + processes * _PROCESS_BYTES["cuda" if on_gpu else "cpu"]
    host += min(config.concurrency * config.part_size_bytes, state) if on_gpu else state
    if not config.engine_spec.is_ceiling:
        host += _framework_bytes(config, ranks)
        if has_worker:
            host += _SPAWNED_BYTES
    elif on_gpu:
        host += max(rank.mirrored_bytes for rank in ranks)
    if shared and config.engine_spec.shares_by_copying(config):
        shared *= 2  # The process still holds the last snapshot when the next one arrives.
        host += shared
    device = max(_device_bytes(config, rank, saves) for rank in ranks) + processes * _CONTEXT_BYTES

    return Needs(
        host_memory_bytes=host,
        device_memory_bytes=device if on_gpu else 0,
        shared_memory_bytes=shared,
        staging_bytes=state if config.strategy_spec.stages else 0,
        checkpoints=checkpoints,
        space_bytes=space_bytes,
    )


class Traffic(Struct, frozen=True, kw_only=True):
    """The payload that a case moves, over all its ranks and rounds."""

    written_bytes: int
    read_bytes: int
    """Every replica reads its own copy."""
    deleted_bytes: int
    search_bytes: int = 0
    """The most that the warm-up also writes, reads and deletes to choose its concurrency."""


def traffic_of(config: Config, work: Work, rounds: int) -> Traffic | None:
    """Add up a case's traffic. Under `--duration` only the storage's speed decides it."""
    if config.duration_s:
        return None
    saves = (config.warmup + config.iterations) * rounds
    loads = config.iterations * rounds if config.has_loads else 0
    kept = min(saves, config.keep_last or saves) if config.keep_data else 0
    return Traffic(
        written_bytes=saves * work.payload_bytes(),
        read_bytes=loads * work.loaded_bytes(),
        deleted_bytes=(saves - kept) * work.payload_bytes(),
        search_bytes=search_bytes(config, work),
    )


def over_rounds(needs: Needs, config: Config, rounds: int) -> Needs:
    """Add the space of further rounds, which pile up only under `--keep-data`."""
    if not config.keep_data or rounds == 1:
        return needs
    count = needs.checkpoints * rounds
    if config.keep_last:
        count = min(count, config.keep_last + 1)
    space_bytes = needs.space_bytes // needs.checkpoints * count
    return structs.replace(needs, checkpoints=count, space_bytes=space_bytes)


class _Rank(NamedTuple):
    """A rank's files in memory, each with the number of files like it that it stands for."""

    files: list[tuple[FileImage, int]]
    rank: int

    @classmethod
    def of(cls, work: Work, rank: int) -> "_Rank":
        return cls([(image_of(plan), count) for plan, count in work.kinds_of_file(rank)], rank)

    @property
    def written(self) -> "_Rank":
        own = [(file, count) for file, count in self.files if file.plan.writer == self.rank]
        return self._replace(files=own)

    @property
    def optimizer_bytes(self) -> int:
        shards = ((shard, count) for file, count in self.files for shard, _ in file.shards)
        return sum(s.size_bytes * n for s, n in shards if s.name.startswith(OF_THE_OPTIMIZER))

    @property
    def mirrored_bytes(self) -> int:
        small = [each for each in self.files if each[0].size_bytes < MIRRORED_BELOW_BYTES]
        return self._replace(files=small).size_bytes

    @property
    def largest_tensor_bytes(self) -> int:
        return max(shard.size_bytes for file, _ in self.files for shard, _ in file.shards)

    @property
    def size_bytes(self) -> int:
        return sum(round_up(file.size_bytes, PAGE_BYTES) * count for file, count in self.files)


def _device_bytes(config: Config, rank: _Rank, saves: bool) -> int:
    """Size the most that a rank holds on its GPU at once, beside its CUDA context."""
    engine, copied = config.engine_spec, 0
    if saves and config.delegates and engine.snapshots_on_gpu(config):
        copied = rank.size_bytes
    elif engine.division != "as planned" and config.has_loads:
        # A stack's resume gives its optimizer new tensors, while the old ones are still there.
        copied = rank.optimizer_bytes
    total = rank.size_bytes + copied
    if config.gather and saves:
        total += rank.largest_tensor_bytes
    if not engine.is_ceiling:
        total += int(_ROUNDING_SHARE * total)
    if config.wants_nccl and config.ranks > 1:
        total += _NCCL_BYTES
    if saves and config.compute == "train":
        total += _TRAINING_BYTES
    return total


def _copy_bytes(method: Method, rank: _Rank) -> int:
    """Size the copy of a rank's tensors that a save keeps in host memory."""
    engine, snapshots = method.engine_spec, method.strategy_spec.snapshots
    if snapshots and engine.copies_replicas:
        return rank.size_bytes
    if method.device == "cuda" and engine.gathers_from_gpu:
        files = rank.files if engine.is_opaque else rank.written.files
        sizes = ((shard.size_bytes, count) for file, count in files for shard, _ in file.shards)
        # torch's pinned allocator rounds each tensor up to a power of two.
        return sum(count << (size - 1).bit_length() for size, count in sizes if size)
    return rank.written.size_bytes if snapshots else 0


def _framework_bytes(config: Config, ranks: list[_Rank]) -> int:
    """Estimate what an engine holds, with its streams' parts and its helper processes."""
    files = [file for rank in ranks for file, _ in rank.files]
    if config.engine_spec.holds == "state":  # Serialised into memory, and copied once more.
        sizes = [2 * rank.size_bytes for rank in ranks]
    elif config.engine_spec.holds == "file":
        sizes = [file.size_bytes for file in files]
    else:
        sizes = [shard.size_bytes for file in files for shard, _ in file.shards]
    streams = 0 if config.store_kind.is_file_system else config.concurrency * config.part_size_bytes
    helpers = config.engine_spec.helper_processes
    held = min(streams, max(rank.size_bytes for rank in ranks))
    collected = _COLLECTED_BYTES if config.engine_spec.is_collective else 0
    return max(sizes, default=0) + held + helpers * _SPAWNED_BYTES + collected
