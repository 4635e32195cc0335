"""`verify` as a whole process, compared with what users would run instead and with a plain load."""

import io
import json
import os
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import COMMAND, ONE_SAVE, OURS, Row, Setup, output_of, timed
from benchmarks.slowdisk import slow_disk
from tests.support import servers
from tests.support.link import behind_link

_MIB = 2**20
_LOAD_AND_CHECK = """
import sys, torch
assert not any(tensor.isnan().any() for tensor in torch.load(sys.argv[1]).values())
"""
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
_STORAGE_MB_S = 100


def _write(path: Path, size_mib: int) -> int:
    """Tensors of 16 MiB, each with a small one beside it."""
    values = torch.randn(4 * _MIB).numpy()
    state = {}
    for layer in range(size_mib // 16):
        state[f"{layer}.weight"] = torch.from_numpy(values.reshape(2048, -1))
        state[f"{layer}.bias"] = torch.zeros(2048)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path)
    return path.stat().st_size


def _throughput(size_bytes: int, *command: object) -> dict[str, float]:
    return {"load MB/s": size_bytes / 1e6 / timed(lambda: output_of(*command))}


def _evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def from_the_page_cache(setup: Setup) -> Iterator[Row]:
    """2 GiB in the page cache, compared with zipfile's test and with a load by torch."""
    size_bytes = _write(path := setup.folder / "step-1.pt", 2048)
    os.sync()
    commands = {
        OURS: (*COMMAND, "verify", path),
        "python -m zipfile -t": (sys.executable, "-m", "zipfile", "-t", path),
        "torch.load and isnan": (sys.executable, "-c", _LOAD_AND_CHECK, path),
    }
    medians = setup.in_turns(
        {n: lambda c=c: _throughput(size_bytes, *c) for n, c in commands.items()}
    )
    for peer in list(commands)[1:]:
        yield medians.row("2 GiB, cached", "load MB/s", [peer], least=2)


def cold(setup: Setup) -> Iterator[Row]:
    """A cold checkpoint on a slow disk, and behind a slow link to S3, compared with `native`."""
    work = (*ONE_SAVE, "--workload", "gb", "--size-per-rank", "1GiB")

    def keep(*flags: object) -> str:
        text = output_of(*COMMAND, "run", *work, "--keep-data", "--json", "--no-save", *flags)
        return str(json.loads(text)["cases"][0]["location"])

    def load(*place: object) -> dict[str, float]:
        text = output_of(*COMMAND, "restore", *place, "--json", "--no-save")
        return {"load MB/s": json.loads(text)["cases"][0]["summary"]["load_mb_s"]}

    size_bytes = _write(path := setup.folder / "step-1.pt", 1024)
    with slow_disk(setup.folder, _STORAGE_MB_S) as disk:
        copy, kept = Path(shutil.copy(path, disk.path)), keep("--target", disk.path)

        def from_the_disk() -> dict[str, float]:
            _evict(copy)
            return _throughput(size_bytes, *COMMAND, "verify", copy)

        medians = setup.in_turns({OURS: from_the_disk, "native": partial(load, kept)})
    yield medians.row("1 GiB on a disk", "load MB/s", ["native"], least=0.9)

    with servers.s3() as server, behind_link(server, rate=_STORAGE_MB_S * 1e6) as far:
        with servers.store_at(server) as store:
            store.backend.put("run/step-1.pt", memoryview(path.read_bytes()))
        native = partial(load, keep(*servers.flags(server)), *servers.reach(far))
        ours = (*COMMAND, "verify", f"{far.place}/run", *servers.reach(far))
        medians = setup.in_turns({OURS: lambda: _throughput(size_bytes, *ours), "native": native})
    yield medians.row("1 GiB on S3", "load MB/s", ["native"], least=0.9)


def many_distant_files(setup: Setup) -> Iterator[Row]:
    """`--quick` on 1,000 files, 30 ms away."""
    torch.save({"weight": torch.randn(256, 256)}, file := io.BytesIO())
    with servers.s3() as server, behind_link(server, delay_s=0.03) as far:
        with servers.store_at(server) as store:
            keys = [f"step-{step}/rank-{rank}.pt" for step in range(4) for rank in range(250)]
            store.workers.run(partial(store.backend.put, key, file.getbuffer()) for key in keys)
        command = (*COMMAND, "verify", "--quick", far.place, *servers.reach(far))
        medians = setup.in_turns({OURS: lambda: {"s": timed(lambda: output_of(*command))}})
    yield Row("--quick on 1,000 files, s", "5 s", medians.of(OURS, "s"), 5, most=1)


def memory(setup: Setup) -> Iterator[Row]:
    """The peak memory at 1 GiB and at 10 GiB."""
    peaks_mib = []
    for size_mib in (1024, 10 * 1024):
        _write(path := setup.folder / "step-1.pt", size_mib)
        _evict(path)
        peaks_mib.append(float(output_of(sys.executable, "-c", _PEAK, *COMMAND, "verify", path)))
    yield Row("10 GiB, peak MiB", "1 GiB", peaks_mib[1], peaks_mib[0], most=1.1)
    yield Row("10 GiB, peak MiB", "512 MiB", peaks_mib[1], 512, most=1)
