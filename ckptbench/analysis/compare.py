"""Cases side by side: the settings that differ, and ratios to the first with their uncertainty."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from ckptbench.analysis import student
from ckptbench.analysis.axes import labels_of
from ckptbench.analysis.caseruns import CaseRun, distinct_names
from ckptbench.analysis.caveats import caveats
from ckptbench.analysis.conclusions import Conclusion, conclude
from ckptbench.analysis.contrast import UNSEEN_IN_ROUNDS
from ckptbench.analysis.identity import Settings, definition, frozen, surroundings, varying
from ckptbench.analysis.metrics import COMPARED, METRICS, Metric
from ckptbench.analysis.rounds import Pairing, paired_costs
from ckptbench.errors import UsageError

CLEAR_LEAD, LEAST_LEAD = 1.25, 1.10
"""Runs differ by more than their iterations show. Without repeated runs, a lead must be the
first of these, and the low end of its interval the second."""
# The standard error of a median, over that of a mean.
_MEDIAN_ERROR = math.sqrt(math.pi / 2)


class Figure(Struct, kw_only=True):
    value: float
    ratio: float | None = None
    """To the first case's. For each byte, where payloads differ."""
    low: float | None = None
    high: float | None = None
    """The ratio's 95% interval. It needs two observations on each side."""


class ComparedCase(Struct, kw_only=True):
    name: str
    label: str
    """What sets it apart from the others."""
    runs: int
    durable: bool
    settings: Settings
    figures: dict[str, Figure]


class Lead(Struct, kw_only=True):
    name: str
    over: str
    factor: float
    """The runner-up's cost over the leader's."""


class Comparison(Struct, kw_only=True):
    conclusions: list[Conclusion]
    metrics: list[str]
    per_byte: bool
    pooled: bool
    paired: bool = False
    """Whether one run measured all cases in turns, so that the ratios are those within rounds."""
    rows: list[ComparedCase]
    leads: dict[str, Lead | None]
    """By metric, the case that is clearly the best."""
    left_out: dict[str, str]
    caveats: list[str]
    """What keeps these figures from being those of a real job."""


class _Estimate(NamedTuple):
    cost: float
    scale: float
    """The payload where costs compare by the byte, or else 1."""
    observations: int
    variance: float
    """Of the log of `cost`."""
    between_runs: bool
    metric: Metric
    group: Sequence[CaseRun]

    def paired_with(self, other: "_Estimate") -> Pairing | None:
        return paired_costs(self.metric, self.group, other.group)


def compare(
    runs: Sequence[CaseRun], names: Sequence[str] = (), *, pool: bool = False
) -> Comparison:
    sound = [run for run in runs if not run.fault]
    left_out = {
        n: run.fault for n, run in zip(distinct_names(runs), runs, strict=True) if run.fault
    }
    pools: dict[object, list[CaseRun]] = {}
    for index, run in enumerate(sound):
        pools.setdefault((run.case.id, frozen(_settings(run))) if pool else index, []).append(run)
    groups = list(pools.values())
    if len(groups) < 2:
        causes = "".join(f"; {name}: {fault}" for name, fault in left_out.items())
        raise UsageError(f"a comparison needs two sound cases, and has {len(groups)}{causes}")
    firsts = [group[0] for group in groups]
    settings = list(map(_settings, firsts))
    differing = varying(settings)
    if {"payload_bytes", "workload", "ranks"} & set(differing) and "plan" in differing:
        differing.remove("plan")
    rows = [
        ComparedCase(
            name=name,
            label=label,
            runs=len(group),
            durable=group[0].case.storage.durability != "none",
            settings={k: own.get(k) for k in differing},
            figures={},
        )
        for name, label, group, own in zip(
            distinct_names(firsts), labels_of(firsts), groups, settings, strict=True
        )
    ]
    per_byte = "payload_bytes" in differing
    leads = {}
    for metric in [METRICS[name] for name in names] or COMPARED:
        estimates = [_estimate(metric, group, per_byte) for group in groups]
        if names and not any(estimates):
            raise UsageError(f"--metric {metric.name}: none of these cases measured it")
        for row, group, estimate in zip(rows, groups, estimates, strict=True):
            if estimate:
                row.figures[metric.name] = _figure(metric, group[0], estimate, estimates[0])
        if any(estimates):
            measured = {row.name: e for row, e in zip(rows, estimates, strict=True) if e}
            floor = max(metric.floor_in(group[0].case) for group in groups)
            leads[metric.name] = _lead(measured, floor)
    return Comparison(
        conclusions=conclude(groups, [METRICS[name] for name in leads]),
        caveats=caveats(sound),
        metrics=list(leads),
        per_byte=per_byte,
        pooled=all(len(group) > 1 for group in groups),
        paired=all(paired_costs(METRICS["save_s"], groups[0], group) for group in groups[1:]),
        rows=rows,
        leads=leads,
        left_out=left_out,
    )


def _settings(run: CaseRun) -> Settings:
    labels = {f"label {key}": value for key, value in run.result.labels.items()}
    return definition(run) | surroundings(run) | labels


def _estimate(metric: Metric, group: Sequence[CaseRun], per_byte: bool) -> _Estimate | None:
    case = group[0].case
    costs = [cost for run in group if (cost := metric.cost(run.case)) is not None]
    if not costs:
        return None
    pooled = len(costs) > 1
    logs = [math.log(each) for each in (costs if pooled else metric.samples(case))]
    spread = 1.0 if pooled or metric.unit == "mb_s" else _MEDIAN_ERROR
    variance = spread**2 * statistics.variance(logs) / len(logs) if len(logs) > 1 else 0.0
    scale = max(case.payload_bytes, 1) if per_byte and metric.per_byte else 1
    cost = statistics.geometric_mean(costs) if pooled else costs[0]
    return _Estimate(cost, scale, len(logs), variance, pooled, metric, group)


def _ratio(one: _Estimate, other: _Estimate) -> tuple[float, float | None]:
    """Divide two costs. Also returns the factor that spans the 95% interval, by Welch's method."""
    if pairing := one.paired_with(other):
        paired = pairing.ratio
        return paired.value * other.scale / one.scale, paired.high / paired.value
    ratio = (one.cost / one.scale) / (other.cost / other.scale)
    if min(one.observations, other.observations) < 2:
        return ratio, None
    variance = one.variance + other.variance
    if variance < 1e-18:
        return ratio, 1.0
    freedom = variance**2 / sum(each.variance**2 / (each.observations - 1) for each in (one, other))
    return ratio, math.exp(min(student.critical(0.025, freedom) * math.sqrt(variance), 50))


def _figure(metric: Metric, run: CaseRun, own: _Estimate, first: _Estimate | None) -> Figure:
    figure = Figure(value=metric.value(own.cost, run.case))
    if first is not None and own is not first:
        ratio, span = _ratio(first, own) if metric.more_is_better else _ratio(own, first)
        figure.ratio = ratio
        if span:
            figure.low, figure.high = ratio / span, ratio * span
    return figure


def _lead(estimates: dict[str, _Estimate], floor: float) -> Lead | None:
    """Find the case that is clearly ahead of every other, and not only of the runner-up."""
    best, *others = sorted(estimates, key=lambda name: estimates[name].cost / estimates[name].scale)
    leader = estimates[best]
    for other in (estimates[name] for name in others):
        ratio, span = _ratio(other, leader)
        repeated = leader.between_runs and other.between_runs
        unseen = 0 if repeated else UNSEEN_IN_ROUNDS if leader.paired_with(other) else 1
        if span is None or ratio <= max(span * LEAST_LEAD**unseen, CLEAR_LEAD**unseen):
            return None
        if other.cost * (1 - 1 / ratio) <= floor:
            return None
    if not others:
        return None
    return Lead(name=best, over=others[0], factor=_ratio(estimates[others[0]], leader)[0])
