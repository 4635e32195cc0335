"""fio, writing a workload's files durably and reading them cold."""

import fcntl
import json
import os
import re
import shlex
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.harness import Figures, output_of

# Our arena has huge pages, which make direct I/O much cheaper. This gives fio the same.
_HUGE_PAGES = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_IN_TURN = "--thread --openfiles=1 --file_service_type=sequential"
SYNCS = {"syncs in turn": "--fsync_on_close=1", "syncs last": "--end_fsync=1"}
READS = {"one read each": "", "libaio × 32": "--ioengine=libaio --iodepth=32 --openfiles=32"}


def large_file(parent: Path, settings: str) -> Figures:
    shape = "--filename=file --size=1G --filesize=1G --direct=1 --end_fsync=1 --group_reporting"
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        return {
            name: _rate(_run(folder, f"--name=peer --rw={way} {shape} {settings}"), way)
            for name, way in (("save MB/s", "write"), ("load MB/s", "read"))
        }


def small_files(
    parent: Path,
    jobs: int,
    syncing: str,
    reading: str,
    files: int = 1000,
    *,
    own_time: bool = False,
) -> Figures:
    """Files of 4 KiB, which stay: for a while after a delete, ext4 creates files slowly.

    A save is timed from the first thread's start to the last one's end, as ours is. fio's
    `own_time` is that of its longest thread, and on few cores most threads wait for a core first.
    """
    folder = tempfile.mkdtemp(dir=parent)
    shape = (
        f"--name=peer --filesize=4k --bs=4k {_IN_TURN} --numjobs={jobs} --nrfiles={files // jobs}"
    )
    done = _run(folder, f"{shape} --rw=write --create_on_open=1 --fallocate=none {syncing}")
    starts = [Path(folder, f"peer.{number}.0").stat().st_mtime for number in range(jobs)]
    ends = [start + job["write"]["runtime"] / 1e3 for start, job in zip(starts, done, strict=True)]
    size_mb = sum(job["write"]["io_bytes"] for job in done) / 1e6
    return {
        "save MB/s": _rate(done, "write") if own_time else size_mb / (max(ends) - min(starts)),
        "as fio reports it": _rate(done, "write"),
        "load MB/s": _rate(_run(folder, f"{shape} --rw=read --direct=1 {reading}"), "read"),
    }


def groups_of_files(parent: Path, groups: list[tuple[int, int]], jobs: int, how: str) -> Figures:
    """Each group, a count and a size, gets up to `jobs` threads. All groups run at once."""
    sections = []
    for number, (count, size) in enumerate(groups):
        threads = max(n for n in range(1, jobs + 1) if count % n == 0)
        sections.append(
            f"--name=group{number} --numjobs={threads} --nrfiles={count // threads} "
            f"--filesize={size} --bs={min(size, 2**22)} --direct={int(size >= 2**16)}"
        )
    shared, listed = f"{_IN_TURN} {how}", " ".join(sections)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        written = _run(folder, f"--rw=write --end_fsync=1 --create_on_open=1 {shared} {listed}")
        read = _run(folder, f"--rw=read {shared} {listed}")
    return {"save MB/s": _rate(written, "write"), "load MB/s": _rate(read, "read")}


def _rate(jobs: list[dict[str, Any]], way: str) -> float:
    size_bytes = sum(job[way]["io_bytes"] for job in jobs)
    return float(size_bytes / 1e3 / max(job[way]["runtime"] for job in jobs))


def _run(folder: str, options: str) -> list[dict[str, Any]]:
    """Start the threads together, once each has filled its buffers.

    Left alone on few cores, one may end before another starts, and fio's time is that of one.
    """
    threads = sum(map(int, re.findall(r"--numjobs=(\d+)", options))) or 1
    with tempfile.NamedTemporaryFile() as gate, ThreadPoolExecutor(1) as pool:
        fcntl.flock(gate, fcntl.LOCK_EX)
        wait = f"--exec_prerun=exec flock --shared 9 9<{shlex.quote(gate.name)}"
        words = ("fio", "--output-format=json", wait, *options.split())
        running = pool.submit(output_of, *words, cwd=folder, env=_HUGE_PAGES, timeout=120)
        waiter = re.compile(rf"-> FLOCK .*:{os.fstat(gate.fileno()).st_ino} ")
        while not running.done() and len(waiter.findall(Path("/proc/locks").read_text())) < threads:
            time.sleep(0.02)
        fcntl.flock(gate, fcntl.LOCK_UN)
        text = running.result()
    return list(json.loads(text[text.index("{") :])["jobs"])
