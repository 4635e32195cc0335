"""A comparison: the conclusions, the figures, and then the settings that differ."""

from collections.abc import Iterator, Sequence

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.comparison.compare import Comparison, Figure
from ckptbench.analysis.comparison.contrast import LEAST_LEAD
from ckptbench.analysis.figures.metrics import METRICS
from ckptbench.report.conclusions import opening
from ckptbench.report.document import Block, Line, Table
from ckptbench.report.figures import NONE, measure, setting, setting_name, times


def page(comparison: Comparison, runs: Sequence[CaseRun]) -> Iterator[Block]:
    rows = comparison.rows
    yield from opening(comparison, runs)
    for metric in comparison.metrics:
        figures = [row.figures.get(metric) for row in rows]
        cells = [[row.label, *_cells(metric, f)] for row, f in zip(rows, figures, strict=True)]
        per_byte = comparison.per_byte and METRICS[metric].per_byte and METRICS[metric].unit == "s"
        ratio = "ratio a byte" if per_byte else "ratio"
        headers = ["case", METRICS[metric].noun, ratio, "95% interval"]
        if any(each.by_total and each.metric == metric for each in comparison.conclusions):
            headers += ["mean", "slowest"]
            for own, figure in zip(cells, figures, strict=True):
                spread = (figure.mean, figure.slowest) if figure else (None, None)
                own += [measure(metric, seconds) for seconds in spread]
        yield Table(headers, cells)
    yield Line(f"Ratios are to the first row, {rows[0].label}.", "quiet")
    if comparison.paired:
        yield Line("The cases were measured in turns, and are compared round by round.", "quiet")
    elif not comparison.pooled:
        yield Line(
            f"Differences under {LEAST_LEAD - 1:.0%} are ignored, because separate runs can vary "
            "that much. `run --rounds`, or --pool on repeated runs, finds smaller ones.",
            "quiet",
        )
    if rows[0].settings:
        yield _settings(comparison)


def _settings(comparison: Comparison) -> Table:
    """Whichever are fewer, cases or settings, run across."""
    rows = comparison.rows
    names = list(rows[0].settings)
    table = [["case", *map(setting_name, names)]]
    table += [[row.label, *(setting(name, row.settings[name]) for name in names)] for row in rows]
    if len(names) > len(rows):
        table = [list(column) for column in zip(*table, strict=True)]
        table[0][0] = "setting"
    return Table(table[0], table[1:], left=len(table[0]))


def _cells(metric: str, figure: Figure | None) -> tuple[str, str, str]:
    if figure is None:
        return NONE, NONE, NONE
    ratio = NONE if figure.ratio is None else times(figure.ratio)
    known = figure.low is not None and figure.high is not None
    interval = f"{times(figure.low or 0)} to {times(figure.high or 0)}" if known else NONE
    return measure(metric, figure.value), ratio, interval
