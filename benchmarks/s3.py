"""S3, on MinIO over loopback: ckptbench beside other clients."""

import os
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks import s3_peers as peers
from benchmarks.harness import ONE_SAVE, OURS, RATES, Figures, Row, Setup, need, rates
from ckptbench.planning.targets import Target
from ckptbench.units import GIB, KIB, MIB
from tests.support import servers
from tests.support.link import behind_link


def large_object(setup: Setup) -> Iterator[Row]:
    """One 1 GiB object, beside boto3's default transfers, s5cmd and tuned obstore."""
    need("minio", "s5cmd")
    data = os.urandom(GIB)

    def turn(client: Callable[[Target], Figures]) -> Figures:
        """In memory, or the disk would limit all alike. A new server has no deleted objects."""
        with servers.s3("/dev/shm") as target:
            return client(target)

    clients = {
        OURS: lambda target: rates(*servers.flags(target), "--workload", "gb", *ONE_SAVE),
        "boto3 defaults": partial(peers.boto3_defaults, data=data),
        "s5cmd": partial(peers.s5cmd, data=data, connections=16, part_mib=32),
        "obstore": partial(peers.obstore_parts, data=data),
    }
    medians = setup.in_turns({name: partial(turn, client) for name, client in clients.items()})
    for figure in RATES:
        for name, least in (("boto3 defaults", 2), ("s5cmd", 1.2), ("obstore", 0.9)):
            yield medians.row("1 GiB, S3", figure, [name], least=least)
    yield medians.row("1 GiB, S3", "CPU s/GiB", ["boto3 defaults"], most=0.3)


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
    """1,000 objects of 4 KiB, beside a bare boto3 thread pool, and obstore."""
    need("minio")
    objects = {f"peer/{number}": os.urandom(4 * KIB) for number in range(1000)}
    with servers.s3() as target:
        medians = setup.in_turns(
            {
                OURS: partial(rates, *servers.flags(target), "--workload", "kb", *ONE_SAVE),
                "boto3 pool": partial(peers.boto3_pool, target, objects),
                "obstore": partial(peers.obstore_pool, target, objects),
            }
        )
    for figure in RATES:
        yield medians.row("`kb`, S3", figure, ["boto3 pool"], least=0.95)
        yield medians.row("`kb`, S3", figure, ["obstore"])
