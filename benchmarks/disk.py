"""A local folder: ckptbench beside fio, and beside the frameworks."""

import json
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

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
    output_of,
    rates,
)

# Our arena has huge pages, which make direct I/O much cheaper. This gives fio the same.
_HUGE_PAGES = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_LARGE = "--filename=file --size=1G --filesize=1G --direct=1 --end_fsync=1"
_LARGE_SETTINGS = {
    "fio io_uring 4M × 8": "--ioengine=io_uring --bs=4M --iodepth=8 --fixedbufs",
    "fio libaio 1M × 64": "--ioengine=libaio --bs=1M --iodepth=64",
    "fio libaio 4M × 16": "--ioengine=libaio --bs=4M --iodepth=16",
    "fio libaio 16M × 8": "--ioengine=libaio --bs=16M --iodepth=8",
    "fio 8 threads, 16M": "--bs=16M --numjobs=8 --thread --size=128M --offset_increment=128M",
}
_SMALL = (
    "--rw=write --filesize=4k --bs=4k --thread --openfiles=1 --file_service_type=sequential "
    "--create_on_open=1 --fallocate=none"
)
_SMALL_SYNCS = {"syncs in turn": "--fsync_on_close=1", "syncs last": "--end_fsync=1"}


def large_file(setup: Setup) -> Iterator[Row]:
    """One 1 GiB file, direct and with fsync, beside fio's best setting, torch.save and DCP."""
    need("fio")
    fio = {name: partial(_fio_large, setup.folder, s) for name, s in _LARGE_SETTINGS.items()}
    scripts = {name: partial(bare, name, setup.folder, "gb", 1, 1) for name in ("torch", "dcp")}
    ours = partial(rates, "--target", setup.folder, "--workload", "gb", *ONE_SAVE)
    medians = setup.in_turns({OURS: ours, **fio, **scripts})
    for figure in RATES:
        yield medians.row("1 GiB, local", figure, fio, least=0.95)
        yield from (medians.row("1 GiB, local", figure, [name], least=2) for name in scripts)


def small_files(setup: Setup) -> Iterator[Row]:
    """1,000 files of 4 KiB, each synced, beside fio's best number of threads."""
    need("fio")
    # Nothing is deleted between turns: for a while after a delete, ext4 creates files slowly.
    groups = [
        {
            f"fio {jobs} threads, {name}": partial(_fio_small, setup.folder, jobs, syncing)
            for jobs in (4, 20, 50)
        }
        for name, syncing in _SMALL_SYNCS.items()
    ]
    work = ("--target", setup.folder, "--workload", "kb", "--strategy", "sync", *ONE_RANK)
    ours = partial(rates, *work, "--keep-data")
    medians = setup.in_turns({OURS: ours, **groups[0], **groups[1]})
    yield from (medians.row("`kb`, local", "save MB/s", fio, least=0.9) for fio in groups)


def _fio_large(parent: Path, settings: str) -> Figures:
    def rate(direction: str) -> float:
        [job] = _fio(folder, f"--rw={direction} --group_reporting {_LARGE} {settings}")
        return float(job[direction]["bw_bytes"]) / 1e6

    with tempfile.TemporaryDirectory(dir=parent) as folder:
        return {"save MB/s": rate("write"), "load MB/s": rate("read")}


def _fio_small(parent: Path, jobs: int, syncing: str) -> Figures:
    """From the first thread's start to the last one's end, as a save is timed.

    fio's own rate is over its longest thread, and on few cores the threads start far apart.
    """
    folder = tempfile.mkdtemp(dir=parent)
    done = _fio(folder, f"{_SMALL} {syncing} --numjobs={jobs} --nrfiles={1000 // jobs}")
    writes = [job["write"] for job in done]
    starts = [Path(folder, f"peer.{number}.0").stat().st_mtime for number in range(jobs)]
    ends = [start_s + each["runtime"] / 1000 for start_s, each in zip(starts, writes, strict=True)]
    return {
        "save MB/s": sum(each["io_bytes"] for each in writes) / 1e6 / (max(ends) - min(starts)),
        "as fio reports it": sum(each["io_bytes"] for each in writes)
        / 1e3
        / max(each["runtime"] for each in writes),
    }


def _fio(folder: str, options: str) -> list[dict[str, Any]]:
    words = f"--name=peer --output-format=json {options}".split()
    return list(json.loads(output_of("fio", *words, cwd=folder, env=_HUGE_PAGES))["jobs"])
