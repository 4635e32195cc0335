"""`restore` of a real model on many ranks, beside counts, known rates and bare scripts."""

import json
import shutil
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.delayedmount import delayed_mount
from benchmarks.harness import COMMAND, OURS, Figures, Row, Setup, need, output_of
from benchmarks.record import ENV, JOBS, TWO_RANKS
from benchmarks.slowdisk import slow_disk
from tests.support import servers
from tests.support.hosts import two_hosts
from tests.support.link import behind_link
from tests.support.models import read_only_and_counted, upload

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_WAYS = ("mmap", "read", "prefetch", "share")
_LINK_MB_S = 20
_CLOSE = {"least": 0.98, "most": 1.02}


def _download(folder: Path) -> Path:
    from huggingface_hub import hf_hub_download

    folder.mkdir()
    return Path(shutil.copy(hf_hub_download(_MODEL, "model.safetensors"), folder)).parent


def _train(folder: Path) -> Path:
    shape = ("--width", 1024, "--steps", 4)
    output_of(*TWO_RANKS, JOBS / "fsdp_job.py", folder, *shape, env=ENV)
    return folder / "step-4"


def _restore(place: object, *options: object) -> list[dict[str, Any]]:
    words = (*COMMAND, "restore", place, "--json", "--no-save", *options)
    return list(json.loads(output_of(*words, env=ENV))["cases"])


def _once(place: object, way: str, *options: object) -> dict[str, Any]:
    [case] = _restore(place, "--safetensors-load", way, "--iterations", 1, *options)
    return case


def counted_traffic(setup: Setup) -> Iterator[Row]:
    """The bytes and the rate of 8 replicas, beside a disk's count, a server's and a known link."""
    need("minio")
    models = {"MiniLM": _download(setup.folder / "hub"), "DCP": _train(setup.folder / "dcp")}
    with slow_disk(setup.folder, 400) as disk:
        for name, folder in models.items():
            shutil.copytree(folder, disk.path / name)
        output_of("mount", "-o", "remount,ro", disk.path)
        for name, way in (("MiniLM", "mmap"), ("MiniLM", "share"), ("DCP", "read")):
            before = disk.read_bytes()
            [load] = _once(disk.path / name, way, "--ranks", 8)["loads"]
            work = f"{name}, {way}, on a read-only mount, bytes"
            yield Row(work, "the disk", load["read_bytes"], disk.read_bytes() - before, **_CLOSE)
    with servers.s3("/dev/shm") as server:
        for name, folder in models.items():
            upload(folder, server.child(name))
            with read_only_and_counted(server) as proxy:
                case = _once(
                    server.child(name).place, "read", "--ranks", 8, *servers.reach(proxy.target)
                )
            read_bytes = case["loads"][0]["read_bytes"]
            yield Row(
                f"{name} on MinIO, bytes", "the server", read_bytes, proxy.sent_bytes, **_CLOSE
            )
        for way, mb_s in (("read", 3 * _LINK_MB_S), ("share", _LINK_MB_S // 2)):
            with behind_link(server, rate=mb_s * 1e6) as far:
                case = _once(server.child("MiniLM").place, way, "--ranks", 8, *servers.reach(far))
            read_mb_s = case["summary"]["read_mb_s"]
            yield Row(f"MiniLM, {way}, MB/s", "the link", read_mb_s, mb_s, least=0.97, most=1.03)


def on_two_hosts(setup: Setup) -> Iterator[Row]:
    """`share` on 8 ranks of two hosts, each of which has a page cache of its own."""
    model, result = _download(setup.folder / "hub"), setup.folder / "result.json"
    with two_hosts(setup.folder) as hosts, ThreadPoolExecutor(2) as pool:
        for host in hosts:
            shutil.copy(model / "model.safetensors", host.own)

        def start(number: int) -> str:
            job = (
                "--nnodes=2",
                "--nproc-per-node=4",
                "--master-addr=alpha",
                f"--node-rank={number}",
            )
            words = ("restore", setup.folder / "local", "--safetensors-load", "share", "-o", result)
            launcher = (
                *hosts[number].under(Path.cwd()),
                sys.executable,
                "-m",
                "torch.distributed.run",
            )
            return output_of(*launcher, *job, "-m", "ckptbench", *words)

        list(pool.map(start, range(2)))
    [case] = json.loads(result.read_text())["cases"]
    most_bytes = max(load["read_bytes"] for load in case["loads"])
    yield Row(
        "share on two hosts, bytes", "the model", most_bytes, case["payload_bytes"], most=1.05
    )


def bare_scripts(setup: Setup) -> Iterator[Row]:
    """Each way on two ranks and a disk of 200 MB/s, beside a script that does the same."""
    script = Path(__file__).with_name("barereplica.py")
    with slow_disk(setup.folder, 200) as disk:
        model = _download(disk.path / "hub")
        output_of("sync", "--file-system", model)

        def ours(way: str) -> Figures:
            return {"s": _once(model, way, "--ranks", 2)["loads"][0]["load_s"]}

        def bare(way: str) -> Figures:
            return {
                "s": float(output_of(*TWO_RANKS, script, model / "model.safetensors", way, env=ENV))
            }

        for way in _WAYS:
            medians = setup.in_turns({OURS: partial(ours, way), "a script": partial(bare, way)})
            yield medians.row(way, "s", ["a script"], least=0.9, most=1.1)


def where_mapping_crawls(setup: Setup) -> Iterator[Row]:
    """A mount with 1 ms for each request and 32 KiB of read-ahead: does each run name one way?"""
    with delayed_mount(setup.folder, 0.001, 32 * 1024) as mount:
        _download(setup.folder / "below/hub")
        runs = [
            {
                case["config"]["safetensors_load"]: case["summary"]["load_s"]["median"]
                for case in cases
            }
            for cases in (_restore(mount / "hub", "--ranks", 2) for _ in range(setup.rounds))
        ]
    usual_s = {way: statistics.median(run[way] for run in runs) for way in _WAYS}
    fastest = min(usual_s, key=usual_s.__getitem__)
    named = sum(min(run, key=run.__getitem__) == fastest for run in runs)
    yield Row(f"runs that name {fastest}", "all runs", named, len(runs), least=1)
    for way in (way for way in _WAYS if way != fastest):
        yield Row(f"{way}, s", fastest, usual_s[way], usual_s[fastest])
