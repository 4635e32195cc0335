"""S3, on MinIO over loopback: the default client beside others."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial

from msgspec import structs

from benchmarks import s3_peers as peers
from benchmarks.harness import (
    ONE_SAVE,
    OURS,
    RATES,
    Figures,
    Row,
    Setup,
    median_rates,
    need,
    rates,
    run_case,
)
from benchmarks.warmmemory import IN_MEMORY, bytes_with_a_search, with_warm_memory
from ckptbench.planning.targets import Target
from ckptbench.units import GIB, KIB, MIB
from tests.support import servers
from tests.support.link import behind_link
from tests.support.tls import s3_over_https

Client = Callable[[Target], Figures]
_SERVERS = {"HTTP": servers.s3, "HTTPS": s3_over_https}
_CPU = ("save CPU s/GiB", "load CPU s/GiB")
_COPIES_OF_A_PEER = 5
"""It saves twice, and a peer that moves files also has its source and its download in memory."""
SIZES = {"gb": [GIB], "mb": [4 * MIB] * 64, "kb": [4 * KIB] * 1000}
"""Those of the files of each workload."""


def objects_of(workload: str) -> peers.Objects:
    return {f"file-{number:05}": os.urandom(size) for number, size in enumerate(SIZES[workload])}


def _peers(workload: str) -> dict[str, Callable[..., Figures]]:
    if workload == "kb":
        return {
            "obstore, 16 threads": partial(peers.obstore_threads, threads=16),
            "obstore, 16 tasks": partial(peers.obstore_tasks, tasks=16),
            "obstore, 64 tasks": partial(peers.obstore_tasks, tasks=64),
            "AWS's CRT": partial(peers.crt, part_mib=8),
            "s5cmd": partial(peers.s5cmd, connections=32),
        }
    return {
        "obstore, 4 threads": partial(peers.obstore_threads, threads=4),
        "obstore, 16 threads": partial(peers.obstore_threads, threads=16),
        "AWS's CRT": partial(peers.crt, part_mib=32),
        "s5cmd": partial(peers.s5cmd, connections=16),
    }


def on_a_new_server(scheme: str, size_bytes: int, client: Client) -> Figures:
    """In memory, or the disk would limit all alike. The size is of all that the client writes.

    MinIO keeps deleted objects for minutes, so no save reuses the memory of an earlier one.
    """
    with _SERVERS[scheme](IN_MEMORY) as target:
        return with_warm_memory(partial(client, target), size_bytes)


def _after_a_pause(peer: Callable[..., Figures], objects: peers.Objects, target: Target) -> Figures:
    time.sleep(1)  # The new server settles, as it does during our start.
    return peer(target, objects)


def _ours(workload: str, target: Target) -> Figures:
    return median_rates(*servers.flags(target), "--workload", workload)


def _warmed_up(peer: Callable[..., Figures], objects: peers.Objects, target: Target) -> Figures:
    peer(target, objects)
    return peer(target, objects)


def _beside_the_best(setup: Setup, workload: str) -> Iterator[Row]:
    """Every client has one untimed round first."""
    need("minio", "s5cmd")
    objects, size_bytes = objects_of(workload), sum(SIZES[workload])
    others = {name: partial(_warmed_up, peer, objects) for name, peer in _peers(workload).items()}
    for scheme in _SERVERS:
        ours = partial(
            on_a_new_server, scheme, bytes_with_a_search(size_bytes), partial(_ours, workload)
        )
        turn = partial(on_a_new_server, scheme, _COPIES_OF_A_PEER * size_bytes)
        finalists = setup.finalists({name: partial(turn, peer) for name, peer in others.items()})
        medians = setup.in_turns({OURS: ours, **finalists})
        least = 0.97 if workload == "kb" else 1
        for figure in RATES:
            yield medians.row(f"`{workload}`, {scheme}", figure, finalists, least=least)


def large_object(setup: Setup) -> Iterator[Row]:
    """One object of 1 GiB, over HTTP and HTTPS, beside the best of obstore, AWS's CRT and s5cmd."""
    return _beside_the_best(setup, "gb")


def medium_objects(setup: Setup) -> Iterator[Row]:
    """The same with the files of `mb`."""
    return _beside_the_best(setup, "mb")


def small_objects(setup: Setup) -> Iterator[Row]:
    """The same with 1,000 objects of 4 KiB."""
    return _beside_the_best(setup, "kb")


def cpu_time(setup: Setup) -> Iterator[Row]:
    """The CPU time of 1 GiB over HTTPS, beside curl's, and beside our own with 4 in flight."""
    need("minio", "curl")

    def ours(concurrency: int, target: Target) -> Figures:
        work = ("--workload", "gb", *ONE_SAVE, "--concurrency", concurrency)
        case = run_case(*servers.flags(target), *work)
        seconds = (case[samples][0]["ranks"][0]["cpu_s"] for samples in ("saves", "loads"))
        return dict(zip(_CPU, seconds, strict=True))

    clients = {
        OURS: partial(ours, 32),
        "4 in flight": partial(ours, 4),
        "curl": partial(_after_a_pause, peers.curl, objects_of("gb")),
    }
    medians = setup.in_turns(
        {n: partial(on_a_new_server, "HTTPS", 3 * GIB, c) for n, c in clients.items()}
    )
    for figure in _CPU:
        yield medians.row("1 GiB, HTTPS", figure, ["curl"], most=1.25)
        yield medians.row("1 GiB, HTTPS", figure, ["4 in flight"], most=1.15)


def distant_store(setup: Setup) -> Iterator[Row]:
    """256 MiB with 30 ms of delay and 10 MB/s for each connection, beside s5cmd."""
    need("minio", "s5cmd")
    data = os.urandom(256 * MIB)
    with servers.s3() as near, behind_link(near, connection_rate=10e6, delay_s=0.03) as target:
        work = ("--workload", "gb", "--size-per-rank", len(data), *ONE_SAVE)
        tuned = {
            f"s5cmd {n} × {mib}M": partial(peers.s5cmd, target, {"large": data}, n, mib)
            for n, mib in ((32, 8), (64, 5))
        }
        medians = setup.in_turns({OURS: partial(rates, *servers.flags(target), *work), **tuned})
    yield from (medians.row("256 MiB, distant S3", figure, tuned, least=1) for figure in RATES)


def two_endpoints(setup: Setup) -> Iterator[Row]:
    """256 MiB through two endpoints of one store, each capped at 60 MB/s, beside one of them."""
    need("minio")
    work = ("--workload", "gb", "--size-per-rank", "256MiB", *ONE_SAVE)
    with (
        servers.s3("/dev/shm") as near,
        behind_link(near, rate=60e6) as first,
        behind_link(near, rate=60e6) as second,
    ):
        urls = f"{first.endpoint_url},{second.endpoint_url}"
        both = servers.with_options(structs.replace(near, endpoint_url=None), endpoint_urls=urls)
        places = {OURS: both, "one of them": first}
        medians = setup.in_turns(
            {name: partial(rates, *servers.flags(place), *work) for name, place in places.items()}
        )
    yield from (medians.row("two endpoints", rate, ["one of them"], least=1.8) for rate in RATES)
