"""What the vendors quote for each store: its rates and its price."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptbench.commands.advise.cluster import ByStore, Cluster
from ckptbench.errors import UsageError, unknown_name


class Quote(NamedTuple):
    write_limit: float | None = None
    read_limit: float | None = None
    """In bytes a second."""
    price: float | None = None
    """Of a month."""


def quotes(cluster: Cluster, stores: Sequence[str]) -> dict[str, Quote]:
    both = _by_store("store-limit", cluster.store_limit, stores, "40GB/s")
    writes = both | _by_store("write-limit", cluster.write_limit, stores, "40GB/s")
    reads = both | _by_store("read-limit", cluster.read_limit, stores, "40GB/s")
    prices = _by_store("store-price", cluster.store_price, stores, "12000")
    if prices and not cluster.gpu_price:
        raise UsageError("--store-price needs --gpu-price, to weigh a store against GPU time")
    if prices and (unpriced := [store for store in stores if store not in prices]):
        raise UsageError(f"--store-price is missing for {unpriced[0]}; give 0 if it costs nothing")
    return {
        store: Quote(writes.get(store), reads.get(store), prices.get(store)) for store in stores
    }


def _by_store(option: str, given: ByStore, stores: Sequence[str], example: str) -> dict[str, float]:
    known = {store.lower(): store for store in stores}
    values = {}
    for name, value in given:
        if not name and len(known) > 1:
            raise UsageError(f"--{option} needs a store's name, such as {stores[0]}={example}")
        if name and name.lower() not in known:
            raise UsageError(f"--{option}: {unknown_name('store', name, known.values())}")
        values[known.get(name.lower(), stores[0])] = value
    return values
