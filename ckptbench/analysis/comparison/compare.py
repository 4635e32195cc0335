"""Cases side by side: the settings that differ, and ratios to the first with their uncertainty."""

import math
import statistics
from collections.abc import Sequence

from msgspec import Struct

from ckptbench.analysis.caseruns import CaseRun, distinct_names
from ckptbench.analysis.caveats import caveats
from ckptbench.analysis.comparison.axes import labels_of
from ckptbench.analysis.comparison.ceiling import CeilingShare, ceiling_shares
from ckptbench.analysis.comparison.conclusions import Conclusion, best_case, conclude
from ckptbench.analysis.comparison.contrast import contrast
from ckptbench.analysis.comparison.identity import (
    Settings,
    definition,
    frozen,
    surroundings,
    varying,
)
from ckptbench.analysis.comparison.rounds import paired_costs
from ckptbench.analysis.figures.metrics import COMPARED, METRICS, Metric
from ckptbench.errors import UsageError

# A wider interval would overflow, and says no more.
_WIDEST_LOG = 50


class Figure(Struct, kw_only=True):
    value: float
    ratio: float | None = None
    """To the first case's. For each byte, where payloads differ."""
    low: float | None = None
    high: float | None = None
    """The ratio's 95% interval. It needs two observations on each side."""
    mean: float | None = None
    slowest: float | None = None
    """Of all samples, where each save or each load holds the metric."""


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
    """The runner-up's cost over the winner's."""


class Comparison(Struct, kw_only=True):
    conclusions: list[Conclusion]
    ceiling_shares: list[CeilingShare]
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


def compare(
    runs: Sequence[CaseRun], names: Sequence[str] = (), *, pool: bool = False
) -> Comparison:
    sound = [run.lasting for run in runs if not run.fault]
    left_out = {
        n: run.fault for n, run in zip(distinct_names(runs), runs, strict=True) if run.fault
    }
    pools: dict[object, list[CaseRun]] = {}
    for index, run in enumerate(sound):
        pools.setdefault((run.case.id, frozen(_settings(run))) if pool else index, []).append(run)
    groups = list(pools.values())
    if len(groups) < 2:
        causes = "".join(f"; {name}: {fault}" for name, fault in left_out.items())
        raise UsageError(f"a comparison needs two successful cases, and has {len(groups)}{causes}")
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
        figures = [_figure(metric, group, groups[0]) for group in groups]
        if names and not any(figures):
            raise UsageError(f"--metric {metric.name}: none of these cases measured it")
        for row, figure in zip(rows, figures, strict=True):
            if figure:
                row.figures[metric.name] = figure
        if any(figures):
            leads[metric.name] = _lead(metric, groups, rows)
    return Comparison(
        conclusions=conclude(groups, [METRICS[name] for name in leads]),
        ceiling_shares=ceiling_shares(groups),
        caveats=caveats(sound, after_drops=True),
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


def _figure(metric: Metric, group: Sequence[CaseRun], first: Sequence[CaseRun]) -> Figure | None:
    own, base = (
        [run for run in side if metric.cost(run.case) is not None] for side in (group, first)
    )
    if not own:
        return None
    cost = statistics.geometric_mean(metric.cost(run.case) or 0 for run in own)
    figure = Figure(value=metric.value(cost, own[0].case))
    if metric.phase:
        samples = [sample for run in own for sample in metric.raw_samples(run.case)]
        figure.mean, figure.slowest = statistics.fmean(samples), max(samples)
    if group is first or not base or metric.is_margin:
        return figure
    found = contrast(metric, own, base)
    figure.ratio = math.exp(found.gain if metric.more_is_better else -found.gain)
    is_repeated = len(own) > 1 and len(base) > 1
    if is_repeated or all(len(metric.samples(side[0].case)) > 1 for side in (own, base)):
        span = math.exp(min(found.noise(), _WIDEST_LOG))
        figure.low, figure.high = figure.ratio / span, figure.ratio * span
    return figure


def _lead(
    metric: Metric, groups: Sequence[Sequence[CaseRun]], rows: Sequence[ComparedCase]
) -> Lead | None:
    best = best_case(groups, metric)
    if not (best and best.ratio):
        return None
    names: dict[object, str] = {index: row.name for index, row in enumerate(rows)}
    return Lead(name=names[best.leader], over=names[best.runner_up], factor=best.ratio)
