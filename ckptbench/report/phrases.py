"""The sentences about a case that every kind of report shares."""

from collections.abc import Iterable, Iterator, Sequence

from ckptbench.analysis.caseruns import CaseRun, case_runs
from ckptbench.analysis.caveats import caveat_line
from ckptbench.analysis.resultfile import moment
from ckptbench.analysis.schema import Case, Drill, Result, Spread
from ckptbench.analysis.warnings import warning_kind
from ckptbench.report.document import Line
from ckptbench.report.figures import duration, rate
from ckptbench.units import counted, format_size, listed

_MOST_NAMED = 3
_WHEN_SAVED = {"none": "written", "unknown": "confirmed"}
_BEST_CASE_REASONS = {
    "idle-compute": "the trainer slept (see --compute)",
    "best-case-stall": "no save waited for the one before (see --interval)",
}


def answer(case: Case) -> str:
    if checked := case.verification:
        whole, total = len(checked.in_state("whole")), len(checked.checkpoints)
        return f"Whole checkpoints: {whole:,} of {total:,}."
    if not (drill := case.drill):
        return _timings(case)
    if drill.of_a_job:
        failures = sum(fault.has_failed for fault in drill.faults)
        return f"The job failed {failures} of {counted(len(drill.faults), 'fault')}."
    reached = f"Reached step {drill.final_step:,} after {counted(drill.restarts, 'restart')}"
    goodput = "" if drill.goodput is None else f", with a goodput of {drill.goodput:.1%}"
    state = " The final state is that of a run with no fault." if drill.verified else ""
    return f"{_notices(case, drill)}{reached}{goodput}.{state} {_timings(case)}"


def _notices(case: Case, drill: Drill) -> str:
    outcomes = [f for f in drill.faults if f.saved_in_time is not None]
    if not outcomes:
        return ""
    saved, grace = sum(bool(f.saved_in_time) for f in outcomes), duration(case.config.grace_s)
    text = f"{saved} of {counted(len(outcomes), 'save')} committed within the notice of {grace}"
    margins = [f.margin_s for f in outcomes if f.margin_s is not None]
    if saved == len(outcomes) and margins:
        at_least = "at least " if saved > 1 else ""
        text += f", with {at_least}{duration(min(margins))} to spare"
    if drill.largest_fit_bytes == 0:
        return f"{text}. The step alone outlasts the notice, so no checkpoint would fit. "
    if drill.largest_fit_bytes:
        text += (
            f". At this rate a checkpoint of up to {format_size(drill.largest_fit_bytes)} would fit"
        )
    return f"{text}. "


def _timings(case: Case) -> str:
    summary, parts = case.summary, []
    if drop := summary.drop:
        parts.append(
            f"The steady throughput of {drop.phase}s is {rate(drop.after_mb_s)} MB/s: it fell "
            f"from {rate(drop.before_mb_s)} MB/s at step {drop.from_step:,}, after "
            f"{duration(drop.after_s)} and {format_size(drop.after_bytes)}."
        )
    if summary.stall_s and summary.save_s:
        durable = _WHEN_SAVED.get(case.storage.durability, "durable")
        saves = _time_and_rate(summary.save_s, summary.save_mb_s)
        if case.config.stalls_until_durable:
            parts.append(f"Training waits until each save is {durable}, which takes {saves}.")
        else:
            stall = duration(summary.stall_s.median)
            parts.append(f"Training waits {stall} for each save, which is {durable} after {saves}.")
    if summary.lost_s and not case.config.stalls_until_durable:
        parts.append(f"With its slower steps, training loses {duration(summary.lost_s.median)}.")
    if summary.load_s:
        loads = _time_and_rate(summary.load_s, summary.load_mb_s)
        if has_replicas(case):
            loads = f"{duration(summary.load_s.median)} until the last rank is ready"
        parts.append(f"A load takes {loads}.")
    if case.is_of_users_files or has_replicas(case):
        parts += filter(None, [traffic(case)])
    if case.is_of_users_files:
        return " ".join(parts) or "Nothing was measured."
    if summary.read_amplification and (not case.saves or summary.read_amplification > 1.05):
        parts.append(f"It reads {summary.read_amplification:.2f}× the bytes needed.")
    if summary.load_s and not case.saves:
        steps = list(dict.fromkeys(load.step for load in case.verified_loads))
        noun = "steps" if len(steps) > 1 else "step"
        parts.append(f"Verified: {noun} {listed(steps)}.")
    return " ".join(parts) or "Nothing was measured."


def has_replicas(case: Case) -> bool:
    """Tell whether the ranks together load much more than one checkpoint's bytes."""
    return any((load.needed_bytes or 0) > 1.2 * case.payload_bytes for load in case.loads)


def traffic(case: Case) -> str | None:
    summary = case.summary
    if not summary.read_times_payload:
        return None
    delivered = format_size(summary.read_times_payload * case.payload_bytes)
    text = (
        f"The storage delivered {delivered} for each load, {summary.read_times_payload:.2f}× the "
        f"checkpoint, at {rate(summary.read_mb_s)} MB/s."
    )
    if summary.shares_cache:
        text += " The ranks of a host shared their reads through its page cache."
    return text


def _time_and_rate(times: Spread, mb_s: float | None) -> str:
    """The rate is that of all samples together, so it stands by the median only if they agree."""
    if abs(times.mean - times.median) <= 0.05 * times.median and times.stdev < 0.3 * times.mean:
        return f"{duration(times.median)} ({rate(mb_s)} MB/s)"
    return f"{duration(times.min)} to {duration(times.max)} ({rate(mb_s)} MB/s overall)"


def setting(case: Case) -> str:
    config = case.config
    work = f"{format_size(case.payload_bytes)} in {counted(case.files, 'file')}"
    text = f"{work}, {counted(config.ranks, 'rank')} on {config.device}; {storage(case)}"
    if not config.load_concurrency:
        return text
    save, load = (
        f"{each.concurrency} × {format_size(each.part_size_bytes)}"
        for each in (config, config.for_loads)
    )
    return f"{text}; the warm-up chose {save} in flight for saves, and {load} for loads"


def storage(case: Case, *others: Case) -> str:
    """Describe a case's storage. The others have the same target."""
    info = case.storage
    if case.config.sandbox:
        return f"{case.config.backend} on loopback"
    if info.mount_point:
        modes = dict.fromkeys(each.storage.io_mode for each in (case, *others))
        names = ("O_DIRECT" if mode == "direct" else f"{mode} I/O" for mode in modes)
        return f"{info.filesystem} at {info.mount_point}, {' and '.join(names)}"
    kind = info.filesystem or case.config.backend
    return f"{kind} at {info.endpoint}" if info.endpoint else kind


def origin(result: Result) -> str:
    hosts = result.environment.hosts
    where = hosts[0].name if len(hosts) == 1 else counted(len(hosts), "host")
    text = f"Started {moment(result.started_at):%Y-%m-%d %H:%M %Z}"
    labels = ", ".join(f"{key}={value}" for key, value in result.labels.items())
    text += f" on {where}." if hosts else "."
    if result.joined:
        text += f" Its loads are those of the restore {listed(result.joined)}."
    return text + (f" Labels: {labels}" if labels else "")


def problems(result: Result) -> list[str]:
    faults = [f"{run.case.id}: {run.fault}" for run in case_runs([result]) if run.fault]
    if result.status != "ok" and not any(case.error == result.error for case in result.cases):
        faults.append(f"The run {result.status.replace('interrupted', 'stopped')}: {result.error}")
    return faults


def conditions(caveats: Sequence[str], runs: Sequence[CaseRun]) -> Iterator[Line]:
    """Yield the line that says how the runs were measured, unless it was as in a real job."""
    sentences = [caveat_line(caveats)] if caveats else []
    on_stand_ins = {
        run.case.config.engine.title()
        for run in runs
        if run.warns("cpu-stall") and run.case.config.engine_spec.fakes_cuda_on_cpu
    }
    for engine in sorted(on_stand_ins):
        sentences.append(f"{engine} ran on stand-ins for its CUDA calls.")
    if reasons := _best_case_reasons(runs):
        sentences.append(f"Background saves are a best case: {' and '.join(reasons)}.")
    if sentences:
        yield Line(" ".join(sentences), "wary")


def _best_case_reasons(runs: Sequence[CaseRun]) -> list[str]:
    in_background = [
        run for run in runs if run.case.measured_saves and not run.case.config.strategy_spec.blocks
    ]
    reasons = []
    for code, reason in _BEST_CASE_REASONS.items():
        applies = [run.warns(code) for run in in_background]
        if any(applies):
            reasons.append(reason if all(applies) else f"in some cases {reason}")
    return reasons


def run_warnings(result: Result) -> list[tuple[str, str]]:
    """List a result's warnings. A diagnosis leaves out those that need a whole run."""
    if result.command != "diagnose":
        return warnings(result.cases)
    found = {w.code: w.message for case in result.cases for w in case.warnings}
    return [(code, text) for code, text in found.items() if warning_kind(code).holds_for_trials]


def warnings(cases: Iterable[Case]) -> list[tuple[str, str]]:
    """List each warning's code and text once, with its cases' names unless all have it.

    Those that are true by default are left to `conditions`.
    """
    cases = list(cases)
    holders: dict[str, dict[str, list[str]]] = {}
    for case in cases:
        for warning in case.warnings:
            if not warning_kind(warning.code).is_default:
                by_message = holders.setdefault(warning.code, {})
                by_message.setdefault(warning.message, []).append(case.id)
    has_ceiling = any(case.config.engine_spec.is_ceiling for case in cases)
    lines = []
    for code, messages in holders.items():
        for message, ids in list(messages.items())[:_MOST_NAMED]:
            who = ", ".join(ids) if len(ids) <= _MOST_NAMED else f"{len(ids)} of {len(cases)} cases"
            lines.append((code, message if len(ids) == len(cases) else f"{who}: {message}"))
        if more := sum(map(len, list(messages.values())[_MOST_NAMED:])):
            lines.append((code, f"Likewise in {counted(more, 'more case')}; see the JSON."))
        if code == "client-bound" and not has_ceiling:
            lines[-1] = code, f"{lines[-1][1]} --engine native shows what the storage can do."
    return lines
