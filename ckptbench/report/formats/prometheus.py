"""Prometheus' text format, for a Pushgateway or the node exporter's textfile collector."""

import re
from collections.abc import Iterator, Sequence

from ckptbench.analysis.metrics import METRICS
from ckptbench.analysis.runs import Run, runs_of
from ckptbench.analysis.schema import Result
from ckptbench.report.document import printable
from ckptbench.units import MB

Labels = dict[str, str]

_SETTINGS = ("target", "backend", "workload", "engine", "strategy", "ranks", "device")
_FIGURES = {
    "stall_s": ("stall_seconds", "Median time that training waited for a save."),
    "save_s": ("save_seconds", "Median time until a checkpoint was durable."),
    "load_s": ("load_seconds", "Median time of a cold load."),
    "lost_s": ("lost_seconds", "Median training time lost to a checkpoint."),
    "goodput": ("goodput_ratio", "A drill's useful step time over its wall time."),
    "recovery_s": ("recovery_seconds", "Median time from a fault until training went on."),
    "save_mb_s": ("save_bytes_per_second", "Payload saved over the time taken."),
    "load_mb_s": ("load_bytes_per_second", "Payload loaded over the time taken."),
    "peak_host_bytes": ("peak_host_bytes", "Peak host memory of a rank."),
    "peak_device_bytes": ("peak_device_bytes", "Peak device memory of a rank."),
}
_HELP = dict(_FIGURES.values()) | {
    "success": "1 if the case ended well and every load was verified.",
    "last_run_timestamp_seconds": "When the run started.",
    "payload_bytes": "One checkpoint, over all ranks.",
    "retries": "Requests that were retried.",
    "request_latency_seconds": "Percentiles of the successful requests.",
}


def to_prometheus(results: Sequence[Result]) -> str:
    """A series holds one value, so of runs with equal labels the newest is given."""
    newest = {}
    for run in sorted(runs_of(results), key=lambda run: run.started):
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


def _samples(run: Run) -> Iterator[tuple[str, Labels, float]]:
    case = run.case
    yield "success", {}, int(not run.fault)
    yield "last_run_timestamp_seconds", {}, run.started.timestamp()
    if run.fault:
        return
    yield "payload_bytes", {}, case.payload_bytes
    yield "retries", {}, case.summary.retries
    for key, (name, _) in _FIGURES.items():
        metric = METRICS[key]
        if (cost := metric.cost(case)) is not None:
            yield name, {}, metric.value(cost, case) * (MB if metric.unit == "mb_s" else 1)
    for entry in case.summary.latencies:
        request = {"phase": entry.phase, "op": entry.op, "size": entry.size_class}
        for rank, seconds in (("50", entry.p50_s), ("95", entry.p95_s), ("99", entry.p99_s)):
            yield "request_latency_seconds", request | {"percentile": rank}, seconds


def _labels(run: Run) -> Labels:
    labels = {"case": run.case.id, "sandbox": str(run.sandbox).lower()}
    labels |= {name: str(getattr(run.case.config, name)) for name in _SETTINGS}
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
