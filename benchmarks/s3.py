"""S3, on MinIO over loopback: ckptbench beside other clients."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial

import psutil
from msgspec import structs

from benchmarks import s3_peers as peers
from benchmarks.harness import ONE_SAVE, OURS, RATES, Figures, Row, Setup, need, rates
from benchmarks.warmmemory import with_warm_memory
from ckptbench.planning.targets import Target
from ckptbench.units import GIB, KIB, MIB
from tests.support import servers
from tests.support.link import behind_link

_KB = ("--workload", "kb", *ONE_SAVE)


def large_object(setup: Setup) -> Iterator[Row]:
    """One 1 GiB object with each client, beside boto3's defaults, s5cmd, obstore and AWS's CRT."""
    need("minio", "s5cmd")
    data = os.urandom(GIB)

    def turn(client: Callable[[Target], Figures]) -> Figures:
        """In memory, or the disk would limit all alike. A new server has no deleted objects."""
        with servers.s3("/dev/shm") as target:
            return with_warm_memory(partial(client, target), 3 * GIB // 2, _loopback_bytes)

    def ours(client: str, target: Target) -> Figures:
        return rates(*servers.flags(target), "--workload", "gb", *ONE_SAVE, "--client", client)

    def peer(client: Callable[..., Figures], **settings: int) -> Callable[[Target], Figures]:
        def after_a_pause(target: Target) -> Figures:
            time.sleep(2)  # The new server settles, as it does during our start.
            return client(target, data, **settings)

        return after_a_pause

    own = {name: partial(ours, name) for name in ("boto3", "obstore", "s3torchconnector")}
    tuned = {
        "s5cmd": peer(peers.s5cmd, connections=16, part_mib=32),
        "obstore alone": peer(peers.obstore_parts),
        "AWS's CRT": peer(peers.crt),
    }
    clients = own | tuned | {"boto3 defaults": peer(peers.boto3_defaults)}
    medians = setup.in_turns({name: partial(turn, client) for name, client in clients.items()})
    for figure in RATES:
        for name, least in (("boto3 defaults", 2), ("s5cmd", 1.2), ("obstore alone", 0.9)):
            yield medians.row("1 GiB, S3", figure, [name], "boto3", least=least)
        best = max(own, key=lambda name: medians.of(name, figure))
        yield medians.row(f"1 GiB, S3, our best client ({best})", figure, tuned, best, least=1)
    yield medians.row("1 GiB, S3", "CPU s/GiB", ["boto3 defaults"], "boto3", most=0.3)


def _loopback_bytes() -> int:
    return int(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)


def distant_store(setup: Setup) -> Iterator[Row]:
    """256 MiB with 30 ms of delay and 10 MB/s for each connection, beside s5cmd."""
    need("minio", "s5cmd")
    data = os.urandom(256 * MIB)
    with servers.s3() as near, behind_link(near, connection_rate=10e6, delay_s=0.03) as target:
        work = ("--workload", "gb", "--size-per-rank", len(data), *ONE_SAVE)
        tuned = {
            f"s5cmd {n} × {mib}M": partial(peers.s5cmd, target, data, n, mib)
            for n, mib in ((32, 8), (64, 5))
        }
        medians = setup.in_turns({OURS: partial(rates, *servers.flags(target), *work), **tuned})
    yield from (medians.row("256 MiB, distant S3", figure, tuned, least=1) for figure in RATES)


def small_objects(setup: Setup) -> Iterator[Row]:
    """1,000 objects of 4 KiB, beside a bare boto3 thread pool."""
    need("minio")
    with servers.s3("/dev/shm") as target:
        pool = {"boto3 pool": partial(peers.boto3_pool, target, _small_objects())}
        medians = setup.in_turns({OURS: partial(rates, *servers.flags(target), *_KB), **pool})
    yield from (medians.row("`kb`, S3", figure, pool, least=0.95) for figure in RATES)


def small_objects_with_obstore(setup: Setup) -> Iterator[Row]:
    """The same with `--client obstore`, beside obstore at its best, in three times the rounds."""
    need("minio")
    with servers.s3("/dev/shm") as target:
        ours = partial(rates, *servers.flags(target), *_KB, "--client", "obstore")
        alone = {
            f"obstore, {count} {name}": partial(drive, target, _small_objects(), count)
            for name, drive in (("threads", peers.obstore_pool), ("tasks", peers.obstore_tasks))
            for count in (16, 64)
        }
        # A turn lasts about a second, and two turns of one client differ by 20%.
        medians = setup.in_turns({OURS: ours, **alone}, 3 * setup.rounds)
    yield from (medians.row("`kb`, S3, obstore", figure, alone, least=0.9) for figure in RATES)


def _small_objects() -> dict[str, bytes]:
    """MinIO keeps an object in nested folders, so the peers' keys are as deep as ours."""
    return {f"peer/case/step/rank/small-{n:05}": os.urandom(4 * KIB) for n in range(1000)}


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
