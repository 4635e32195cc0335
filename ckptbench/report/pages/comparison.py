"""A comparison: the conclusion, the settings that differ, and the ratios."""

from collections.abc import Iterator

from ckptbench.analysis.compare import CLEAR_LEAD, Comparison, Figure, Lead
from ckptbench.analysis.metrics import METRICS
from ckptbench.report.document import Block, Heading, Line, Table
from ckptbench.report.figures import NONE, measure, setting, setting_name, times


def page(comparison: Comparison) -> Iterator[Block]:
    rows = comparison.rows
    yield Heading(conclusion(comparison))
    if {"target", "strategy"} <= set(rows[0].settings) and not all(comparison.leads.values()):
        strategy = rows[0].settings["strategy"]
        yield Line(f"To weigh the stores alone, pick one strategy: --case {strategy}", "wary")
    for name, fault in comparison.left_out.items():
        yield Line(f"Left out: {name}: {fault}", "wary")
    if rows[0].settings:
        yield _settings(comparison)
    else:
        yield Line("No setting differs: any lead is noise, or a change in the storage.", "wary")
    for metric in comparison.metrics:
        cells = [(row.name, *_cells(metric, row.figures.get(metric))) for row in rows]
        per_byte = comparison.per_byte and METRICS[metric].per_byte and METRICS[metric].unit == "s"
        ratio = "ratio a byte" if per_byte else "ratio"
        yield Table(("case", metric, ratio, "95% interval"), cells)
    yield Line(f"Ratios are to {rows[0].name}.", "quiet")
    if not comparison.pooled:
        yield Line(
            "A single run's interval comes from its iterations, and runs differ by more than that. "
            f"So a lead must be {CLEAR_LEAD - 1:.0%} too; --pool measures it from repeated runs.",
            "quiet",
        )


def conclusion(comparison: Comparison) -> str:
    won: dict[str, list[str]] = {}
    for metric, lead in comparison.leads.items():
        if lead:
            won.setdefault(lead.name, []).append(_claim(metric, lead))
    volatile = {row.name for row in comparison.rows if not row.durable}
    clauses = [
        f"{name} {' and '.join(claims)}{', but its saves are not durable' * (name in volatile)}"
        for name, claims in won.items()
    ]
    if not clauses:
        return f"No case is clearly ahead in {_listed(comparison.metrics)}."
    if open_ones := [metric for metric, lead in comparison.leads.items() if not lead]:
        clauses.append(f"none is clearly ahead in {_listed(open_ones)}")
    return "; ".join(clauses) + (", byte for byte." if comparison.per_byte else ".")


def _listed(metrics: list[str]) -> str:
    *others, last = (METRICS[name].noun for name in metrics)
    return f"{', '.join(others)} or {last}" if others else last


def _claim(metric: str, lead: Lead) -> str:
    return f"{METRICS[metric].praise or f'has the best {metric}'} (by {times(lead.factor)})"


def _settings(comparison: Comparison) -> Table:
    """Whichever are fewer, cases or settings, run across."""
    rows = comparison.rows
    names = list(rows[0].settings)
    table = [["case", *map(setting_name, names)]]
    table += [[row.name, *(setting(name, row.settings[name]) for name in names)] for row in rows]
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
