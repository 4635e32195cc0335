"""The JSON of github-action-benchmark's `customSmallerIsBetter` tool."""

from collections.abc import Sequence

from ckptbench.analysis.caseruns import case_runs, distinct_names
from ckptbench.analysis.figures.metrics import GATED
from ckptbench.analysis.schema import Result
from ckptbench.report import phrases
from ckptbench.report.formats.jsonfile import to_json


def to_github_benchmark(results: Sequence[Result]) -> str:
    runs = [run for run in case_runs(results) if not run.fault]
    entries = [
        {
            "name": f"{name} {metric.name}",
            "unit": "s",
            "value": times.median,
            "range": f"± {times.stdev:.3g}",
            "extra": phrases.setting(run.case),
        }
        for name, run in zip(distinct_names(runs), runs, strict=True)
        for metric in GATED
        if metric.phase and (times := metric.spread(run.case))
    ]
    return to_json(entries)
