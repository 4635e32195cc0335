"""Results: each case's answer, then its figures, then all side by side."""

from collections.abc import Iterator, Sequence

from ckptbench.analysis.caseruns import CaseRun, case_runs, distinct_names
from ckptbench.analysis.metrics import HEADLINES, METRICS, Metric
from ckptbench.analysis.schema import Case, Drill, HostSummary, Leftovers, Result, Spread
from ckptbench.report import phrases
from ckptbench.report.document import Block, Heading, Line, Table
from ckptbench.report.figures import NONE, duration, percent, rate
from ckptbench.units import counted, format_size

# These take no time on most file systems. The JSON has them all.
_MINOR_OPS = ("allocate", "close", "open", "rename", "stat")
_MINOR_S = 0.01
_MOST_HOSTS = 16


def measured(result: Result) -> Iterator[Block]:
    """Show the figures alone, for a command that tells its warnings on standard error."""
    cases = [
        case for case in result.cases if case.summary.save_s or case.summary.load_s or case.drill
    ]
    for case in cases:
        yield Heading(case.id if case.status == "ok" else f"{case.id} ({case.status})")
        yield Line(phrases.answer(case))
        yield Line(phrases.setting(case), "quiet")
        yield from details(case)
    if cases and len(result.cases) > 1:
        yield overview(case_runs([result]))


def saved(results: Sequence[Result]) -> Iterator[Block]:
    """Show saved results, with their origin, their problems and their warnings."""
    for result in results:
        yield Heading(f"Run {result.run_id}")
        yield Line(phrases.origin(result), "quiet")
        yield from (Line(problem, "bad") for problem in phrases.problems(result))
        yield from measured(result)
        for code, message in phrases.warnings(result.cases):
            yield Line(f"warning ({code}): {message}", "wary")


def details(case: Case) -> Iterator[Table]:
    s = case.summary
    totals = {
        "save_s": (s.save_mb_s, s.save_first_rank_s, s.save_last_rank_s),
        "load_s": (s.load_mb_s, s.load_first_rank_s, s.load_last_rank_s),
    }
    rows = [
        _row(metric.label, metric.spread(case), *totals.get(metric.name, ()))
        for metric in METRICS.values()
        if metric.label
    ]
    headers = ("", "median", "min", "max", "MB/s", "first rank", "last rank")
    if any(rows):
        yield Table(headers, [row for row in rows if row])
    if top := case.ceiling:
        reached = (("save", top.save_mb_s, top.save_share), ("load", top.load_mb_s, top.load_share))
        cells = [(name, rate(mb_s), percent(share)) for name, mb_s, share in reached if mb_s]
        yield Table(("with no storage", "MB/s", "reached"), cells)
    if case.drill and case.drill.faults:
        yield _faults(case.drill)
    if len(s.hosts) > 1:
        yield _hosts(s.hosts)
    if s.latencies:
        yield _latencies(case)


def overview(runs: Sequence[CaseRun]) -> Table:
    """Set the cases side by side, with the headline times that any of them has."""
    sound = [run.case for run in runs if not run.fault]
    times = [m for m in HEADLINES if m.gated or any(m.spread(case) for case in sound)]
    headers = ("case", *(metric.label for metric in times), "save MB/s", "load MB/s")
    named = zip(distinct_names(runs), runs, strict=True)
    return Table(headers, [(name, *_medians(run, times)) for name, run in named])


def _medians(run: CaseRun, times: Sequence[Metric]) -> Sequence[str]:
    case = run.case
    if run.fault:
        return "unverified" if case.status == "ok" else case.status, *[NONE] * (len(times) + 1)
    medians = (duration(s.median) if (s := metric.spread(case)) else NONE for metric in times)
    return *medians, rate(case.summary.save_mb_s), rate(case.summary.load_mb_s)


def _row(
    name: str,
    times: Spread | None,
    mb_s: float | None = None,
    first_s: float | None = None,
    last_s: float | None = None,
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
    return Table(("request", "size", "count", "p50", "p95", "p99"), rows, left=2)


def _hosts(hosts: Sequence[HostSummary]) -> Table:
    slowest = sorted(hosts, key=lambda host: -(host.save_s or host.load_s or 0))[:_MOST_HOSTS]
    rows = [
        (
            h.name,
            str(h.ranks),
            duration(h.save_s),
            duration(h.load_s),
            rate(h.save_mb_s),
            rate(h.load_mb_s),
        )
        for h in slowest
    ]
    title = "host" if len(slowest) == len(hosts) else f"slowest of {len(hosts)} hosts"
    return Table((title, "ranks", "save", "load", "save MB/s", "load MB/s"), rows)


def _faults(drill: Drill) -> Table:
    rows = [
        (
            f"{fault.kind or 'unplanned'} at {fault.step}",
            *map(duration, (fault.detect_s, fault.restart_s, fault.load_s, fault.recovery_s)),
            *(NONE if n is None else f"{n:,}" for n in (fault.resumed_from_step, fault.steps_lost)),
            _left(fault.left),
        )
        for fault in drill.faults
    ]
    return Table(
        ("fault", "detect", "restart", "load", "recovery", "resumed", "redone", "torn"), rows
    )


def _left(left: Leftovers | None) -> str:
    if left is None:
        return NONE
    parts = [format_size(left.torn_bytes)] * bool(left.torn_steps)
    return (
        ", ".join(parts + [counted(left.open_uploads, "upload")] * bool(left.open_uploads))
        or "nothing"
    )
