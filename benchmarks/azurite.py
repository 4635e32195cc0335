"""Azure, on Azurite over loopback: the default client compared with Azure's SDK and obstore."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from azure.storage.blob import ContainerClient

from benchmarks import s3_peers as peers
from benchmarks.harness import OURS, RATES, WARMED_UP, Figures, Row, Setup, need, rates, round_trip
from benchmarks.s3 import SIZES, objects_of
from benchmarks.warmmemory import IN_MEMORY, bytes_with_a_search, with_warm_memory
from ckptbench.planning.targets import Target
from ckptbench.units import MIB
from tests.support import servers

_THREADS = 8


def _sdk(target: Target, objects: peers.Objects) -> Figures:
    sizes = dict.fromkeys(("max_block_size", "max_chunk_get_size"), 16 * MIB)
    bucket = target.bucket_and_prefix()[0]
    client = ContainerClient(target.endpoint_url, bucket, dict(target.options), **sizes)
    how, back = {"max_concurrency": _THREADS}, {}

    def put(key: str) -> None:
        client.upload_blob(f"{peers.FOLDER}/{key}", objects[key], overwrite=True, **how)

    def get(key: str) -> None:
        back[key] = client.download_blob(f"{peers.FOLDER}/{key}", **how).readall()

    with ThreadPoolExecutor(_THREADS) as pool:
        up, down = (lambda call=call: list(pool.map(call, objects)) for call in (put, get))
        figures = round_trip(sum(map(len, objects.values())), up, down)
    return peers.checked(target, figures, back == objects)


def beside_peers(setup: Setup) -> Iterator[Row]:
    """`gb` and `mb`. Every client has one untimed round first, on a new server in memory."""
    need("azurite-blob")

    def peer(client: Callable[..., Figures], objects: peers.Objects) -> Figures:
        def twice() -> Figures:
            client(target, objects)
            time.sleep(1)
            return client(target, objects)

        with servers.azure(IN_MEMORY) as target:
            return with_warm_memory(twice, 2 * sum(map(len, objects.values())))

    def ours(workload: str) -> Figures:
        with servers.azure(IN_MEMORY) as target:
            turn = partial(rates, *servers.flags(target), "--workload", workload, *WARMED_UP)
            return with_warm_memory(turn, bytes_with_a_search(sum(SIZES[workload])))

    for workload in ("gb", "mb"):
        objects = objects_of(workload)
        others = {
            "Azure's SDK": partial(peer, _sdk, objects),
            "obstore": partial(peer, partial(peers.obstore_threads, threads=_THREADS), objects),
        }
        medians = setup.in_turns({OURS: partial(ours, workload), **others})
        yield from (medians.row(f"`{workload}`", figure, others, least=1) for figure in RATES)
