"""Chart a recorded job's steps, with its saves on them."""

from ckptbench.analysis.schema import Case
from ckptbench.report.figures import duration
from ckptbench.report.html.charts import COLOURS, Chart, Data, layout_of


def steps(name: str, case: Case) -> Chart | None:
    if not case.job or not (case.job.timeline or case.saves):
        return None
    points = case.job.timeline
    saves = [(save, save.recorded) for save in case.saves if save.recorded]
    height_s = max(
        [*(point.longest_s for point in points), *(s.stall_s for s, _ in saves)], default=0
    )
    curves: list[Data] = [
        {
            "type": "bar",
            "name": "save in progress",
            "x": [each.start_s + (each.written_s or 0) / 2 for _, each in saves],
            "y": [height_s for _ in saves],
            "width": [each.written_s or 0 for _, each in saves],
            "hoverinfo": "skip",
            "opacity": 0.15,
            "marker": {"color": COLOURS["save"]},
        },
        {
            "name": "step",
            "x": [point.end_s for point in points],
            "y": [point.longest_s for point in points],
            "hovertext": [f"step {p.step:,}: {duration(p.longest_s)}" for p in points],
            "hoverinfo": "text",
            "mode": "lines",
            "line": {"color": "#555", "width": 1, "shape": "vh"},
        },
        {
            "name": "stall",
            "x": [each.start_s for _, each in saves],
            "y": [save.stall_s for save, _ in saves],
            "hovertext": [f"save of step {s.step:,}: {duration(s.stall_s)}" for s, _ in saves],
            "hoverinfo": "text",
            "mode": "markers",
            "marker": {"color": COLOURS["stall"], "size": 9},
        },
    ]
    axis = {"title": {"text": "seconds"}, "rangemode": "tozero"}
    return Chart(name, curves, layout_of("seconds since the start", axis, 360))
