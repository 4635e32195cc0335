"""The figures of a case, computed from its saves and loads. Warm-ups are left out."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ckptbench.analysis.figures.bottleneck import data_share
from ckptbench.analysis.figures.drop import find_drop
from ckptbench.analysis.figures.latency import percentile
from ckptbench.analysis.figures.metrics import METRICS
from ckptbench.analysis.figures.traffic import shares_the_cache
from ckptbench.analysis.schema import Case, HostSummary, Latency, Load, Save, Summary
from ckptbench.units import MB


def summarize(case: Case) -> Summary:
    saves, loads = case.measured_saves, case.verified_loads
    spreads: dict[str, Any] = {
        name: metric.spread(case)
        for name, metric in METRICS.items()
        if metric.phase and name in Summary.__struct_fields__
    }
    save_s, load_s = spreads["save_s"], spreads["load_s"]
    drop = None if case.job else find_drop(case)
    save_mb_s = rate_mb_s(case.payload_bytes, save_s.mean) if save_s else None
    counted = [load for load in loads if load.delivered_bytes]
    delivered_bytes = sum(load.delivered_bytes or 0 for load in counted)
    return Summary(
        **spreads,
        drop=drop,
        restart_s=median_or_none(METRICS["restart_s"].raw_samples(case)) if case.job else None,
        steady_save_mb_s=drop.after_mb_s if drop and saves else save_mb_s,
        make_share=_data_share(case, saves),
        check_share=_data_share(case, loads),
        read_amplification=median_or_none(
            load.read_bytes / load.needed_bytes
            for load in loads
            if load.read_bytes and load.needed_bytes
        ),
        save_mb_s=save_mb_s,
        load_mb_s=rate_mb_s(case.payload_bytes, load_s.mean) if load_s else None,
        read_mb_s=rate_mb_s(delivered_bytes, sum(load.load_s for load in counted)),
        read_times_payload=median_or_none(
            (load.delivered_bytes or 0) / max(case.payload_bytes, 1) for load in counted
        ),
        shares_cache=shares_the_cache(case),
        save_first_rank_s=_rank_done(saves, min),
        save_last_rank_s=_rank_done(saves, max),
        load_first_rank_s=_rank_done(loads, min),
        load_last_rank_s=_rank_done(loads, max),
        min_interval_s=save_s.max if save_s else None,
        peak_host_bytes=max((rank.peak_host_bytes for rank in case.ranks), default=None),
        peak_device_bytes=max((rank.peak_device_bytes for rank in case.ranks), default=None),
        retries=sum(requests.retries for requests in case.requests),
        throttled_s=throttled_s([*saves, *loads]),
        hosts=_hosts(case),
        latencies=[
            Latency(
                phase=requests.phase,
                op=requests.op,
                size_class=requests.size_class,
                count=requests.count,
                retries=requests.retries,
                p50_s=percentile(requests.buckets, 0.50),
                p95_s=percentile(requests.buckets, 0.95),
                p99_s=percentile(requests.buckets, 0.99),
            )
            for requests in case.requests
            if requests.count
        ],
    )


def throttled_s(samples: Iterable[Save | Load]) -> float:
    return sum(each.throttled_s for each in samples)


def _data_share(case: Case, samples: Sequence[Save] | Sequence[Load]) -> float | None:
    if not case.config.stream:
        return None
    return median_or_none(data_share(case, each.ranks) for each in samples if each.ranks)


def rate_mb_s(size_bytes: float, seconds: float) -> float | None:
    """Given a mean time, this is total bytes over total seconds, and no mean of rates."""
    return size_bytes / seconds / MB if seconds > 0 else None


def median_or_none(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _rank_done(
    samples: Sequence[Save] | Sequence[Load], pick: Callable[[list[float]], float]
) -> float | None:
    """Take the median time of the first or the last rank, among those with bytes to move."""
    times = ([rank.done_s for rank in sample.ranks if rank.payload_bytes] for sample in samples)
    return median_or_none(pick(done) for done in times if done)


def _hosts(case: Case) -> list[HostSummary]:
    host_of = {info.rank: info.host for info in case.ranks}
    saves, loads = (_by_host(each, host_of) for each in (case.measured_saves, case.verified_loads))
    return [
        HostSummary(
            name=name,
            ranks=ranks,
            save_s=median_or_none(seconds for seconds, _ in saves.get(name, ())),
            load_s=median_or_none(seconds for seconds, _ in loads.get(name, ())),
            save_mb_s=_total_rate(saves.get(name, ())),
            load_mb_s=_total_rate(loads.get(name, ())),
        )
        for name, ranks in Counter(host_of.values()).items()
    ]


def _by_host(
    samples: Sequence[Save] | Sequence[Load], host_of: dict[int, str]
) -> dict[str, list[tuple[float, int]]]:
    """List the seconds and the bytes of each host in each sample."""
    efforts: dict[str, list[tuple[float, int]]] = {}
    for sample in samples:
        own: dict[str, tuple[float, int]] = {}
        for part in sample.ranks:
            seconds, size = own.get(name := host_of.get(part.rank, ""), (0, 0))
            own[name] = max(seconds, part.done_s), size + part.payload_bytes
        for name, effort in own.items():
            efforts.setdefault(name, []).append(effort)
    return efforts


def _total_rate(efforts: Sequence[tuple[float, int]]) -> float | None:
    return rate_mb_s(sum(size for _, size in efforts), sum(seconds for seconds, _ in efforts))
