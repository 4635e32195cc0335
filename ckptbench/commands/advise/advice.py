"""Rank the ways to save, and the stores, by the goodput that each gives a cluster."""

import math
import statistics
from collections.abc import Sequence

from msgspec import Struct

from ckptbench.analysis.caseruns import CaseRun, distinct_names
from ckptbench.analysis.caveats import caveats
from ckptbench.analysis.comparison.axes import Axes, labels_of, stores_of
from ckptbench.analysis.comparison.chosen import chosen_fields
from ckptbench.analysis.comparison.identity import definition, frozen, surroundings
from ckptbench.analysis.rerun import on_more_hosts
from ckptbench.commands.advise.cluster import Cluster, Forecast
from ckptbench.commands.advise.projection import Projection
from ckptbench.errors import UsageError, unknown_name
from ckptbench.planning.config import SETTINGS

# A winner must still win with rates this much lower, as two runs differ so much by chance.
_NOISE = 1.10
# What changes with the size of a test, for which a projection allows.
_WITH_SIZE = ("ranks", "hosts", "payload_bytes", "files", "plan", "scale", "world_size")
LEAST_GOODPUT = 0.01
"""Below this a job gets nowhere, and no store is worth naming."""


class Choice(Struct, kw_only=True):
    name: str
    label: str
    store: str
    method: str
    """Its engine and strategy."""
    ceiling: bool
    """The `native` engine shows what the storage can do, and no framework may reach it."""
    checkpoint_size_bytes: int
    gpus_per_host: int
    store_limit_mb_s: float | None
    measured_ranks: list[int]
    measured_hosts: list[int]
    measured_payload_bytes: int
    measured_save_mb_s: float
    measured_load_mb_s: float
    best: Forecast
    worst: Forecast
    warnings: list[str]


class BreakEven(Struct, kw_only=True):
    """What one store must sustain to beat the better bounds of all others."""

    store: str
    mb_s: float
    hosts: int
    """That many can show it."""
    command: str


class Advice(Struct, kw_only=True):
    gpus: int
    gpus_per_host: int | None
    """As given. Otherwise each choice takes its test's."""
    gpu_price: float | None
    mtbf_s: float
    restart_time_s: float
    choices: list[Choice]
    """Ranked by the worse bound."""
    winner: str | None
    """The best choice, if it beats those of every other store; or with one store, every other."""
    break_even: BreakEven | None
    confounded: list[str] = []
    """The settings that differ together with the store, and so rule out a winner."""
    caveats: list[str]
    left_out: dict[str, str]


def advise(runs: Sequence[CaseRun], cluster: Cluster) -> Advice:
    usable, left_out = [], {}
    has_durable = any(_is_durable(run) and not (run.fault or _lack(run)) for run in runs)
    for name, run in zip(distinct_names(runs), runs, strict=True):
        if cause := run.fault or _lack(run):
            left_out[name] = cause
        elif has_durable and not _is_durable(run):
            left_out[name] = "its saves are not durable, so a failure would lose them"
        else:
            usable.append(run)
    families = _families(usable)
    if not families:
        causes = "".join(f"; {name}: {cause}" for name, cause in left_out.items())
        raise UsageError(f"no case has both saves and loads to reckon with{causes}")

    tops = [max(family, key=lambda run: run.case.config.ranks) for family in families.values()]
    stores = stores_of(tops)
    limits = _limits(cluster, stores)
    projections = [
        Projection(family, cluster, limits.get(store))
        for family, store in zip(families.values(), stores, strict=True)
    ]
    _share_snapshot_costs(projections)
    described = zip(
        distinct_names(tops), labels_of(tops), stores, projections, families.values(), strict=True
    )
    ranked = sorted(
        ((_choice(*each), each[3]) for each in described),
        key=lambda pair: (-pair[0].worst.goodput, -pair[0].best.goodput),
    )
    choices = [choice for choice, _ in ranked]
    indexes = [projections.index(projection) for _, projection in ranked]
    axes = Axes(tops)
    confounded = _confounded(axes, stores, indexes[0])
    comparable = (
        len({choice.checkpoint_size_bytes for choice in choices}) == 1
        and any(choice.best.goodput >= LEAST_GOODPUT for choice in choices)
        and not confounded
    )
    wins = comparable and _wins(*ranked[0], choices)
    return Advice(
        gpus=cluster.gpus,
        gpus_per_host=cluster.gpus_per_host,
        gpu_price=cluster.gpu_price,
        mtbf_s=cluster.mean_time_between_failures_s,
        restart_time_s=cluster.restart_time_s,
        choices=choices,
        winner=choices[0].name if wins else None,
        break_even=_break_even(ranked) if comparable and not wins else None,
        confounded=confounded,
        caveats=caveats([run for family in families.values() for run in family]),
        left_out=left_out,
    )


def _lack(run: CaseRun) -> str | None:
    if run.case.job:
        return "it is a recording, and measures no store by itself"
    summary = run.case.summary
    if run.injected:
        return "it had faults injected"
    if not summary.load_mb_s:
        return "it measured no load; give the result of its `restore` too"
    return None if summary.save_mb_s else "it measured no save"


def _is_durable(run: CaseRun) -> bool:
    return run.case.storage.durability != "none"


def _families(runs: Sequence[CaseRun]) -> dict[object, list[CaseRun]]:
    """Group the runs that differ only in their number of hosts."""
    chosen = {field for run in runs for field in chosen_fields(run)}
    tuned = [name for name in chosen if SETTINGS[name].effect == "tunes"]
    scales: dict[object, list[float | None]] = {}
    families: dict[object, list[CaseRun]] = {}
    for run in runs:
        config, around = run.case.config, surroundings(run)
        own = chosen_fields(run)
        settings = definition(run) | {name: around[name] for name in tuned if name in own}
        settings |= {name: around[name] for name in ("storage_option", "between")}
        settings |= {"target": config.target, "place": run.place, "workload": config.workload}
        alike = frozen({k: v for k, v in settings.items() if k not in _WITH_SIZE})
        key = alike, config.ranks / run.hosts
        # Two scales at one number of ranks are two cases, and no step in size.
        seen = scales.setdefault((key, config.ranks), [])
        if config.scale not in seen:
            seen.append(config.scale)
        families.setdefault((key, seen.index(config.scale)), []).append(run)
    return families


def _confounded(axes: Axes, stores: Sequence[str], leader: int) -> list[str]:
    """Name what else differs, if some store has no case with the leader's other settings."""
    for store in sorted(set(stores) - {stores[leader]}):
        differences = (
            [name for name in axes.differences(leader, index) if name not in _WITH_SIZE]
            for index, own in enumerate(stores)
            if own == store
        )
        if len(fewest := min(differences, key=len)) > 1:
            return fewest
    return []


def _limits(cluster: Cluster, stores: list[str]) -> dict[str, float]:
    known = {store.lower(): store for store in stores}
    limits = {}
    for name, bytes_per_s in cluster.store_limit:
        if not name and len(known) > 1:
            raise UsageError(f"--store-limit needs a store's name, such as {stores[0]}=40GB/s")
        if name and name.lower() not in known:
            raise UsageError(f"--store-limit: {unknown_name('store', name, known.values())}")
        limits[known.get(name.lower(), stores[0])] = bytes_per_s
    return limits


def _share_snapshot_costs(projections: Sequence[Projection]) -> None:
    """No store is involved in a snapshot, so its noise must not decide between stores."""
    alike: dict[object, list[Projection]] = {}
    for each in projections:
        config, machines = each.top.case.config, surroundings(each.top)
        if config.strategy_spec.snapshots and config.compute == "idle":
            method = config.engine, config.strategy, config.device, each.top.case.plan_digest
            alike.setdefault((method, machines["cpu"], machines["gpu"]), []).append(each)
    for group in alike.values():
        cost_s = statistics.median(each.own_cost_s for each in group)
        if len({each.top.place for each in group}) == len(group):
            for each in group:
                each.own_cost_s = cost_s


def _choice(name: str, label: str, store: str, own: Projection, family: list[CaseRun]) -> Choice:
    case = own.top.case
    return Choice(
        name=name,
        label=label,
        store=store,
        method=f"{case.config.engine}, {case.config.strategy}",
        ceiling=case.config.engine_spec.is_ceiling,
        checkpoint_size_bytes=own.size_bytes,
        gpus_per_host=own.gpus_per_host,
        store_limit_mb_s=own.limit and own.limit / 1e6,
        measured_ranks=list(own.save_rates),
        measured_hosts=sorted({run.hosts for run in family}),
        measured_payload_bytes=case.payload_bytes,
        measured_save_mb_s=own.save_rates[case.config.ranks] / 1e6,
        measured_load_mb_s=own.load_rates[case.config.ranks] / 1e6,
        best=own.at(own.best),
        worst=own.at(own.worst),
        warnings=sorted({warning.code for run in family for warning in run.case.warnings}),
    )


def _rivals(own: Choice, choices: Sequence[Choice]) -> list[Choice]:
    others = [each for each in choices if each is not own]
    return [each for each in others if each.store != own.store] or others


def _wins(leader: Choice, own: Projection, choices: Sequence[Choice]) -> bool:
    """Tell whether its worse bound, allowing for noise, beats its rivals' better bounds."""
    rivals = _rivals(leader, choices)
    unlucky = own.at((own.worst[0] / _NOISE, own.worst[1] / _NOISE)).goodput
    if rivals and rivals[0].store == leader.store:  # One store has one limit, whichever it is.
        lucky = own.at((own.best[0] / _NOISE, own.best[1] / _NOISE)).goodput
        return all(unlucky > each.worst.goodput and lucky > each.best.goodput for each in rivals)
    return bool(rivals) and all(unlucky > each.best.goodput for each in rivals)


def _break_even(ranked: Sequence[tuple[Choice, Projection]]) -> BreakEven | None:
    """Only the store with the best better bound can be shown to win, whatever the others do."""
    choice, own = max(ranked, key=lambda pair: pair[0].best.goodput)
    others = [each.best.goodput for each, _ in ranked if each.store != choice.store]
    if not others or own.at((own.best[0] / _NOISE, own.best[1] / _NOISE)).goodput <= max(others):
        return None
    low, high = 0.0, max(own.best)
    for _ in range(60):
        middle = (low + high) / 2
        wins = own.at(own.capped(middle)).goodput > max(others)
        low, high = (low, middle) if wins else (middle, high)
    host_rate = own.save_rates[own.top.case.config.ranks] / own.top.hosts
    hosts = max(math.ceil(min(high, own.best[0]) * _NOISE / host_rate), own.top.hosts + 1)
    command = on_more_hosts(own.top, hosts, own.ranks_per_host)
    return BreakEven(store=choice.store, mb_s=high / 1e6, hosts=hosts, command=command)
