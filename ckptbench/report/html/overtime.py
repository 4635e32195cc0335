"""Charts of throughput over the course of a run."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ckptbench.analysis.figures.summary import rate_mb_s
from ckptbench.analysis.schema import Case
from ckptbench.report.html.charts import COLOURS, Chart, Data, escaped, layout_of
from ckptbench.units import MB

_MOST_POINTS = 2000
_TIMES_IN_FLIGHT = 50
_X_TITLE = "seconds since the start"
_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")


class _Phase(NamedTuple):
    """The names of a phase's fields in a slice of the series."""

    name: str
    size: str
    requests: str
    seconds: str


_PHASES = (
    _Phase("save", "written_bytes", "writes", "write_s"),
    _Phase("load", "read_bytes", "reads", "read_s"),
)


def of_several(cases: Mapping[str, Case]) -> Iterator[Chart]:
    """Chart the saves of several runs together, and their loads. The newest come last."""
    shown = [(name, case) for name, case in cases.items() if case.started_at][-len(_PALETTE) :]
    of_whom = "all runs" if len(shown) == len(cases) else f"{len(shown)} of {len(cases)} runs"
    for phase in _PHASES:
        curves: list[Data] = [
            points | {"mode": "lines+markers", "name": escaped(name), "line": {"color": colour}}
            for (name, case), colour in zip(shown, _PALETTE, strict=False)
            if (points := _samples(case, phase))["x"]
        ]
        if len(curves) > 1:
            axis = {"title": {"text": "MB/s"}, "rangemode": "tozero"}
            yield Chart(f"{phase.name}s of {of_whom}", curves, layout_of(_X_TITLE, axis, 420))


def of_one(name: str, case: Case) -> Chart | None:
    """Chart the throughput of each save and load, above the latency of their requests."""
    if not case.series or not case.started_at:
        return None
    curves: list[Data] = []
    for phase in _PHASES:
        style = {"legendgroup": phase.name, "marker": {"color": COLOURS[phase.name], "size": 5}}
        bars = {"type": "bar", "name": phase.size.replace("_", " "), "opacity": 0.35}
        below = {"mode": "markers", "yaxis": "y2", "name": phase.name, "showlegend": False}
        curves += [
            style | _stretches(case, phase) | bars,
            style | _samples(case, phase) | {"mode": "markers", "name": f"each {phase.name}"},
            style | _latencies(case, phase) | below,
        ]
    rates = {"title": {"text": "MB/s"}, "rangemode": "tozero", "domain": [0.38, 1]}
    layout = layout_of(_X_TITLE, rates, 460) | {"barmode": "overlay"}
    latency = {"title": {"text": "request, ms"}, "domain": [0, 0.3], "automargin": True}
    layout["yaxis2"] = rates | latency
    layout["xaxis"] = {"title": {"text": _X_TITLE}, "anchor": "y2", "automargin": True}
    return Chart(name, curves, layout)


def _samples(case: Case, phase: _Phase) -> Data:
    samples = case.measured_saves if phase.name == "save" else case.verified_loads
    starts_s, rates = [], []
    for each in samples[:: len(samples) // _MOST_POINTS + 1]:
        seconds = getattr(each, f"{phase.name}_s")  # A job's save may never have become durable.
        if seconds and each.started_at and case.started_at:
            starts_s.append((each.started_at - case.started_at).total_seconds())
            rates.append(rate_mb_s(case.payload_bytes, seconds))
    return {"x": starts_s, "y": rates}


def _stretches(case: Case, phase: _Phase) -> Data:
    """Join slices until each stretch holds far more bytes than can be in flight.

    A byte counts once the kernel has it, so a short slice can seem faster than the link. The
    bytes in flight are the most by which a stretch can be off, and are left out of it.
    """
    config = case.config if phase.name == "save" else case.config.for_loads
    requests_bytes = config.ranks * config.concurrency * config.part_size_bytes
    in_flight_bytes = min(case.payload_bytes, requests_bytes)
    middles_s, rates, widths_s = [], [], []
    start_s, moved_bytes = 0.0, 0
    for piece in case.series:
        start_s = start_s if moved_bytes else piece.start_s
        moved_bytes += getattr(piece, phase.size)
        if moved_bytes > _TIMES_IN_FLIGHT * in_flight_bytes:
            width_s = piece.start_s + piece.duration_s - start_s
            middles_s.append(start_s + width_s / 2)
            rates.append((moved_bytes - in_flight_bytes) / width_s / MB)
            widths_s.append(width_s)
            moved_bytes = 0
    return {"x": middles_s, "y": rates, "width": widths_s}


def _latencies(case: Case, phase: _Phase) -> Data:
    timed = [piece for piece in case.series if getattr(piece, phase.requests)]
    return {
        "x": [piece.start_s + piece.duration_s / 2 for piece in timed],
        "y": [1000 * getattr(one, phase.seconds) / getattr(one, phase.requests) for one in timed],
    }
