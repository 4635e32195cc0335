"""A folder: ckptbench beside fio, and beside the frameworks."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import fio
from benchmarks.delayedmount import delayed_mount as mounted
from benchmarks.frameworks import bare
from benchmarks.harness import (
    ONE_RANK,
    ONE_SAVE,
    OURS,
    RATES,
    Figures,
    Row,
    Setup,
    need,
    rates,
    timed,
)
from benchmarks.warmmemory import with_warm_cache
from ckptbench.planning.targets import Target
from ckptbench.transfer.extents import Extent, PlainMemory
from ckptbench.units import GIB, MIB
from ckptbench.workloads.catalog import load_workload
from tests.support.servers import store_at

_LARGE_SETTINGS = {
    "fio io_uring 4M × 8": "--ioengine=io_uring --bs=4M --iodepth=8 --fixedbufs",
    "fio libaio 1M × 64": "--ioengine=libaio --bs=1M --iodepth=64",
    "fio libaio 4M × 16": "--ioengine=libaio --bs=4M --iodepth=16",
    "fio libaio 16M × 8": "--ioengine=libaio --bs=16M --iodepth=8",
    "fio 8 threads, 16M": "--bs=16M --numjobs=8 --thread --size=128M --offset_increment=128M",
}
_MEDIUM_SETTINGS = {
    "fio 4 threads": (4, ""),
    "fio 16 threads": (16, ""),
    "fio 32 threads": (32, ""),
    "fio 2 threads, libaio × 8": (2, "--ioengine=libaio --iodepth=8 --openfiles=8"),
}


def large_file(setup: Setup) -> Iterator[Row]:
    """One 1 GiB file, direct and with fsync, beside fio's best setting, torch.save and DCP."""
    need("fio")
    peers = {name: partial(fio.large_file, setup.folder, s) for name, s in _LARGE_SETTINGS.items()}
    scripts = {name: partial(bare, name, setup.folder, "gb", 1, 1) for name in ("torch", "dcp")}
    ours = partial(rates, "--target", setup.folder, "--workload", "gb", *ONE_SAVE)
    medians = setup.in_turns({OURS: ours, **peers, **with_warm_cache(scripts, 3 * GIB)})
    for figure in RATES:
        yield medians.row("1 GiB, local", figure, peers, least=0.97)
        yield from (medians.row("1 GiB, local", figure, [name], least=2) for name in scripts)


def small_files(setup: Setup) -> Iterator[Row]:
    """1,000 files of 4 KiB, each synced, beside fio's best setting."""
    need("fio")
    yield from _small(setup, setup.folder, "local", (2, 4, 20, 50))


def medium_files(setup: Setup) -> Iterator[Row]:
    """The `mb` and `mixed` workloads, beside fio's best setting on files of the same sizes."""
    need("fio")
    for workload in ("mb", "mixed"):
        yield from _medium(setup, setup.folder, "local", workload, 0.95)


def delayed_mount(setup: Setup) -> Iterator[Row]:
    """`kb` and `mb` on a FUSE mount that adds 1 ms to every request. It needs root."""
    need("fio", "fusermount3")
    with mounted(setup.folder, 0.001) as folder:
        yield from _small(setup, folder, "1 ms away", (20, 50))
        yield from _medium(setup, folder, "1 ms away", "mb", 0.9)


def _small(setup: Setup, folder: Path, place: str, threads: tuple[int, ...]) -> Iterator[Row]:
    is_local = folder == setup.folder
    peers = {
        f"fio {jobs} threads, {syncs}, {reads}": partial(
            fio.small_files, folder, jobs, fio.SYNCS[syncs], fio.READS[reads], own_time=not is_local
        )
        for jobs in threads
        for syncs, reads in zip(fio.SYNCS, fio.READS, strict=True)
    }
    schedule = (*ONE_RANK, "--strategy", "sync") if is_local else ONE_SAVE
    ours = partial(rates, "--target", folder, "--workload", "kb", *schedule, "--keep-data")
    wider = {} if is_local else {"`--concurrency 50`": partial(ours, "--concurrency", 50)}
    medians = setup.in_turns({OURS: ours, **wider, **peers}, _rounds(setup, folder))
    for figure in RATES:
        yield medians.row(f"`kb`, {place}", figure, peers, least=0.95)
        yield from (medians.row(f"`kb`, {place}, {name}", figure, peers, name) for name in wider)


def _medium(setup: Setup, folder: Path, place: str, workload: str, least: float) -> Iterator[Row]:
    groups = [(group.count, group.size_bytes) for group in load_workload(workload).groups]
    peers = {
        name: partial(fio.groups_of_files, folder, groups, *settings)
        for name, settings in _MEDIUM_SETTINGS.items()
    }
    ours = partial(rates, "--target", folder, "--workload", workload, *ONE_SAVE)
    turns = {OURS: ours, **peers}
    if folder != setup.folder:  # The mount's server writes through the page cache.
        turns = with_warm_cache(turns, 512 * MIB)
    medians = setup.in_turns(turns, _rounds(setup, folder))
    for figure in RATES:
        yield medians.row(f"`{workload}`, {place}", figure, peers, least=least)


def _rounds(setup: Setup, folder: Path) -> int:
    """On the local disk a save lasts about 0.1 s, and two of one contender can differ by 2×."""
    return setup.rounds * (3 if folder == setup.folder else 1)


def batched_reads(setup: Setup) -> Iterator[Row]:
    """Cold loads of `kb` through Linux's asynchronous I/O, beside a thread for each read."""
    memory = PlainMemory(memoryview(bytearray(os.urandom(1000 * 4096))))
    files = [Extent(f"file-{number}", memory, number * 4096, 4096) for number in range(1000)]
    target = Target(name="local", backend="local", place=str(setup.folder))

    def load(*, is_batched: bool) -> Figures:
        with store_at(target) as store:
            if not is_batched:
                store.batches._reader = None
            store.connect()
            store.write(files)
            store.evict([file.key for file in files])
            return {"load MB/s": 4.096 / timed(partial(store.read, files))}

    turns = {OURS: partial(load, is_batched=True), "threads": partial(load, is_batched=False)}
    yield setup.in_turns(turns, 21).row("`kb`", "load MB/s", ["threads"], least=1.2)
