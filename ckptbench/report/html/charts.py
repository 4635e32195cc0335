"""Plotly figures, as the plain data that plotly.js draws."""

import html
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.figures.latency import READ_OPS, WRITE_OPS, seconds_of
from ckptbench.analysis.figures.metrics import HEADLINES
from ckptbench.analysis.schema import Case
from ckptbench.options.option import option_name
from ckptbench.planning.config import DRILL_FIELDS, SETTINGS
from ckptbench.report.document import printable
from ckptbench.report.figures import duration, setting
from ckptbench.report.timeline import Phase, phases

Data = dict[str, object]

COLOURS = {metric.label: metric.colour for metric in HEADLINES} | {"warm-up": "#a9c4d6"}
_MOST_RANKS_DRAWN = 64
_DATA_OPS = (*WRITE_OPS, *READ_OPS, "fsync", "complete", "compose")


class Chart(NamedTuple):
    title: str
    data: list[Data]
    layout: Data


def costs(runs: Mapping[str, CaseRun]) -> Chart:
    bars: list[Data] = []
    for metric in HEADLINES:
        spreads = {name: s for name, run in runs.items() if (s := metric.spread(run.case))}
        if not spreads:
            continue
        whiskers = {
            "array": [s.max - s.median for s in spreads.values()],
            "arrayminus": [s.median - s.min for s in spreads.values()],
        }
        bars.append(
            {
                "type": "bar",
                "orientation": "h",
                "name": metric.label,
                "y": list(map(escaped, spreads)),
                "x": [s.median for s in spreads.values()],
                "hovertext": [duration(s.median) for s in spreads.values()],
                "hoverinfo": "text+name",
                "error_x": whiskers | {"color": "#555", "thickness": 1, "width": 3},
                "marker": {"color": metric.colour},
            }
        )
    axis = {"type": "category", "autorange": "reversed", "categoryarray": list(map(escaped, runs))}
    return Chart("", bars, layout_of("seconds", axis, 110 + 56 * len(runs)))


def ranks(name: str, case: Case) -> Chart | None:
    by_kind: dict[str, list[Phase]] = {kind: [] for kind in ("warm-up", "save", "stall", "load")}
    busy: dict[int, float] = {}
    for phase in phases(case):
        by_kind.setdefault(phase.kind, []).append(phase)
        busy[phase.rank] = busy.get(phase.rank, 0) + phase.duration_s
    drawn = sorted(sorted(busy, key=lambda rank: -busy[rank])[:_MOST_RANKS_DRAWN])
    bars: list[Data] = [
        {
            "type": "bar",
            "orientation": "h",
            "name": kind,
            "y": [f"rank {phase.rank}" for phase in shown],
            "base": [phase.start_s for phase in shown],
            "x": [phase.duration_s for phase in shown],
            "width": 0.3 if kind == "stall" else 0.75,
            "hovertext": [f"step {phase.step}: {duration(phase.duration_s)}" for phase in shown],
            "hoverinfo": "text+name",
            "marker": {"color": COLOURS.get(kind, "#777")},
        }
        for kind, each in by_kind.items()
        if (shown := [phase for phase in each if phase.rank in drawn])
    ]
    axis = {"type": "category", "autorange": "reversed"}
    layout = layout_of("seconds since the start", axis, 130 + min(30 * len(drawn), 800))
    title = name if len(drawn) == len(busy) else f"{name}, the {len(drawn)} slowest ranks"
    return Chart(title, bars, layout | {"barmode": "overlay"}) if bars else None


def latencies(name: str, case: Case) -> Chart | None:
    curves: list[Data] = []
    for requests in case.requests:
        buckets, total = sorted(requests.buckets), sum(requests.buckets.values())
        if requests.op in _DATA_OPS and total:
            counts = itertools.accumulate(requests.buckets[bucket] for bucket in buckets)
            size = "" if requests.size_class == "none" else f" {requests.size_class}"
            curves.append(
                {
                    "name": escaped(f"{requests.op}{size}"),
                    "x": [seconds_of(bucket) * 1000 for bucket in (buckets[0], *buckets)],
                    "y": [0, *(100 * count / total for count in counts)],
                    "mode": "lines",
                    "line": {"shape": "hv"},
                }
            )
    layout = layout_of("", {"title": {"text": "% of requests"}}, 340)
    layout["xaxis"] = {"type": "log", "dtick": 1, "ticksuffix": " ms", "automargin": True}
    return Chart(name, curves, layout) if curves else None


def sweeps(runs: Sequence[CaseRun]) -> Iterator[Chart]:
    """Chart the throughput over each numeric option that varies while all others stay."""
    fields = [field for field, option in SETTINGS.items() if option.sweep]
    fields = [field for field in fields if field not in DRILL_FIELDS]
    points = [
        (run.case, {f: getattr(run.case.config, f) for f in ("target", *fields)}) for run in runs
    ]
    # The default part size follows other settings, and an id names it only where it was swept.
    for case, point in points:
        if option_name("part_size_bytes") not in case.id:
            point["part_size_bytes"] = None
    differing = [f for f in ("target", *fields) if len({point[f] for _, point in points}) > 1]
    for field in differing:
        lines: dict[str, dict[float, Case]] = {}
        for case, point in points:
            if isinstance(point[field], int | float):
                others = (setting(f, point[f]) for f in differing if f not in (field, "backend"))
                lines.setdefault(", ".join(others), {})[point[field]] = case
        if lines := {name: line for name, line in lines.items() if len(line) > 1}:
            yield _sweep(field, lines)


def _sweep(field: str, lines: Mapping[str, Mapping[float, Case]]) -> Chart:
    curves: list[Data] = [
        {
            "name": escaped(f"{kind}: {name}" if name else kind),
            "x": [setting(field, value) for value in sorted(line)],
            "y": [getattr(line[value].summary, f"{kind}_mb_s") for value in sorted(line)],
            "mode": "lines+markers",
            "line": {"dash": "solid" if kind == "save" else "dot"},
        }
        for name, line in lines.items()
        for kind in ("save", "load")
    ]
    values = sorted({value for line in lines.values() for value in line})
    layout = layout_of("", {"title": {"text": "MB/s"}, "rangemode": "tozero"}, 360)
    layout["xaxis"] = {
        "type": "category",
        "categoryarray": [setting(field, value) for value in values],
        "title": {"text": option_name(field)},
        "automargin": True,
    }
    return Chart(f"--{option_name(field)}", curves, layout)


def trend(name: str, runs: Sequence[CaseRun]) -> Chart:
    """Chart the runs of one case, which come oldest first."""
    curves: list[Data] = [
        {
            "name": metric.label,
            "x": [run.started.isoformat() for run in runs],
            "y": [s.median if (s := metric.spread(r.case)) else None for r in runs],
            "hovertext": [escaped(_remark(run)) for run in runs],
            "mode": "lines+markers",
            "line": {"color": metric.colour},
        }
        for metric in HEADLINES
        if metric.gated
    ]
    axis = {"title": {"text": "seconds"}, "rangemode": "tozero"}
    return Chart(name, curves, layout_of("", axis, 340))


def _remark(run: CaseRun) -> str:
    note = run.result.history
    return run.result.run_id + (f", accepted: {note.accepted}" if note and note.accepted else "")


def layout_of(x_title: str, y_axis: Mapping[str, object], height: int) -> Data:
    return {
        "height": height,
        "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 13},
        "showlegend": True,
        "legend": {"orientation": "h", "yanchor": "bottom", "y": 1},
        "xaxis": {"title": {"text": x_title}, "automargin": True},
        "yaxis": {**y_axis, "automargin": True, "ticklabelstandoff": 6},
    }


def escaped(text: str) -> str:
    """Escape a label, in which Plotly would read tags and links."""
    return html.escape(printable(text), quote=False)
