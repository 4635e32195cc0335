"""The memory and space that a case takes, worked out without allocating any."""

import sys

from msgspec import Struct

from ckptbench.planning.config import Config
from ckptbench.planning.tuning import STREAM_BYTES
from ckptbench.units import GIB, MIB
from ckptbench.workloads.image import PAGE_BYTES, Layout, lay_out
from ckptbench.workloads.shards import Work

# An interpreter that shares torch's pages with its siblings, and a CUDA context's host side.
_PROCESS_BYTES = {"cpu": 64 * MIB, "cuda": GIB}
_SPAWNED_BYTES = 300 * MIB
# The shared pages that a full garbage collection copies.
_COLLECTED_BYTES = 100 * MIB
# On a GPU: a process's context, NCCL's buffers, and the model of `--compute train` as it trains.
_CONTEXT_BYTES, _NCCL_BYTES, _TRAINING_BYTES = 768 * MIB, 512 * MIB, 4 * GIB


class Needs(Struct, frozen=True, kw_only=True):
    """Memory is for the heaviest rank. Space is the peak on the target, over all ranks."""

    host_memory_bytes: int
    device_memory_bytes: int = 0
    shared_memory_bytes: int = 0
    staging_bytes: int = 0
    checkpoints: int
    space_bytes: int


def needs_of(config: Config, work: Work, *, saves: bool = True) -> Needs:
    checkpoints = config.warmup + config.iterations
    if config.keep_last:
        # Retention runs after a commit, so one more than is kept exists for a moment.
        checkpoints = min(config.keep_last + 1, sys.maxsize if config.duration_s else checkpoints)
    space_bytes = checkpoints * (work.payload_bytes() + work.file_count() * PAGE_BYTES)
    if config.stream:
        parts = min(config.concurrency * config.part_size_bytes, STREAM_BYTES, work.payload_bytes())
        host = _PROCESS_BYTES["cpu"] + parts
        return Needs(host_memory_bytes=host, checkpoints=checkpoints, space_bytes=space_bytes)
    layouts = [lay_out(work.files_of(rank), rank) for rank in work.heaviest_ranks()]
    state = max(layout.size_bytes for layout in layouts)
    copy = max(_copy_bytes(config, layout) for layout in layouts) if saves else 0
    on_gpu = config.device == "cuda"
    has_worker = saves and config.strategy_spec.needs_process and config.delegates
    worker_on_gpu = has_worker and on_gpu and config.engine_spec.worker_uses_gpu

    host = copy + _PROCESS_BYTES["cuda" if on_gpu else "cpu"] * (1 + worker_on_gpu)
    host += min(config.concurrency * config.part_size_bytes, state) if on_gpu else state
    if not config.engine_spec.is_ceiling:
        host += _framework_bytes(config, layouts) + has_worker * _SPAWNED_BYTES

    device = state + _CONTEXT_BYTES * (1 + worker_on_gpu)
    device += _NCCL_BYTES * (config.engine_spec.wants_nccl and config.ranks > 1)
    device += _TRAINING_BYTES * (saves and config.compute == "train")

    return Needs(
        host_memory_bytes=host,
        device_memory_bytes=device if on_gpu else 0,
        shared_memory_bytes=copy if has_worker and not worker_on_gpu else 0,
        staging_bytes=state if config.strategy_spec.stages else 0,
        checkpoints=checkpoints,
        space_bytes=space_bytes,
    )


def _copy_bytes(config: Config, layout: Layout) -> int:
    """Size the copy of a rank's tensors that a save keeps in host memory."""
    engine, snapshots = config.engine_spec, config.strategy_spec.snapshots
    if snapshots and engine.copies_replicas:
        return layout.size_bytes
    if config.device == "cuda" and engine.gathers_from_gpu:
        files = layout.files if engine.is_opaque else layout.written
        sizes = (shard.size_bytes for file in files for shard, _ in file.shards)
        # torch's pinned allocator rounds each tensor up to a power of two.
        return sum(1 << (size - 1).bit_length() for size in sizes if size)
    return layout.snapshot_bytes if snapshots else 0


def _framework_bytes(config: Config, layouts: list[Layout]) -> int:
    """Estimate what an engine holds, with its streams' parts and its helper processes."""
    files = [file for layout in layouts for file in layout.files]
    sizes = (
        [f.size_bytes for f in files]
        if config.engine_spec.holds == "file"
        else [s.size_bytes for f in files for s, _ in f.shards]
    )
    streams = 0 if config.store_kind.is_file_system else config.concurrency * config.part_size_bytes
    helpers = config.engine_spec.helper_processes
    held = min(streams, max(layout.size_bytes for layout in layouts))
    collected = _COLLECTED_BYTES * config.engine_spec.is_collective
    return max(sizes, default=0) + held + helpers * _SPAWNED_BYTES + collected
