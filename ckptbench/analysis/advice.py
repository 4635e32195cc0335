"""From a case's measured cost to the best checkpoint interval and the goodput of a cluster."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Annotated

from msgspec import Struct

from ckptbench.analysis.caseruns import CaseRun, distinct_names
from ckptbench.analysis.compare import LEAST_LEAD
from ckptbench.analysis.identity import definition, frozen, surroundings
from ckptbench.analysis.scaling import rate_bounds
from ckptbench.analysis.schema import Case
from ckptbench.errors import UsageError
from ckptbench.options.option import Option
from ckptbench.options.values import DURATION, SIZE, positive, whole

GPU_HOURS_PER_FAILURE = 50_000
_WITH_SIZE = ("ranks", "hosts", "payload_bytes", "files", "plan")


class Cluster(Struct, frozen=True, kw_only=True):
    gpus: Annotated[int, Option(whole(1, 10_000_000), "The GPUs of the job, one rank each.")]
    mtbf_s: Annotated[
        float | None,
        Option(
            positive(DURATION),
            "The whole job's mean time between failures. Default: 50,000 hours over --gpus.",
        ),
    ] = None
    restart_time_s: Annotated[
        float, Option(DURATION, "From a failure until the load begins. Default: 10min.")
    ] = 600.0
    checkpoint_size_bytes: Annotated[
        int | None,
        Option(
            SIZE, "Of the whole job. Default: a model's full size, or else a rank's times --gpus."
        ),
    ] = None

    @property
    def mean_time_between_failures_s(self) -> float:
        return self.mtbf_s or GPU_HOURS_PER_FAILURE * 3600 / self.gpus


class Forecast(Struct, kw_only=True):
    cost_s: float
    """The training time that one checkpoint takes."""
    save_s: float
    load_s: float
    interval_s: float
    goodput: float
    lost_gpu_hours_per_day: float


class Choice(Struct, kw_only=True):
    name: str
    ceiling: bool
    """The `native` engine shows what the storage can do, and no framework may reach it."""
    checkpoint_size_bytes: int
    measured_ranks: list[int]
    measured_hosts: list[int]
    best: Forecast
    worst: Forecast
    warnings: list[str]


class Advice(Struct, kw_only=True):
    gpus: int
    mtbf_s: float
    restart_time_s: float
    choices: list[Choice]
    """Ranked by the worse bound."""
    winner: str | None
    left_out: dict[str, str]


def advise(runs: Sequence[CaseRun], cluster: Cluster) -> Advice:
    families: dict[object, list[CaseRun]] = {}
    left_out = {}
    for name, run in zip(distinct_names(runs), runs, strict=True):
        if cause := run.fault or _lack(run):
            left_out[name] = cause
        else:
            families.setdefault(_family(run), []).append(run)
    if not families:
        causes = "".join(f"; {name}: {cause}" for name, cause in left_out.items())
        raise UsageError(f"no case has both saves and loads to reckon with{causes}")
    largest = [max(family, key=lambda run: run.case.config.ranks) for family in families.values()]
    choices = [
        _choice(name, top, family, cluster)
        for name, top, family in zip(
            distinct_names(largest), largest, families.values(), strict=True
        )
    ]
    waits = {c.name: _waits(top.case) for c, top in zip(choices, largest, strict=True)}
    choices.sort(key=lambda choice: (-choice.worst.goodput, -choice.best.goodput))
    return Advice(
        gpus=cluster.gpus,
        mtbf_s=cluster.mean_time_between_failures_s,
        restart_time_s=cluster.restart_time_s,
        choices=choices,
        winner=_winner(choices, cluster, waits[choices[0].name]),
        left_out=left_out,
    )


def forecast(
    cluster: Cluster, cost_s: float, save_s: float, load_s: float, waits: bool
) -> Forecast:
    """Young's interval. Unless the trainer waits, a failure also loses the save in flight."""
    mtbf_s = cluster.mean_time_between_failures_s
    interval_s = max(math.sqrt(2 * cost_s * mtbf_s), save_s)
    setback_s = interval_s / 2 + cluster.restart_time_s + load_s + (0 if waits else save_s)
    lost = min(cost_s / interval_s + setback_s / mtbf_s, 1.0)
    return Forecast(
        cost_s=cost_s,
        save_s=save_s,
        load_s=load_s,
        interval_s=interval_s,
        goodput=1 - lost,
        lost_gpu_hours_per_day=lost * cluster.gpus * 24,
    )


def _lack(run: CaseRun) -> str | None:
    summary = run.case.summary
    if run.injected:
        return "it had faults injected"
    return None if summary.save_mb_s and summary.load_mb_s else "it measured no save"


def _family(run: CaseRun) -> object:
    """Make a key that is the same for runs which differ only in their number of hosts."""
    case, around = run.case, surroundings(run)
    work = {k: v for k, v in definition(run).items() if k not in _WITH_SIZE}
    kept = ("target", "path", "endpoint", "workload", "size_per_rank_bytes", "concurrency")
    swept = case.id.replace(f"-r{case.config.ranks}", "")
    return frozen(work | {k: around[k] for k in kept}), swept, case.config.ranks / run.hosts


def _waits(case: Case) -> bool:
    return case.config.strategy_spec.blocks


def _own_cost_s(case: Case) -> float:
    """Average what a background save costs training, leaving back-pressure out."""
    return statistics.fmean(
        max(
            (rank.stall_s - rank.backpressure_s + (rank.slowdown_s or 0) for rank in save.ranks),
            default=save.stall_s,
        )
        for save in case.measured_saves
    )


def _choice(name: str, top: CaseRun, family: Sequence[CaseRun], cluster: Cluster) -> Choice:
    def by_ranks(figure: Callable[[Case], float]) -> dict[int, float]:
        return {
            ranks: statistics.median(figure(r.case) for r in family if r.case.config.ranks == ranks)
            for ranks in sorted({run.case.config.ranks for run in family})
        }

    case = top.case
    rank_bytes = case.payload_bytes / case.config.ranks
    whole_model = case.config.layout or case.parameters
    players = case.config.world_size or case.config.ranks if whole_model else cluster.gpus
    size_bytes = cluster.checkpoint_size_bytes or round(
        rank_bytes * players / (case.config.scale or 1)
    )
    save_rates = by_ranks(lambda each: (each.summary.save_mb_s or 0) * 1e6)
    load_rates = by_ranks(lambda each: (each.summary.load_mb_s or 0) * 1e6)
    # Only a sharded layout gives each rank less as the job grows.
    writers = case.config.ranks if case.config.layout == "rank0" else cluster.gpus
    own_s = by_ranks(_own_cost_s)[case.config.ranks] * size_bytes / writers / rank_bytes
    bounds = zip(*(rate_bounds(r, cluster.gpus) for r in (save_rates, load_rates)), strict=True)
    worst, best = (
        forecast(
            cluster,
            size_bytes / save_rate if _waits(case) else own_s,
            size_bytes / save_rate,
            size_bytes / load_rate,
            _waits(case),
        )
        for save_rate, load_rate in bounds
    )
    return Choice(
        name=name,
        ceiling=case.config.engine_spec.is_ceiling,
        checkpoint_size_bytes=size_bytes,
        measured_ranks=list(save_rates),
        measured_hosts=sorted({run.hosts for run in family}),
        best=best,
        worst=worst,
        warnings=sorted({warning.code for run in family for warning in run.case.warnings}),
    )


def _winner(choices: Sequence[Choice], cluster: Cluster, waits: bool) -> str | None:
    """Name the leader if its worse bound, allowing for noise, beats all others' better bounds."""
    leader, *others = choices
    if {choice.checkpoint_size_bytes for choice in others} != {leader.checkpoint_size_bytes}:
        return None
    times = (leader.worst.cost_s, leader.worst.save_s, leader.worst.load_s)
    cost_s, save_s, load_s = (seconds * LEAST_LEAD for seconds in times)
    unlucky = forecast(cluster, cost_s, save_s, load_s, waits)
    return leader.name if all(unlucky.goodput > other.best.goodput for other in others) else None
