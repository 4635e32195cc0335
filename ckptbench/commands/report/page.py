"""Results: a case's answer and figures, or a sweep's conclusions and one table."""

from collections.abc import Iterator, Sequence

from ckptbench.analysis.caseruns import CaseRun, case_runs
from ckptbench.analysis.caveats import caveats
from ckptbench.analysis.comparison.axes import labels_of
from ckptbench.analysis.comparison.compare import compare
from ckptbench.analysis.figures.bottleneck import NEAR_CEILING
from ckptbench.analysis.figures.endpoints import endpoint_rates
from ckptbench.analysis.figures.metrics import HEADLINES, METRICS, Metric
from ckptbench.analysis.schema import Case, Drill, HostSummary, Leftovers, Result, Spread
from ckptbench.commands import actions
from ckptbench.commands.diagnose import page as diagnosis
from ckptbench.commands.fixcode import fix_code
from ckptbench.commands.report.views import view_of
from ckptbench.report import phrases
from ckptbench.report.conclusions import opening
from ckptbench.report.document import Block, Heading, Line, Table
from ckptbench.report.figures import NONE, duration, rate, times
from ckptbench.units import counted, format_size

# These take no time on most file systems. The JSON has them all.
_MINOR_OPS = ("allocate", "close", "open", "rename", "stat")
_MINOR_S = 0.01
_MOST_HOSTS = 16


def measured(result: Result, *, in_detail: bool = False) -> Iterator[Block]:
    """Show the figures alone, for a command that tells its warnings on standard error."""
    if result.diagnosis:
        yield from diagnosis.page(result, result.diagnosis)
    if result.command == "diagnose" and not in_detail:
        return
    runs = case_runs([result])
    if view := view_of(runs):
        yield from view.page(runs)
        if in_detail and view.has_details:
            yield from (block for run in runs for block in _with_heading(run.case))
        return
    shown = [r for r in runs if r.case.summary.save_s or r.case.summary.load_s or r.case.drill]
    is_sweep = sum(not run.fault for run in runs) > 1
    if is_sweep and not result.diagnosis:
        yield from opening(compare(runs), runs)
    if shown and len(runs) > 1:
        yield from overview(runs)
    if is_sweep and not in_detail:
        return
    for run in shown:
        case = run.case
        yield Heading(case.id if case.status == "ok" else f"{case.id} ({case.status})")
        yield Line(phrases.answer(case))
        if not is_sweep:
            yield from phrases.conditions(caveats([run]), [run])
        yield Line(phrases.setting(case), "quiet")
        yield from details(case)


def _with_heading(case: Case) -> Iterator[Block]:
    yield Heading(case.id)
    yield from details(case)


def saved(results: Sequence[Result], *, in_detail: bool = True) -> Iterator[Block]:
    """Show saved results, with their problems, their origin and their warnings."""
    if evidence := actions.evidence_in(results):
        yield from actions.page(evidence)
        if not in_detail:
            others = (each for each in results if each.command != "drill" or not each.cases)
            yield from (Line(text, "bad") for each in others for text in phrases.problems(each))
            yield Line("--details also shows each result by itself.", "quiet")
            return
    for result in results:
        yield from (Line(problem, "bad") for problem in phrases.problems(result))
        yield from measured(result, in_detail=in_detail)
        yield Heading(f"Run {result.run_id}")
        yield Line(phrases.origin(result), "quiet")
        for code, message in phrases.run_warnings(result):
            yield Line(f"warning ({code}): {message}", "wary")
        yield from (block for case in result.cases if case.job for block in fix_code(case))


def details(case: Case) -> Iterator[Block]:
    s = case.summary
    totals = {
        "save_s": (s.save_mb_s, s.save_first_rank_s, s.save_last_rank_s),
        "load_s": (s.load_mb_s, s.load_first_rank_s, s.load_last_rank_s),
    }
    rows = [
        _row(metric.label, metric.spread(case), *totals.get(metric.name, ()))
        for metric in METRICS.values()
        if metric.label and not _is_whole_save(metric, case)
    ]
    headers = ("", "median", "min", "max", "mean MB/s", "first rank", "last rank")
    if any(rows):
        yield Table(headers, [row for row in rows if row])
    for phase in ("save", "load"):
        mb_s = getattr(case.ceiling, f"{phase}_mb_s", None)
        share = getattr(case.ceiling, f"{phase}_share", None)
        if mb_s and share:
            limit = "ckptbench may have been" if share > NEAR_CEILING else "ckptbench was not"
            yield Line(
                f"With no storage, {phase}s run at {rate(mb_s)} MB/s. That is {times(1 / share)} "
                f"as fast, so {limit} the limit."
            )
    if case.drill and any(fault.kind == "preempt" for fault in case.faults):
        yield _notices(case.drill)
    if case.drill and case.drill.faults:
        yield _faults(case.drill)
    if len(s.hosts) > 1:
        yield _hosts(s.hosts)
    if rows := _endpoint_rows(case):
        yield Table(("endpoint", "phase", "requests", "of the bytes", "MB/s a request"), rows, 2)
    if s.latencies:
        yield _latencies(case)


def overview(runs: Sequence[CaseRun]) -> Iterator[Block]:
    """Set the cases side by side, with the headline times that any of them has."""
    sound = [run.case for run in runs if not run.fault]
    shown = [m for m in HEADLINES if m.gated or any(m.spread(case) for case in sound)]
    headers = ("case", *(metric.label for metric in shown), "save MB/s", "load MB/s")
    has_replicas = any(map(phrases.has_replicas, sound))
    has_frameworks = any(not run.case.config.engine_spec.is_ceiling for run in runs)
    rows = []
    for name, run in zip(labels_of(runs), runs, strict=True):
        is_yardstick = has_frameworks and run.case.config.is_a_ceiling
        row = [f"{name} (ceiling)" if is_yardstick else name, *_medians(run, shown)]
        if has_replicas:
            row.append(NONE if run.fault else rate(run.case.summary.read_mb_s))
        rows.append(row)
    yield Table((*headers, "read MB/s") if has_replicas else headers, rows)
    yield Line("Times are medians. MB/s is the total bytes divided by the total time.", "quiet")


def _medians(run: CaseRun, shown: Sequence[Metric]) -> Sequence[str]:
    case = run.case
    if run.fault:
        status = "unverified" if case.status == "ok" else case.status
        return [status] + [NONE] * (len(shown) + 1)
    medians = [_median(metric, case) for metric in shown]
    return *medians, rate(case.summary.save_mb_s), rate(case.summary.load_mb_s)


def _median(metric: Metric, case: Case) -> str:
    if _is_whole_save(metric, case):
        return "= save"
    spread = metric.spread(case)
    return duration(spread.median if spread else None)


def _is_whole_save(metric: Metric, case: Case) -> bool:
    """Under `sync` the stall is the save and one more barrier, which would read as a paradox."""
    blocks = case.config.stalls_until_durable and not case.job
    return metric.is_wait and bool(case.saves) and blocks


def _row(
    name: str,
    spread: Spread | None,
    mb_s: float | None = None,
    first_s: float | None = None,
    last_s: float | None = None,
) -> Sequence[str]:
    if spread is None:
        return ()
    cells = map(duration, (spread.median, spread.min, spread.max))
    return name, *cells, rate(mb_s), duration(first_s), duration(last_s)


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


def _endpoint_rows(case: Case) -> list[Sequence[str]]:
    return [
        (each.endpoint, phase, f"{each.requests:,}", f"{each.share:.0%}", rate(each.request_mb_s))
        for phase in ("save", "load")
        for each in endpoint_rates(case, phase)[:_MOST_HOSTS]
    ]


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


def _notices(drill: Drill) -> Table:
    def margin(seconds: float | None) -> str:
        return f"about {duration(-seconds)} short" if seconds and seconds < 0 else duration(seconds)

    rows = [
        (
            f"step {fault.step}",
            {True: "yes", False: "no", None: NONE}[fault.saved_in_time],
            duration(fault.agreed_s),
            duration(fault.waited_s),
            margin(fault.margin_s),
        )
        for fault in drill.faults
        if fault.kind == "preempt"
    ]
    return Table(("notice", "saved in time", "end of step", "save in flight", "margin"), rows)


def _left(left: Leftovers | None) -> str:
    if left is None:
        return NONE
    parts = []
    if left.torn_steps:
        parts.append(format_size(left.torn_bytes))
    if left.open_uploads:
        parts.append(counted(left.open_uploads, "upload"))
    return ", ".join(parts) or "nothing"
