"""A local folder: ckptbench beside fio, and beside the frameworks."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.frameworks import bare
from benchmarks.harness import ONE_SAVE, OURS, RATES, Figures, Row, Setup, need, output_of, rates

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
_SMALL = "--filesize=4k --bs=4k --thread --openfiles=1 --file_service_type=sequential"


def large_file(setup: Setup) -> Iterator[Row]:
    """One 1 GiB file, direct and with fsync, beside fio's best setting, torch.save and DCP."""
    need("fio")
    fio = {
        name: partial(_fio, setup.folder, f"{_LARGE} {s}") for name, s in _LARGE_SETTINGS.items()
    }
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
    fio = {
        f"fio {jobs} threads": partial(
            _fio,
            setup.folder,
            f"{_SMALL} --numjobs={jobs} --nrfiles={1000 // jobs}",
            "--create_on_open=1 --fsync_on_close=1 --fallocate=none",
            "--direct=1",
            keep=True,
        )
        for jobs in (4, 20, 50)
    }
    ours = partial(rates, "--target", setup.folder, "--workload", "kb", "--keep-data", *ONE_SAVE)
    yield setup.in_turns({OURS: ours, **fio}).row("`kb`, local", "save MB/s", fio, least=0.9)


def _fio(
    parent: Path, options: str, writing: str = "", reading: str = "", *, keep: bool = False
) -> Figures:
    def rate(direction: str, own: str) -> float:
        words = (
            f"--name=peer --output-format=json --group_reporting --rw={direction} {options} {own}"
        )
        report = output_of("fio", *words.split(), cwd=folder, env=_HUGE_PAGES)
        return float(json.loads(report)["jobs"][0][direction]["bw_bytes"]) / 1e6

    folder = tempfile.mkdtemp(dir=parent)
    figures = {"save MB/s": rate("write", writing), "load MB/s": rate("read", reading)}
    if not keep:
        shutil.rmtree(folder)
    return figures
