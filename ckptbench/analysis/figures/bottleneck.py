"""Tell when the ranks' CPUs, and not the storage, limited a case."""

import statistics
from collections.abc import Iterator, Sequence

from ckptbench.analysis.schema import Case, RankSample
from ckptbench.specs.stores import clients_of
from ckptbench.units import MIB

_BUSY = 0.8
_LEAST_OWN = 0.1
"""Ranks that take less of the cores cannot be what slows a server."""
NEAR_CEILING = 0.5
# A shorter sample is mostly barriers, and says nothing of any limit.
_SHORTEST_S = 0.02


def limits(case: Case) -> Iterator[tuple[str, str]]:
    """Yield each phase that the client limited, with the evidence and what to change."""
    phases: dict[str, list[Sequence[RankSample]]] = {
        "save": [save.ranks for save in case.measured_saves if save.ranks],
        "load": [load.ranks for load in case.verified_loads if load.ranks],
    }
    for phase, samples in phases.items():
        long = [parts for parts in samples if any(part.done_s > _SHORTEST_S for part in parts)]
        share = getattr(case.ceiling, f"{phase}_share", None)
        if 2 * len(long) > len(samples) and (cause := _cpu_limit(case, long)):
            yield phase, cause + _lighter_client(case)
        elif share and share > NEAR_CEILING:
            yield phase, "ckptbench with no storage is under twice as fast; use larger checkpoints"


def _cpu_limit(case: Case, samples: Sequence[Sequence[RankSample]]) -> str | None:
    is_busy = statistics.median(share_of_cores(case, parts) for parts in samples) > _BUSY
    share = statistics.median(data_share(case, parts) for parts in samples)
    if share > (_BUSY / 2 if is_busy else _BUSY):
        return f"the streamed data took {share:.0%} of the cores' time; use more hosts or cores"
    if is_busy:
        return "the ranks used all their cores; use more hosts, or give each rank more cores"
    if _competes_with_the_server(case, samples):
        return "the ranks and the storage server shared all cores; run them on separate hosts"
    slowest = [max(parts, key=lambda part: part.done_s) for parts in samples]
    if statistics.median(part.cpu_s / part.done_s for part in slowest) < _BUSY:
        return None
    if not case.config.engine_spec.is_ceiling:
        return "the engine kept a core busy"
    if slowest[0].payload_bytes < MIB * slowest[0].requests:
        return "small requests kept a rank's interpreter busy; use more --ranks"
    if case.config.client_spec.decrypts_in_python and "https:" in (case.storage.endpoint or ""):
        return "TLS kept a rank's interpreter busy; use more --ranks"
    return None  # Other large requests run outside the GIL, so one busy core is no limit.


def _competes_with_the_server(case: Case, samples: Sequence[Sequence[RankSample]]) -> bool:
    idle = [parts[0].idle_cores for parts in samples if parts[0].idle_cores is not None]
    if not (idle and case.ranks):
        return False
    own_share = statistics.median(share_of_cores(case, parts) for parts in samples)
    return statistics.median(idle) < (1 - _BUSY) * case.ranks[0].cpus and own_share > _LEAST_OWN


def _lighter_client(case: Case) -> str:
    config = case.config
    lighter = [client.name for client in clients_of(config.store_kind) if client.is_light]
    if not lighter or config.client_spec.is_light or not config.engine_spec.is_ceiling:
        return ""
    return f"; --client {lighter[0]} takes less CPU for each request"


def data_share(case: Case, parts: Sequence[RankSample]) -> float:
    """Work out how much of the cores that could do so went to making or checking streamed data."""
    threads = (
        p.data_s / max(p.done_s, 1e-9) / max(min(case.config.concurrency, p.requests), 1)
        for p in parts
    )
    return min(max(share_of_cores(case, parts, "data_s"), *threads), 1.0)


def share_of_cores(case: Case, parts: Sequence[RankSample], field: str = "cpu_s") -> float:
    """Work out how busy the busiest set of cores was that some ranks share."""
    pool_of = {
        info.rank: (info.host, info.first_cpu, info.cpus) for info in case.ranks if info.cpus
    }
    pools: dict[tuple[str, int, float], list[RankSample]] = {}
    for part in parts:
        if part.rank in pool_of:
            pools.setdefault(pool_of[part.rank], []).append(part)
    seconds = max(1e-9, *(part.done_s for part in parts))
    shares = (
        sum(getattr(p, field) for p in own) / cpus / seconds for (_, _, cpus), own in pools.items()
    )
    return max(shares, default=0.0)
