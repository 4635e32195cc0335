"""The memory and space that a case takes, worked out without allocating any."""

from msgspec import Struct

from ckptbench.planning.config import Config
from ckptbench.planning.image import PAGE_BYTES, lay_out
from ckptbench.planning.shards import Work
from ckptbench.units import GIB, MIB

# An interpreter that shares torch's pages with its siblings, and a CUDA context's host side.
_PROCESS_BYTES = {"cpu": 64 * MIB, "cuda": GIB}


class Needs(Struct, frozen=True, kw_only=True):
    """Memory is for the heaviest rank. Space is the peak on the target, over all ranks."""

    host_memory_bytes: int
    device_memory_bytes: int
    shared_memory_bytes: int
    checkpoints: int
    space_bytes: int


def needs_of(config: Config, work: Work) -> Needs:
    layouts = [lay_out(work.files_of(rank), rank) for rank in work.heaviest_ranks()]
    state = max(layout.size_bytes for layout in layouts)
    snapshot = max(layout.snapshot_bytes for layout in layouts)
    on_gpu = config.device == "cuda"
    host = _PROCESS_BYTES["cuda" if on_gpu else "cpu"]
    host += min(config.concurrency * config.part_size_bytes, state) if on_gpu else state
    if config.strategy != "sync":
        host += snapshot
    checkpoints = config.warmup + config.iterations
    if config.keep_last:
        # Retention runs after a commit, so one more than is kept exists for a moment.
        checkpoints = min(checkpoints, config.keep_last + 1)
    return Needs(
        host_memory_bytes=host,
        device_memory_bytes=state if on_gpu else 0,
        shared_memory_bytes=0,
        checkpoints=checkpoints,
        space_bytes=checkpoints * (work.payload_bytes() + work.file_count() * PAGE_BYTES),
    )
