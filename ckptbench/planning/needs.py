"""The memory and space that a case takes, worked out without allocating any."""

from msgspec import Struct

from ckptbench.planning.config import Config
from ckptbench.units import GIB, MIB
from ckptbench.workloads.image import PAGE_BYTES, Layout, lay_out
from ckptbench.workloads.shards import Work

# An interpreter that shares torch's pages with its siblings, and a CUDA context's host side.
_PROCESS_BYTES = {"cpu": 64 * MIB, "cuda": GIB}
_SPAWNED_BYTES = 300 * MIB
# The shared pages that a full garbage collection copies.
_COLLECTED_BYTES = 100 * MIB


class Needs(Struct, frozen=True, kw_only=True):
    """Memory is for the heaviest rank. Space is the peak on the target, over all ranks."""

    host_memory_bytes: int
    device_memory_bytes: int
    shared_memory_bytes: int
    staging_bytes: int
    checkpoints: int
    space_bytes: int


def needs_of(config: Config, work: Work) -> Needs:
    layouts = [lay_out(work.files_of(rank), rank) for rank in work.heaviest_ranks()]
    state = max(layout.size_bytes for layout in layouts)
    snapshot = max(layout.snapshot_bytes for layout in layouts)
    on_gpu = config.device == "cuda"
    host = _PROCESS_BYTES["cuda" if on_gpu else "cpu"]
    host += min(config.concurrency * config.part_size_bytes, state) if on_gpu else state
    if config.engine_spec.copies_replicas:
        snapshot = state
    if config.strategy_spec.snapshots:
        host += snapshot
    if not config.engine_spec.is_ceiling:
        host += _framework_bytes(config, layouts)
    checkpoints = config.warmup + config.iterations
    if config.keep_last:
        # Retention runs after a commit, so one more than is kept exists for a moment.
        checkpoints = min(checkpoints, config.keep_last + 1)
    return Needs(
        host_memory_bytes=host,
        device_memory_bytes=state if on_gpu else 0,
        shared_memory_bytes=snapshot if _uses_dev_shm(config) else 0,
        staging_bytes=state if config.strategy_spec.stages else 0,
        checkpoints=checkpoints,
        space_bytes=checkpoints * (work.payload_bytes() + work.file_count() * PAGE_BYTES),
    )


def _uses_dev_shm(config: Config) -> bool:
    return config.strategy_spec.needs_process and config.delegates


def _framework_bytes(config: Config, layouts: list[Layout]) -> int:
    """Estimate what an engine holds, with its streams' parts and its helper processes."""
    files = [file for layout in layouts for file in layout.files]
    sizes = (
        [f.size_bytes for f in files]
        if config.engine_spec.holds == "file"
        else [s.size_bytes for f in files for s, _ in f.shards]
    )
    streams = 0 if config.store_kind.is_file_system else config.concurrency * config.part_size_bytes
    helpers = _uses_dev_shm(config) + config.engine_spec.helper_processes
    held = min(streams, max(layout.size_bytes for layout in layouts))
    collected = _COLLECTED_BYTES * config.engine_spec.is_collective
    return max(sizes, default=0) + held + helpers * _SPAWNED_BYTES + collected
