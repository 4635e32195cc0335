"""The metrics of Ray's checkpoint release test: means over ranks, as flat `TARGET/NAME` keys."""

import statistics
from collections import Counter
from collections.abc import Sequence

from ckptbench.analysis.caseruns import case_runs, distinct_names
from ckptbench.analysis.figures.summary import rate_mb_s
from ckptbench.analysis.schema import Case, Result
from ckptbench.report.formats.jsonfile import to_json
from ckptbench.units import MB


def to_ray_metrics(results: Sequence[Result]) -> str:
    """Write each target's first case under its name. With several, each is under its id too."""
    runs = [run for run in case_runs(results) if not run.fault]
    counts = Counter(run.case.config.target for run in runs)
    named: dict[str, Case] = {}
    for name, run in zip(distinct_names(runs), runs, strict=True):
        target = run.case.config.target
        named.setdefault(target or run.case.config.backend, run.case)
        if counts[target] > 1:
            named[name] = run.case
    return to_json(
        {f"{name}/{key}": v for name, case in named.items() for key, v in _metrics(case).items()}
    )


def _metrics(case: Case) -> dict[str, float | None]:
    """Map a case to Ray's names. `save_to_disk` is the staging or the snapshot, if any."""
    saves = [rank for save in case.measured_saves for rank in save.ranks]
    loads = [rank for load in case.verified_loads for rank in load.ranks]
    phases = {
        "save_to_disk": [rank.snapshot_s for rank in saves],
        "report": [max(rank.done_s - rank.snapshot_s, 0) for rank in saves]
        or [save.save_s for save in case.measured_saves if save.save_s is not None],
        "load": [rank.done_s for rank in loads] or [load.load_s for load in case.verified_loads],
    }
    rank_bytes = case.payload_bytes / max(case.config.ranks, 1)
    metrics: dict[str, float | None] = {"checkpoint_size_mb": rank_bytes / MB}
    for name, times in phases.items():
        if times:
            metrics[f"{name}_avg_s"] = statistics.fmean(times)
            metrics[f"{name}_speed_mbps"] = rate_mb_s(rank_bytes, statistics.fmean(times))
    return metrics
