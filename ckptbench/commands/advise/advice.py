"""Rank the ways to save, and the stores, by the goodput that each gives a cluster."""

import math
import statistics
from collections.abc import Sequence

from msgspec import Struct, structs

from ckptbench.analysis.caseruns import CaseRun, distinct_names
from ckptbench.analysis.caveats import caveats
from ckptbench.analysis.comparison.axes import Axes, labels_of, stores_of
from ckptbench.analysis.comparison.chosen import chosen_fields
from ckptbench.analysis.comparison.contrast import contrast_with_totals
from ckptbench.analysis.comparison.identity import definition, frozen, surroundings
from ckptbench.analysis.comparison.influence import can_affect
from ckptbench.analysis.figures.metrics import HEADLINES, METRICS
from ckptbench.analysis.rerun import on_more_hosts
from ckptbench.commands.advise.cluster import Cluster, Forecast, forecast
from ckptbench.commands.advise.eligibility import hosts_of, on_local_disks, usable_runs
from ckptbench.commands.advise.projection import Projection
from ckptbench.commands.advise.quotes import Quote, quotes
from ckptbench.commands.advise.today import (
    Today,
    is_of_its_size,
    start_outside_the_load_s,
    the_recording,
    today,
    with_gpus_per_host,
)
from ckptbench.errors import UsageError
from ckptbench.planning.config import SETTINGS
from ckptbench.workloads.recording import OF_THE_BASE

# A winner must still win with rates this much lower, as two runs differ so much by chance.
_NOISE = 1.10
# What changes with the size of a test, for which a projection allows.
_WITH_SIZE = (
    *("ranks", "hosts", "payload_bytes", "files", "plan"),
    *("scale", "size_per_rank_bytes", "world_size"),
)
_ON_A_LOCAL_DISK = (
    "it is one host's local storage, so a host that dies takes its part of each checkpoint with it"
)
LEAST_GOODPUT = 0.01
"""Below this a job gets nowhere, and no store is worth naming."""


class Choice(Struct, kw_only=True):
    name: str
    label: str
    store: str
    method: str
    """Its engine and strategy."""
    engine: str
    ceiling: bool
    """The `native` engine shows what the storage can do, and no framework may reach it."""
    checkpoint_size_bytes: int
    gpus_per_host: int
    store_limit_mb_s: float | None
    """The quoted rate of writes."""
    read_limit_mb_s: float | None = None
    store_price: float | None = None
    dirty_limit_bytes: int | None = None
    """Set if its stall ends in the page cache, of which a host has this much."""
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
    payload_bytes: int
    """What they write in each save: their share of the job's checkpoint."""
    command: str


class Advice(Struct, kw_only=True):
    gpus: int
    gpus_per_host: int | None
    gpu_price: float | None
    currency: str = ""
    mtbf_s: float
    restart_time_s: float
    job_start_s: float = 0.0
    """The part of that which the recorded job took itself."""
    choices: list[Choice]
    """Ranked by the worse bound. They are ceilings only if no framework was measured."""
    ceilings: list[Choice] = []
    """Those that stand beside the choices as yardsticks."""
    today: Today | None = None
    winner: str | None
    """The best choice, if it beats those of every other store; or with one store, every other."""
    break_even: BreakEven | None
    confounded: list[str] = []
    """The settings that differ together with the store, and so rule out a winner."""
    unshared_by_hosts: int | None = None
    """The job's hosts, if every store is local to one host, and so none is recommended."""
    caveats: list[str]
    left_out: dict[str, str]


def advise(runs: Sequence[CaseRun], cluster: Cluster) -> Advice:
    recording = the_recording(runs)
    # A base model need not lie with the checkpoints, so the job's own time for it counts.
    others = (run for run in runs if not run.case.config.workload.endswith(OF_THE_BASE))
    usable, left_out = usable_runs([run for run in others if run is not recording])
    if not usable:
        causes = "".join(f"; {name}: {cause}" for name, cause in left_out.items())
        if recording and not left_out:
            causes = "; replay the recording on each store with `ckptbench run --workload FILE`"
        raise UsageError(f"no case has both saves and loads{causes}")
    cluster = with_gpus_per_host(cluster, [*filter(None, [recording]), *usable])
    job_start_s = start_outside_the_load_s(recording) if recording else 0.0
    cluster = structs.replace(cluster, restart_time_s=cluster.restart_time_s + job_start_s)
    if recording and not cluster.checkpoint_size_bytes:
        cluster = structs.replace(cluster, checkpoint_size_bytes=recording.case.payload_bytes)
    of_stores = quotes(cluster, list(dict.fromkeys(stores_of(usable))))
    named = dict(zip(map(id, usable), stores_of(usable), strict=True))
    local = {id(run) for run in on_local_disks(usable, cluster)}
    is_all_local = len(local) == len(usable)
    if not is_all_local:
        names = (n for n, r in zip(distinct_names(usable), usable, strict=True) if id(r) in local)
        left_out |= dict.fromkeys(names, _ON_A_LOCAL_DISK)
        usable = [run for run in usable if id(run) not in local]
    ceilings = [run for run in usable if run.case.config.engine_spec.is_ceiling]
    frameworks = [run for run in usable if not run.case.config.engine_spec.is_ceiling]
    contenders = _of_its_stack(recording, frameworks, left_out) or ceilings
    advice = _ranked(contenders, cluster, named, of_stores)
    if is_all_local:
        advice.winner, advice.break_even, advice.unshared_by_hosts = None, None, hosts_of(cluster)
    if ceilings and contenders is not ceilings:
        measured = _ranked(ceilings, cluster, named, of_stores).choices
        bounds = (_as_a_bound(each, advice.choices, cluster) for each in measured)
        advice.ceilings = sorted(bounds, key=lambda each: (each.worst.loss, each.best.loss))
    if recording and is_of_its_size(recording, cluster):
        advice.today = today(recording, cluster)
    elif recording:
        left_out["your job today"] = "its checkpoint is not of the size that was asked about"
    advice.left_out, advice.job_start_s = left_out, job_start_s
    return advice


def _as_a_bound(ceiling: Choice, frameworks: Sequence[Choice], cluster: Cluster) -> Choice:
    """Give a ceiling the shortest stall, save and load that any case had on its store.

    `native` may wait for its whole save, where a framework waits only for a copy.
    """
    store = ceiling.store, ceiling.checkpoint_size_bytes
    alike = [ceiling, *(c for c in frameworks if (c.store, c.checkpoint_size_bytes) == store)]

    def least(forecasts: Sequence[Forecast]) -> Forecast:
        times = zip(*((each.cost_s, each.save_s, each.load_s) for each in forecasts), strict=True)
        cost_s, save_s, load_s = map(min, times)
        joint = forecast(cluster, cost_s, save_s, load_s, store_price=ceiling.store_price or 0.0)
        return min([joint, *forecasts], key=lambda each: each.loss)

    best, worst = least([each.best for each in alike]), least([each.worst for each in alike])
    return structs.replace(ceiling, best=best, worst=worst)


def _of_its_stack(
    recording: CaseRun | None, frameworks: list[CaseRun], left_out: dict[str, str]
) -> list[CaseRun]:
    """Keep the cases of the recorded job's own stack, if there are any."""
    stacks = recording.case.job.stacks if recording and recording.case.job else []
    own = [run for run in frameworks if run.case.config.engine in stacks]
    if not own:
        return frameworks
    for name, run in zip(distinct_names(frameworks), frameworks, strict=True):
        if run.case.config.engine not in stacks:
            left_out[name] = "it is not the recorded job's stack"
    return own


def _ranked(
    runs: Sequence[CaseRun], cluster: Cluster, store_of: dict[int, str], of_stores: dict[str, Quote]
) -> Advice:
    """Rank some runs. `store_of` names the store of each, by its `id`."""
    families = _families(runs)
    tops = [max(family, key=lambda run: run.case.config.ranks) for family in families.values()]
    stores = [store_of[id(top)] for top in tops]
    axes = Axes(tops)
    loaded = _with_the_same_loads(list(families.values()), axes)
    projections = [
        Projection(family, loads, cluster, of_stores[store])
        for family, loads, store in zip(families.values(), loaded, stores, strict=True)
    ]
    _share_snapshot_costs(projections)
    described = zip(
        distinct_names(tops), labels_of(tops), stores, projections, families.values(), strict=True
    )
    ranked = sorted(
        ((_choice(*each), each[3]) for each in described),
        key=lambda pair: (pair[0].worst.loss, pair[0].best.loss),
    )
    choices = [choice for choice, _ in ranked]
    indexes = [projections.index(projection) for _, projection in ranked]
    confounded = _confounded(axes, stores, indexes[0])
    comparable = (
        len({choice.checkpoint_size_bytes for choice in choices}) == 1
        and any(choice.best.goodput >= LEAST_GOODPUT for choice in choices)
        and not confounded
    )
    wins = comparable and _wins(*ranked[0], choices) and _stands_out(ranked[0][0], ranked)
    return Advice(
        gpus=cluster.gpus,
        gpus_per_host=cluster.gpus_per_host,
        gpu_price=cluster.gpu_price,
        currency=cluster.currency,
        mtbf_s=cluster.mean_time_between_failures_s,
        restart_time_s=cluster.restart_time_s,
        choices=choices,
        winner=choices[0].name if wins else None,
        break_even=_break_even(ranked) if comparable and not wins else None,
        confounded=confounded,
        caveats=caveats([run for family in families.values() for run in family]),
        left_out={},
    )


def _families(runs: Sequence[CaseRun]) -> dict[object, list[CaseRun]]:
    """Group the runs that differ only in their number of hosts."""
    chosen = {field for run in runs for field in chosen_fields(run)}
    tuned = [name for name in chosen if SETTINGS[name].effect == "tunes"]
    scales: dict[object, list[object]] = {}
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
        if (size := (config.scale, config.size_per_rank_bytes)) not in seen:
            seen.append(size)
        families.setdefault((key, seen.index(size)), []).append(run)
    return families


def _with_the_same_loads(families: Sequence[list[CaseRun]], axes: Axes) -> list[list[CaseRun]]:
    """Pool the families whose loads can differ only by noise, which must not pick a strategy."""

    def is_alike(one: int, other: int) -> bool:
        names, runs = axes.differences(one, other), [*families[one], *families[other]]
        return one == other or not can_affect(names, METRICS["load_s"], runs)

    indexes = range(len(families))
    return [[run for n in indexes if is_alike(own, n) for run in families[n]] for own in indexes]


def _confounded(axes: Axes, stores: Sequence[str], winner: int) -> list[str]:
    """Name what else differs, if some store has no case with the winner's other settings."""
    for store in sorted(set(stores) - {stores[winner]}):
        differences = (
            [name for name in axes.differences(winner, index) if name not in _WITH_SIZE]
            for index, own in enumerate(stores)
            if own == store
        )
        if len(fewest := min(differences, key=len)) > 1:
            return fewest
    return []


def _share_snapshot_costs(projections: Sequence[Projection]) -> None:
    """No store is involved in a snapshot or in staging, so their noise must pick no store."""
    alike: dict[object, list[Projection]] = {}
    for each in projections:
        config, machines = each.top.case.config, surroundings(each.top)
        if not config.strategy_spec.blocks and config.compute == "idle":
            method = config.engine, config.strategy, config.device, each.top.case.plan_digest
            host = machines["cpu"], machines["gpu"], config.staging_dir
            alike.setdefault((method, host), []).append(each)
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
        engine=case.config.engine,
        ceiling=case.config.is_a_ceiling,
        checkpoint_size_bytes=own.size_bytes,
        gpus_per_host=own.gpus_per_host,
        store_limit_mb_s=own.quote.write_limit and own.quote.write_limit / 1e6,
        read_limit_mb_s=own.quote.read_limit and own.quote.read_limit / 1e6,
        store_price=own.quote.price,
        dirty_limit_bytes=own.dirty_limit_bytes,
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


def _wins(winner: Choice, own: Projection, choices: Sequence[Choice]) -> bool:
    """Tell whether its worse bound, allowing for noise, beats its rivals' better bounds."""
    rivals = _rivals(winner, choices)
    unlucky = own.at((own.worst[0] / _NOISE, own.worst[1] / _NOISE)).loss
    if rivals and rivals[0].store == winner.store:  # One store has one limit, whichever it is.
        lucky = own.at((own.best[0] / _NOISE, own.best[1] / _NOISE)).loss
        return all(unlucky < each.worst.loss and lucky < each.best.loss for each in rivals)
    return bool(rivals) and all(unlucky < each.best.loss for each in rivals)


def _stands_out(choice: Choice, ranked: Sequence[tuple[Choice, Projection]]) -> bool:
    """Tell whether more than the noise of the iterations sets it apart from every rival."""
    of_choice = {id(each): projection for each, projection in ranked}
    rivals = _rivals(choice, [each for each, _ in ranked])
    return all(_has_an_edge(of_choice[id(choice)], of_choice[id(each)]) for each in rivals)


def _has_an_edge(own: Projection, rival: Projection) -> bool:
    if own.quote != rival.quote or len(own.save_rates) > 1 or len(rival.save_rates) > 1:
        return True  # A vendor's figure, a price or the growth with more hosts decides.
    measured = (m for m in HEADLINES if m.cost(own.top.case) and m.cost(rival.top.case))
    leads = (contrast_with_totals(metric, own.top_runs, rival.top_runs) for metric in measured)
    return any(lead.is_clear(_NOISE) for lead in leads)


def _break_even(ranked: Sequence[tuple[Choice, Projection]]) -> BreakEven | None:
    """Only the store with the best better bound can be shown to win, whatever the others do."""
    choice, own = min(ranked, key=lambda pair: pair[0].best.loss)
    others = [each.best.loss for each, _ in ranked if each.store != choice.store]
    if not others or own.at((own.best[0] / _NOISE, own.best[1] / _NOISE)).loss >= min(others):
        return None
    if not _stands_out(choice, ranked):
        return None
    low, high = 0.0, max(own.best)
    for _ in range(60):
        middle = (low + high) / 2
        wins = own.at(own.capped(middle)).loss < min(others)
        low, high = (low, middle) if wins else (middle, high)
    host_rate = own.save_rates[own.top.case.config.ranks] / own.top.hosts
    hosts = max(math.ceil(min(high, own.best[0]) * _NOISE / host_rate), own.top.hosts + 1)
    share_bytes = round(own.size_bytes * min(hosts / own.writing_hosts, 1))
    payload_bytes = max(share_bytes, own.top.case.payload_bytes)
    # Less than one whole checkpoint in all could stay in a cache that the job would overflow.
    saves = math.ceil(own.size_bytes / payload_bytes)
    command = on_more_hosts(own.top, hosts, own.ranks_per_host, payload_bytes, saves)
    return BreakEven(
        store=choice.store,
        mb_s=high / 1e6,
        hosts=hosts,
        payload_bytes=payload_bytes,
        command=command,
    )
