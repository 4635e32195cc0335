"""Add up what each of a store's addresses served, and find a slow one."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckptbench.analysis.schema import Case, EndpointUse
from ckptbench.units import MB

# AWS's DNS gives new addresses all the time, so only the busiest are kept.
_MOST_KEPT = 1024
_SLOW_FROM, _LEAST_REQUESTS = 1.5, 4


class EndpointRate(NamedTuple):
    phase: str
    endpoint: str
    requests: int
    share: float
    """Of the phase's bytes."""
    request_mb_s: float | None
    """The rate of one request, in the size class that carried most of the phase's bytes."""
    compared: int
    """The number of those requests."""


def merge(uses: Iterable[EndpointUse]) -> list[EndpointUse]:
    merged: dict[tuple[str, str, str], EndpointUse] = {}
    for use in uses:
        total = merged.setdefault(
            (use.phase, use.endpoint, use.size_class),
            EndpointUse(phase=use.phase, endpoint=use.endpoint, size_class=use.size_class),
        )
        total.count += use.count
        total.size_bytes += use.size_bytes
        total.busy_s += use.busy_s
    return sorted(merged.values(), key=lambda use: -use.size_bytes)[:_MOST_KEPT]


def endpoint_rates(case: Case, phase: str) -> list[EndpointRate]:
    """List the endpoints of a phase that had several, the slowest first."""
    by_class: Counter[str] = Counter()
    by_endpoint: dict[str, list[EndpointUse]] = {}
    for use in case.endpoints:
        if use.phase == phase and use.size_bytes and use.busy_s:
            by_class[use.size_class] += use.size_bytes
            by_endpoint.setdefault(use.endpoint, []).append(use)
    if len(by_endpoint) < 2:
        return []
    [(main_class, _)], rates = by_class.most_common(1), []
    for endpoint, uses in by_endpoint.items():
        main = next((use for use in uses if use.size_class == main_class), None)
        rates.append(
            EndpointRate(
                phase,
                endpoint,
                requests=sum(use.count for use in uses),
                share=sum(use.size_bytes for use in uses) / by_class.total(),
                request_mb_s=main.size_bytes / main.busy_s / MB if main else None,
                compared=main.count if main else 0,
            )
        )
    return sorted(rates, key=lambda rate: rate.request_mb_s or float("inf"))


def slow_endpoints(case: Case) -> Iterator[tuple[EndpointRate, float]]:
    """Yield each endpoint that lags, with how many times longer its requests take than others'."""
    for phase in ("save", "load"):
        rates = [r for r in endpoint_rates(case, phase) if r.compared >= _LEAST_REQUESTS]
        if len(rates) < 2:
            continue
        for rate in rates:
            others = statistics.median(r.request_mb_s or 0 for r in rates if r is not rate)
            if rate.request_mb_s and others > _SLOW_FROM * rate.request_mb_s:
                yield rate, others / rate.request_mb_s
