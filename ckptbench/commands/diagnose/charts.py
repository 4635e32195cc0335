"""A diagnosis's two charts: the ladder, and the rate against connections."""

from ckptbench.analysis.schema import Diagnosis
from ckptbench.commands.diagnose.page import RUNGS
from ckptbench.report.figures import rate
from ckptbench.report.html.charts import COLOURS, Chart, Data, escaped, layout_of


def ladder(diagnosis: Diagnosis) -> Chart:
    bars: list[Data] = [
        {
            "type": "bar",
            "orientation": "h",
            "name": phase,
            "y": [escaped(RUNGS.get(rung.name, rung.name)) for rung in finding.evidence.ladder],
            "x": [rung.mb_s for rung in finding.evidence.ladder],
            "text": [rate(rung.mb_s) for rung in finding.evidence.ladder],
            "marker": {"color": COLOURS[phase]},
        }
        for phase, finding in diagnosis.findings.items()
    ]
    axis = {"type": "category", "autorange": "reversed"}
    return Chart("", bars, layout_of("MB/s", axis, 110 + 56 * len(diagnosis.save.evidence.ladder)))


def curve(diagnosis: Diagnosis) -> Chart:
    lines: list[Data] = [
        {
            "name": phase,
            "x": [point.connections for point in finding.evidence.curve],
            "y": [point.mb_s for point in finding.evidence.curve],
            "mode": "lines+markers",
            "line": {"color": COLOURS[phase]},
        }
        for phase, finding in diagnosis.findings.items()
    ]
    layout = layout_of("", {"title": {"text": "MB/s"}, "rangemode": "tozero"}, 300)
    title = {"text": "requests in flight for each rank"}
    layout["xaxis"] = {"type": "log", "tickvals": lines[0]["x"], "title": title, "automargin": True}
    return Chart("", lines, layout)
