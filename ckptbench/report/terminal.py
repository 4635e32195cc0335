"""A result for the terminal: each case's answer, then its figures, then all side by side."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table

from ckptbench.analysis.schema import Case, Result, Spread
from ckptbench.report import phrases
from ckptbench.report.tables import NONE, duration, line, rate, table

OVERVIEW_HEADERS = ("case", "stall", "save", "load", "save MB/s", "load MB/s")
# These take no time on most file systems. The JSON has them all.
_MINOR_OPS = ("allocate", "close", "rename")
_MINOR_S = 0.01


def render(result: Result) -> Iterator[RenderableType]:
    measured = [case for case in result.cases if case.summary.save_s or case.summary.load_s]
    for case in measured:
        yield line(case.id if case.status == "ok" else f"{case.id} ({case.status})", "bold")
        yield line(phrases.answer(case))
        yield line(phrases.setting(case), "dim")
        yield from ("", _figures(case), "")
        if case.summary.latencies:
            yield from (_latencies(case), "")
    if measured and len(result.cases) > 1:
        yield from (table(OVERVIEW_HEADERS, map(overview_row, result.cases)), "")


def overview_row(case: Case) -> Sequence[str]:
    summary = case.summary
    if case.status != "ok":
        return case.id, case.status, *[NONE] * 4
    spreads = summary.stall_s, summary.save_s, summary.load_s
    medians = (duration(spread.median) if spread else NONE for spread in spreads)
    return case.id, *medians, rate(summary.save_mb_s), rate(summary.load_mb_s)


def _figures(case: Case) -> Table:
    s = case.summary
    rows = [
        _row("stall", s.stall_s, None, None, None),
        _row("save", s.save_s, s.save_mb_s, s.save_first_rank_s, s.save_last_rank_s),
        _row("load", s.load_s, s.load_mb_s, s.load_first_rank_s, s.load_last_rank_s),
    ]
    headers = ("", "median", "min", "max", "MB/s", "first rank", "last rank")
    return table(headers, filter(None, rows))


def _row(
    name: str, times: Spread | None, mb_s: float | None, first_s: float | None, last_s: float | None
) -> Sequence[str]:
    if times is None:
        return ()
    spread = map(duration, (times.median, times.min, times.max))
    return name, *spread, rate(mb_s), duration(first_s), duration(last_s)


def _latencies(case: Case) -> Table:
    rows = [
        (
            entry.op,
            "" if entry.size_class == "none" else entry.size_class,
            f"{entry.count:,}",
            *map(duration, (entry.p50_s, entry.p95_s, entry.p99_s)),
        )
        for entry in case.summary.latencies
        if entry.op not in _MINOR_OPS or entry.p50_s > _MINOR_S
    ]
    return table(("request", "size", "count", "p50", "p95", "p99"), rows, left=2)
