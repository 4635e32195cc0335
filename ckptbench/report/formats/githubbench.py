"""The JSON of github-action-benchmark's `customSmallerIsBetter` tool."""

from collections.abc import Sequence

from ckptbench.analysis.metrics import DEFAULT_METRICS
from ckptbench.analysis.runs import distinct_names, runs_of
from ckptbench.analysis.schema import Result
from ckptbench.report import phrases
from ckptbench.report.formats.jsonfile import to_json


def to_github_benchmark(results: Sequence[Result]) -> str:
    runs = [run for run in runs_of(results) if not run.fault]
    entries = [
        {
            "name": f"{name} {metric}",
            "unit": "s",
            "value": times.median,
            "range": f"± {times.stdev:.3g}",
            "extra": phrases.setting(run.case),
        }
        for name, run in zip(distinct_names(runs), runs, strict=True)
        for metric in DEFAULT_METRICS
        if (times := getattr(run.case.summary, metric))
    ]
    return to_json(entries)
