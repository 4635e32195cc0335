"""Measure a store briefly with one request at a time, which may rank it otherwise than many do."""

import random
import statistics
import time
from dataclasses import replace

from ckptbench.analysis.schema import OneStream
from ckptbench.errors import DataError
from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target
from ckptbench.transfer.coordinator_store import unless_stalled
from ckptbench.transfer.extents import Extent, PlainMemory
from ckptbench.transfer.store import OpenStore, open_store
from ckptbench.units import MB, MIB

_KEY = ".trial-stream"
_LEAST_BYTES, _MOST_BYTES, _PART_BYTES = 2 * MIB, 128 * MIB, 32 * MIB
_LEAST_S, _ENOUGH_S = 0.3, 3.0
_SAMPLES = 5
_JITTER_S = 0.01


def one_stream(config: Config, location: Target, payload_bytes: int) -> OneStream | None:
    """Write and read one file, which grows until that takes long enough to time."""
    trial = replace(config, client=None, concurrency=1, part_size_bytes=_PART_BYTES, direct=False)
    most_bytes = min(max(payload_bytes, _LEAST_BYTES), _MOST_BYTES)
    with open_store(location, trial) as store:
        return unless_stalled(store, lambda: _rates(store, most_bytes))


def _rates(store: OpenStore, most_bytes: int) -> OneStream:
    store.connect()
    size_bytes = _LEAST_BYTES
    times_s = [_round_trip_s(store, size_bytes)]
    while (
        min(times_s[0]) < _LEAST_S and sum(times_s[0]) < _ENOUGH_S / 4 and size_bytes < most_bytes
    ):
        size_bytes = min(4 * size_bytes, most_bytes)
        times_s = [_round_trip_s(store, size_bytes)]
    while len(times_s) < _SAMPLES and sum(map(sum, times_s)) < _ENOUGH_S:
        times_s.append(_round_trip_s(store, size_bytes))
    saves_s, loads_s = zip(*times_s, strict=True)
    return OneStream(
        save_mb_s=size_bytes / statistics.median(saves_s) / MB,
        load_mb_s=size_bytes / statistics.median(loads_s) / MB,
        save_spread=(max(saves_s) + _JITTER_S) / min(saves_s),
        load_spread=(max(loads_s) + _JITTER_S) / min(loads_s),
    )


def _round_trip_s(store: OpenStore, size_bytes: int) -> tuple[float, float]:
    sent, received = bytearray(random.randbytes(size_bytes)), bytearray(b"\1" * size_bytes)
    try:
        start_s = time.monotonic()
        store.write([Extent(_KEY, PlainMemory(memoryview(sent)), 0, size_bytes)])
        save_s = time.monotonic() - start_s
        store.evict([_KEY])
        start_s = time.monotonic()
        store.read([Extent(_KEY, PlainMemory(memoryview(received)), 0, size_bytes)])
        load_s = time.monotonic() - start_s
    finally:
        store.delete([_KEY])
    if received != sent:
        raise DataError(f"{store.backend.url(_KEY)} came back other than it was written")
    return save_s, load_s
