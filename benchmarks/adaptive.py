"""`native` with default options, compared with its own fixed settings and with others' defaults."""

import io
import os
from collections.abc import Iterator
from functools import partial

import boto3
from botocore.config import Config

from benchmarks import s3_peers as peers
from benchmarks.harness import (
    OURS,
    RATES,
    WARMED_UP,
    Figures,
    Row,
    Setup,
    median_rates,
    need,
    rates,
    round_trip,
)
from benchmarks.s3 import on_a_new_server
from benchmarks.warmmemory import bytes_with_a_search
from ckptbench.planning.targets import Target
from ckptbench.units import MIB
from tests.support import servers
from tests.support.link import behind_link

_LINKS = {
    "near": ({}, ((8, 32), (32, 8))),
    "30 ms away": ({"delay_s": 0.03, "connection_rate": 10e6}, ((32, 8), (64, 5))),
    "2 MB/s a connection": ({"rate": 200e6, "connection_rate": 2e6}, ((64, 5), (128, 5))),
}
"""Each link, with the concurrency and the MiB of a part that are likeliest to be its best."""
_SIZE_BYTES = 256 * MIB
_WORK = ("--workload", "gb", "--size-per-rank", _SIZE_BYTES)


def ours(target: Target, *options: object) -> Figures:
    return rates(*servers.flags(target), *_WORK, *WARMED_UP, *options)


def beside_fixed_settings(setup: Setup) -> Iterator[Row]:
    """256 MiB on three links, with default options and with the best fixed settings."""
    need("minio")

    def turn(shape: dict[str, float], *options: object) -> Figures:
        def client(near: Target) -> Figures:
            if not shape:
                return median_rates(*servers.flags(near), *_WORK, *options)
            with behind_link(near, **shape) as far:
                return ours(far, *options)

        return on_a_new_server("HTTP", bytes_with_a_search(_SIZE_BYTES), client)

    for name, (shape, settings) in _LINKS.items():
        fixed = {
            f"{n} × {mib} MiB": partial(turn, shape, "--concurrency", n, "--part-size", mib * MIB)
            for n, mib in settings
        }
        medians = setup.in_turns({OURS: partial(turn, shape), **fixed})
        yield from (medians.row(name, figure, fixed, least=0.9) for figure in RATES)


def _boto3(target: Target, objects: peers.Objects) -> Figures:
    keys = {f"aws_{name}": target.options[name] for name in ("access_key_id", "secret_access_key")}
    config = Config(region_name="us-east-1")
    client = boto3.client("s3", endpoint_url=target.endpoint_url, config=config, **keys)
    [(key, data)], back = objects.items(), io.BytesIO()
    place = target.bucket_and_prefix()[0], f"{peers.FOLDER}/{key}"
    # Left to itself, boto3 may pick its CRT client, which ignores the endpoint.
    how = {"Config": boto3.s3.transfer.TransferConfig(preferred_transfer_client="classic")}
    figures = round_trip(
        len(data),
        lambda: client.upload_fileobj(io.BytesIO(data), *place, **how),
        lambda: client.download_fileobj(*place, back, **how),
    )
    return peers.checked(target, figures, back.getvalue() == data)


def beside_defaults(setup: Setup) -> Iterator[Row]:
    """256 MiB, 30 ms away and at 4 MB/s a connection, compared with other clients' defaults."""
    need("minio", "s5cmd")
    objects = {"large": os.urandom(_SIZE_BYTES)}
    with servers.s3() as near, behind_link(near, connection_rate=4e6, delay_s=0.03) as far:
        others = {
            "boto3": partial(_boto3, far, objects),
            "AWS's CRT": partial(peers.crt, far, objects, 8),
            "s5cmd": partial(peers.s5cmd, far, objects, 5, 50),
            "obstore": partial(peers.obstore_defaults, far, objects),
        }
        medians = setup.in_turns({OURS: partial(ours, far), **others})
    for peer in others:
        yield from (medians.row("256 MiB, capped", figure, [peer], least=2) for figure in RATES)
