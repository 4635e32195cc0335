"""The default client of object stores, beside release 2.0's, which had its own HTTP and TLS."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from msgspec import structs

from benchmarks.closing import behind_nginx, nginx_serving
from benchmarks.harness import ONE_SAVE, OURS, RATES, Figures, Row, Setup, need, output_of, rates
from benchmarks.s3 import SIZES, on_a_new_server
from ckptbench.planning.targets import Target
from ckptbench.units import MIB
from tests.support import servers
from tests.support.command import ROOT
from tests.support.link import behind_link

RELEASE, _COMMIT = "release 2.0", "e51dd10"
_CAPPED = ("--workload", "gb", "--size-per-rank", "256MiB")
_DOWNLOAD = """
import contextlib, json, sys, time
from ckptbench.planning.targets import Target
from ckptbench.transfer.extents import Extent, PlainMemory
from tests.support.servers import store_at
url, authority, size, turns = sys.argv[1:]
if turns == "no":
    import ckptbench.backends.lean.handle as handle
    handle._RECEIVERS = dict.fromkeys(handle._RECEIVERS, contextlib.nullcontext())
options = {"ca_bundle": authority}
target = Target(name="", backend="gcs", place="gs://b", endpoint_url=url, options=options)
memory = PlainMemory(memoryview(bytearray(b"1") * int(size)))
with store_at(target, backend="gcs", client="lean", concurrency=32, part_size_bytes=2**23) as store:
    store.connect()
    start_s, start_cpu_s = time.monotonic(), time.process_time()
    for _ in range(4):
        store.read([Extent("object", memory, 0, int(size))])
    seconds, cpu_s = time.monotonic() - start_s, time.process_time() - start_cpu_s
print(json.dumps({"MB/s": 4e-6 * int(size) / seconds, "MB a CPU second": 4e-6 * int(size) / cpu_s}))
"""


def sources(setup: Setup) -> dict[str, Path]:
    archive = subprocess.check_output(["git", "archive", _COMMIT], cwd=ROOT)
    (folder := setup.folder / "release").mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "ckptbench"], check=True)
    return {OURS: ROOT, RELEASE: folder}


def _rates(source: Path, work: tuple[object, ...], target: Target) -> Figures:
    return rates(*servers.flags(target), *work, *ONE_SAVE, cwd=source)


def _rows(setup: Setup, name: str, turns: dict[str, Callable[[], Figures]]) -> Iterator[Row]:
    medians = setup.in_turns(turns)
    return (medians.row(name, figure, [RELEASE], least=0.95) for figure in RATES)


def near_store(setup: Setup) -> Iterator[Row]:
    """`gb`, `mb` and `kb` on MinIO in memory, over HTTP and HTTPS, beside release 2.0."""
    need("minio")
    trees = sources(setup)
    for workload, sizes in SIZES.items():
        for scheme in ("HTTP", "HTTPS"):
            turn = partial(on_a_new_server, scheme, sum(sizes))
            work = ("--workload", workload)
            turns = {n: partial(turn, partial(_rates, each, work)) for n, each in trees.items()}
            yield from _rows(setup, f"`{workload}`, {scheme}", turns)


@contextmanager
def _distant() -> Iterator[Target]:
    with (
        servers.s3("/dev/shm") as near,
        behind_link(near, connection_rate=10e6, delay_s=0.03) as far,
    ):
        yield far


@contextmanager
def _two_endpoints() -> Iterator[Target]:
    with (
        servers.s3("/dev/shm") as near,
        behind_link(near, rate=60e6) as first,
        behind_link(near, rate=60e6) as second,
    ):
        urls = f"{first.endpoint_url},{second.endpoint_url}"
        yield servers.with_options(structs.replace(near, endpoint_url=None), endpoint_urls=urls)


@contextmanager
def _closing() -> Iterator[Target]:
    with servers.s3("/dev/shm") as store, behind_nginx(store, "keepalive_requests 20;") as front:
        yield front


def other_stores(setup: Setup) -> Iterator[Row]:
    """A distant store, two endpoints, closing connections and GCS, beside release 2.0."""
    need("minio")
    trees = sources(setup)
    (few := setup.folder / "few.toml").write_text('[[files]]\ncount = 200\nsize = "4KiB"\n')

    def turn(
        source: Path, store: Callable[[], AbstractContextManager[Target]], *work: object
    ) -> Figures:
        with store() as target:
            return _rates(source, work, target)

    for name, *case in (
        ("256 MiB, distant", _distant, *_CAPPED),
        ("two endpoints", _two_endpoints, *_CAPPED),
        ("closing connections", _closing, "--workload", "kb"),
        ("200 small files, GCS", servers.gcs, "--workload", few),
        ("`mb`, GCS", servers.gcs, "--workload", "mb"),
    ):
        yield from _rows(setup, name, {n: partial(turn, each, *case) for n, each in trees.items()})


def download_cap(setup: Setup) -> Iterator[Row]:
    """One process's downloads from nginx in memory, with and without turns, beside release 2.0."""
    trees, size_bytes = sources(setup), 512 * MIB

    def download(source: Path, *words: object) -> Figures:
        return dict(json.loads(output_of(sys.executable, "-c", _DOWNLOAD, *words, cwd=source)))

    with nginx_serving(os.urandom(MIB) * (size_bytes // MIB)) as (urls, authority):
        for url in urls:
            turns = {
                name: partial(download, source, url, authority, size_bytes, "yes")
                for name, source in trees.items()
            }
            turns["no turns"] = partial(download, ROOT, url, authority, size_bytes, "no")
            medians = setup.in_turns(turns)
            for figure in ("MB/s", "MB a CPU second"):
                for peer in (RELEASE, "no turns"):
                    yield medians.row(url.partition(":")[0].upper(), figure, [peer])
