"""The default client of object stores, beside release 2.0's, which had its own HTTP and TLS."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from msgspec import structs

from benchmarks.closing import behind_nginx
from benchmarks.harness import ONE_SAVE, OURS, RATES, Figures, Row, Setup, need, rates
from benchmarks.s3 import SIZES, on_a_new_server
from ckptbench.planning.targets import Target
from tests.support import servers
from tests.support.command import ROOT
from tests.support.link import behind_link

RELEASE, _COMMIT = "release 2.0", "e51dd10"
_CAPPED = ("--workload", "gb", "--size-per-rank", "256MiB")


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
