"""Request latencies as histograms that merge across ranks. Buckets are 1% wide."""

import math
from collections.abc import Iterable, Mapping

from ckptbench.analysis.schema import Requests
from ckptbench.units import KIB, MIB

SIZE_CLASSES = ("none", "0-64KiB", "64KiB-1MiB", "1MiB-8MiB", "8MiB+")
WRITE_OPS, READ_OPS = ("write", "put"), ("read", "get")
"""The requests that move payload, on a file system and on an object store."""

_FLOOR_S = 1e-6
_LOG_GROWTH = math.log(1.01)


def size_class(size_bytes: int) -> str:
    index = (size_bytes > 0) + (size_bytes >= 64 * KIB) + (size_bytes >= MIB)
    return SIZE_CLASSES[index + (size_bytes >= 8 * MIB)]


def bucket_of(seconds: float) -> int:
    return round(math.log(max(seconds, _FLOOR_S) / _FLOOR_S) / _LOG_GROWTH)


def seconds_of(bucket: int) -> float:
    return _FLOOR_S * math.exp(bucket * _LOG_GROWTH)


def percentile(buckets: Mapping[int, int], share: float) -> float:
    """Find the smallest latency that at least `share` of the requests stayed within."""
    left = math.ceil(share * sum(buckets.values()) - 1e-9)
    for bucket in sorted(buckets):
        left -= buckets[bucket]
        if left <= 0:
            return seconds_of(bucket)
    return 0.0


def merge(histograms: Iterable[Requests]) -> list[Requests]:
    merged: dict[tuple[str, str, str], Requests] = {}
    for part in histograms:
        total = merged.setdefault(
            (part.phase, part.op, part.size_class),
            Requests(phase=part.phase, op=part.op, size_class=part.size_class),
        )
        total.count += part.count
        total.size_bytes += part.size_bytes
        total.retries += part.retries
        for bucket, count in part.buckets.items():
            total.buckets[bucket] = total.buckets.get(bucket, 0) + count
    order = {name: index for index, name in enumerate(SIZE_CLASSES)}
    return sorted(
        merged.values(), key=lambda r: (r.phase != "save", r.op, order.get(r.size_class, 0))
    )
