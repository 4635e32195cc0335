"""A local folder: ckptbench beside fio."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import ONE_SAVE, OURS, Figures, Medians, Row, Setup, rates, run_case

# Our arena has huge pages, which make direct I/O much cheaper. This gives fio the same.
_HUGE_PAGES = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
FIO_SETTINGS = {
    "fio io_uring 4M x 8": ("--ioengine=io_uring", "--bs=4M", "--iodepth=8", "--fixedbufs"),
    "fio libaio 1M x 64": ("--ioengine=libaio", "--bs=1M", "--iodepth=64"),
    "fio libaio 4M x 16": ("--ioengine=libaio", "--bs=4M", "--iodepth=16"),
    "fio libaio 16M x 8": ("--ioengine=libaio", "--bs=16M", "--iodepth=8"),
    "fio 8 threads, 16M": (
        *("--ioengine=psync", "--bs=16M", "--numjobs=8", "--thread"),
        *("--size=128M", "--offset_increment=128M"),
    ),
}


def large_file(setup: Setup) -> Iterator[Row]:
    """One 1 GiB file, direct and with fsync, beside the best of several fio settings."""
    ours = {OURS: lambda: rates(run_case("--target", setup.folder, "--workload", "gb", *ONE_SAVE))}
    peers = {name: partial(_fio, setup.folder, options) for name, options in FIO_SETTINGS.items()}
    medians = Medians({**ours, **peers}, setup.rounds)
    for figure in ("save MB/s", "load MB/s"):
        yield medians.row("1 GiB, local", figure, peers, least=0.8)


def _fio(parent: Path, options: tuple[str, ...]) -> Figures:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        common = ("--filename=file", "--size=1G", "--filesize=1G", "--direct=1", *options)
        return {
            "save MB/s": _fio_rate(folder, "write", *common, "--end_fsync=1"),
            "load MB/s": _fio_rate(folder, "read", *common),
        }


def _fio_rate(folder: str, direction: str, *options: str) -> float:
    command = ["fio", "--name=peer", "--output-format=json", "--group_reporting", *options]
    done = subprocess.run(
        [*command, f"--rw={direction}"],
        cwd=folder,
        env=_HUGE_PAGES,
        capture_output=True,
        check=True,
    )
    return float(json.loads(done.stdout)["jobs"][0][direction]["bw_bytes"]) / 1e6
