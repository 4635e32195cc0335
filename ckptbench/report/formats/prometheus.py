"""Prometheus' text format, for a Pushgateway or the node exporter's textfile collector."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import get_args

from ckptbench.analysis.caseruns import CaseRun, case_runs
from ckptbench.analysis.figures.metrics import METRICS
from ckptbench.analysis.schema import Case, RecordedJob, Result, Verification
from ckptbench.analysis.schema.verification import CheckpointState
from ckptbench.report.document import printable
from ckptbench.units import MB

Labels = dict[str, str]

_MOST_SILENCE = timedelta(minutes=5)
_SETTINGS = ("target", "backend", "workload", "engine", "strategy", "ranks", "device")
_HELP = dict(metric.exported for metric in METRICS.values() if metric.exported) | {
    "success": "1 if the case succeeded and every load was verified, or its job is healthy.",
    "running": "1 while a recorded job is running.",
    "last_run_timestamp_seconds": "When the run started.",
    "payload_bytes": "One checkpoint, over all ranks.",
    "checkpoint_last_durable_timestamp_seconds": (
        "When a recorded job's newest durable checkpoint became durable, or 0 if none was seen to."
    ),
    "saves": "The checkpoints that a recorded job has saved.",
    "saved_bytes": "Their bytes together.",
    "stalled_seconds": "Their stalls together.",
    "unfinished_saves": "Its saves that failed, were cut off, or are in progress.",
    "restarts": "How often it was started again.",
    "retries": "Requests that were retried.",
    "request_latency_seconds": "Percentiles of the successful requests.",
    "checkpoints": "The checkpoints that verify found in each state.",
    "broken_pointers": "Files such as latest that name a missing or damaged checkpoint.",
    "newest_whole_checkpoint_timestamp_seconds": "When it was written, or 0 if none is whole.",
    "newest_whole_checkpoint_step": "Its training step.",
}


def to_prometheus(results: Sequence[Result]) -> str:
    """Write the metrics. A series holds one value, so of equal labels the newest run counts."""
    newest = {}
    for run in sorted(case_runs(results), key=lambda run: run.started):
        newest[_braced(_labels(run))] = run
    series: dict[str, list[str]] = {}
    for run in newest.values():
        for name, more, value in _samples(run):
            line = f"ckptbench_{name}{_braced(_labels(run) | more)} {value!r}\n"
            series.setdefault(name, []).append(line)
    return "".join(
        f"# HELP ckptbench_{name} {_HELP[name]}\n# TYPE ckptbench_{name} gauge\n{''.join(lines)}"
        for name, lines in series.items()
    )


def _samples(run: CaseRun) -> Iterator[tuple[str, Labels, float]]:
    case = run.case
    is_running = _is_running(case)
    yield "success", {}, int(is_running or not run.fault)
    if case.job:
        yield "running", {}, int(is_running)
        yield from _of_a_job(case, case.job)
    yield "last_run_timestamp_seconds", {}, run.started.timestamp()
    if case.verification:
        yield from _of_a_verification(case.verification)
        return
    if run.fault and not (is_running and case.saves):
        return
    yield "payload_bytes", {}, case.payload_bytes
    yield "retries", {}, case.summary.retries
    for metric in METRICS.values():
        if metric.exported and (cost := metric.cost(case)) is not None:
            yield (
                metric.exported[0],
                {},
                metric.value(cost, case) * (MB if metric.unit == "mb_s" else 1),
            )
    for entry in case.summary.latencies:
        request = {"phase": entry.phase, "op": entry.op, "size": entry.size_class}
        for rank, seconds in (("50", entry.p50_s), ("95", entry.p95_s), ("99", entry.p99_s)):
            yield "request_latency_seconds", request | {"percentile": rank}, seconds


def _of_a_job(case: Case, job: RecordedJob) -> Iterator[tuple[str, Labels, float]]:
    durable = (
        save.started_at.timestamp() + save.save_s
        for save in case.saves
        if save.started_at and save.save_s is not None
    )
    yield "checkpoint_last_durable_timestamp_seconds", {}, max(durable, default=0)
    yield "saves", {}, len(case.saves)
    yield "saved_bytes", {}, sum(save.stored_bytes or 0 for save in case.saves)
    yield "stalled_seconds", {}, sum(save.stall_s for save in case.saves)
    yield "unfinished_saves", {}, job.unfinished_saves
    yield "restarts", {}, max(job.attempts - 1, 0)


def _of_a_verification(verification: Verification) -> Iterator[tuple[str, Labels, float]]:
    for state in get_args(CheckpointState):
        yield "checkpoints", {"state": state}, len(verification.in_state(state))
    yield "broken_pointers", {}, len(verification.pointer_flaws)
    newest = verification.newest
    written_s = newest.written_at.timestamp() if newest and newest.written_at else 0
    yield "newest_whole_checkpoint_timestamp_seconds", {}, written_s
    if newest and newest.step is not None:
        yield "newest_whole_checkpoint_step", {}, newest.step


def _is_running(case: Case) -> bool:
    """A recorder that is killed leaves a result that says so too, but does not renew it."""
    alive_at = case.job.alive_at if case.job else None
    return alive_at is not None and datetime.now(UTC) - alive_at < _MOST_SILENCE


def _labels(run: CaseRun) -> Labels:
    labels = {"case": run.case.id, "sandbox": str(run.sandbox).lower()}
    labels |= {name: str(getattr(run.case.config, name)) for name in _SETTINGS}
    if run.case.verification:
        labels = {"case": run.case.id, "place": run.case.location}
    for key, value in run.result.labels.items():
        name = "label_" + re.sub(r"\W", "_", key, flags=re.ASCII)
        while name in labels:
            name += "_"
        labels[name] = value
    return labels


def _braced(labels: Labels) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})
    pairs = (f'{name}="{printable(text).translate(escapes)}"' for name, text in labels.items())
    return f"{{{','.join(pairs)}}}"
