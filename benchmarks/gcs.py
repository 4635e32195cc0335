"""GCS, on the emulator: ckptbench beside the client library's plain transfers."""

import io
import os
from collections.abc import Iterator
from functools import partial
from itertools import islice

from benchmarks.harness import ONE_SAVE, OURS, RATES, Figures, Row, Setup, rates, round_trip
from benchmarks.s3 import Client, objects_of
from benchmarks.s3_peers import obstore_threads
from ckptbench.planning.targets import Target
from ckptbench.units import MIB
from tests.support import servers
from tests.support.link import behind_link
from tests.support.proxy import proxied

_MOST_OBJECTS = 200


def capped_connections(setup: Setup) -> Iterator[Row]:
    """256 MiB, with 4 MB/s for each connection. Once, as the cap decides it."""
    data = os.urandom(256 * MIB)
    # The emulator serves one request at a time. The proxy takes bodies in parallel, as GCS does.
    with (
        servers.gcs() as near,
        proxied(near) as proxy,
        behind_link(proxy.target, connection_rate=4e6) as target,
    ):
        work = ("--workload", "gb", "--size-per-rank", len(data), *ONE_SAVE)
        contenders = {
            OURS: partial(rates, *servers.flags(target), *work),
            "the plain client": partial(_plain, target, data),
        }
        medians = setup.in_turns(contenders, 1)
    yield from (medians.row("256 MiB, GCS", name, ["the plain client"], least=3) for name in RATES)


def beside_obstore(setup: Setup) -> Iterator[Row]:
    """200 files of `kb`, and `mb`, compared with obstore."""
    # The emulator slows down with each object that it holds, so no client has a warm-up.
    (fewer := setup.folder / "kb.toml").write_text(
        f'[[files]]\ncount = {_MOST_OBJECTS}\nsize = "4KiB"\n'
    )
    for workload, given, least in (("kb", fewer, 0.97), ("mb", "mb", 1)):
        objects = dict(islice(objects_of(workload).items(), _MOST_OBJECTS))
        others = {
            f"obstore, {count} threads": partial(obstore_threads, objects=objects, threads=count)
            for count in (4, 16)
        }
        clients = {OURS: partial(_ours, given), **others}
        medians = setup.in_turns({n: partial(_on_a_new_emulator, c) for n, c in clients.items()})
        yield from (medians.row(f"`{workload}`, GCS", name, others, least=least) for name in RATES)


def _ours(workload: object, target: Target) -> Figures:
    return rates(*servers.flags(target), "--workload", workload, *ONE_SAVE)


def _on_a_new_emulator(client: Client) -> Figures:
    with servers.gcs() as target:
        return client(target)


def _plain(target: Target, data: bytes) -> Figures:
    with servers.store_at(target) as store:
        blob, into = store.backend.blob("peer"), io.BytesIO(bytearray(len(data)))
        figures = round_trip(
            len(data),
            lambda: blob.upload_from_file(io.BytesIO(data), size=len(data), checksum=None),
            lambda: blob.download_to_file(into, checksum=None),
        )
        blob.delete()
    assert into.getvalue() == data
    return figures
