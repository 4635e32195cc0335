"""Find out whether a file system takes one write at a time for each file, as BeeGFS does."""

import mmap
import random
import time
from dataclasses import replace

from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.transfer.coordinator_store import unless_stalled
from ckptbench.transfer.extents import Extent, PlainMemory, largest_part_bytes
from ckptbench.transfer.store import OpenStore, open_store
from ckptbench.units import MIB
from ckptbench.workloads.shards import Work

_MOST_STREAMS = 8
_PART_BYTES = 4 * MIB
_PARTS_FOR_EACH_STREAM = 2
_PAIRS = 3
_MUCH_FASTER = 1.5


def one_file_limit(config: Config, work: Work, location: Target) -> str | None:
    """Give both rates, if a case writes few files and a trial writes several much faster."""
    streams = min(config.concurrency, _MOST_STREAMS)
    if not (config.engine_spec.is_ceiling and config.store_kind.is_file_system):
        return None
    if not _shares_its_files(config, work, streams):
        return None
    trial = replace(config, concurrency=streams, part_size_bytes=_PART_BYTES)
    with open_store(location, trial) as store:
        if not store.file_system or store.file_system.kind.is_local or store.in_order:
            return None
        rates = unless_stalled(store, lambda: _rates_mb_s(store, streams))
    if not rates:
        return None
    one, several = rates
    return (
        f"{streams} threads wrote {one:,.0f} MB/s into one file, and {several:,.0f} into {streams}"
    )


def _shares_its_files(settings: TransferSettings, work: Work, streams: int) -> bool:
    """Tell whether several of a rank's threads write each of its large files at once."""
    sizes = [file.payload_bytes for file in work.written_by(work.heaviest_ranks()[0])]
    large = [size for size in sizes if size > largest_part_bytes(settings.part_size_bytes)]
    return 2 * sum(large) > sum(sizes) and 2 * len(large) <= streams


def _rates_mb_s(store: OpenStore, streams: int) -> tuple[float, float] | None:
    """Time writes into one file and into several. Return `None` unless several are much faster."""
    share_bytes = _PARTS_FOR_EACH_STREAM * _PART_BYTES
    size_bytes = streams * share_bytes
    pages = mmap.mmap(-1, size_bytes)
    pages[:] = random.randbytes(size_bytes)
    memory = PlainMemory(memoryview(pages))
    one = [Extent(".trial-one", memory, 0, size_bytes)]
    several = [
        Extent(f".trial-{index}", memory, index * share_bytes, share_bytes)
        for index in range(streams)
    ]
    one_s, several_s = [], []
    for _ in range(_PAIRS):
        one_s.append(_time_s(store, one))
        several_s.append(_time_s(store, several))
        if min(one_s) < _MUCH_FASTER * min(several_s):
            return None
    return size_bytes / min(one_s) / 1e6, size_bytes / min(several_s) / 1e6


def _time_s(store: OpenStore, files: list[Extent]) -> float:
    start_s = time.monotonic()
    try:
        store.write(files)
        return time.monotonic() - start_s
    finally:
        store.delete([file.key for file in files])
