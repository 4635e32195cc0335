"""Which measured cases advice can rest on, and why each other one is left out."""

import math
from collections.abc import Sequence

from ckptbench.analysis.caseruns import CaseRun, distinct_names
from ckptbench.commands.advise.cluster import Cluster
from ckptbench.specs.filesystems import HOST_LOCAL


def usable_runs(runs: Sequence[CaseRun]) -> tuple[list[CaseRun], dict[str, str]]:
    usable, left_out = [], {}
    has_durable = any(_is_durable(run) and not (run.fault or _lack(run)) for run in runs)
    for name, run in zip(distinct_names(runs), runs, strict=True):
        if cause := run.fault or _lack(run):
            left_out[name] = cause
        elif has_durable and not _is_durable(run):
            left_out[name] = "its saves are not durable, so a failure would lose them"
        elif run.case.config.is_held_back and not all(r.case.config.is_held_back for r in runs):
            left_out[name] = "fsspec writes each of its files serially, which is no ceiling"
        else:
            usable.append(run)
    return usable, left_out


def on_local_disks(runs: Sequence[CaseRun], cluster: Cluster) -> list[CaseRun]:
    """Pick the runs whose storage belongs to one host, if the job has several hosts."""
    if hosts_of(cluster) == 1:
        return []
    # A run on several hosts has proved that they share its target, whatever rank 0 mounts there.
    shared = {_store(run) for run in runs if run.hosts > 1 and not run.case.config.node_local}
    return [
        run
        for run in runs
        if run.case.config.node_local
        or (run.case.storage.filesystem in HOST_LOCAL and _store(run) not in shared)
    ]


def hosts_of(cluster: Cluster) -> int:
    return math.ceil(cluster.gpus / (cluster.gpus_per_host or cluster.gpus))


def _store(run: CaseRun) -> tuple[str, str]:
    return run.case.config.target, run.place


def _lack(run: CaseRun) -> str | None:
    summary = run.case.summary
    if run.injected:
        return "it had faults injected"
    if not summary.load_mb_s:
        return "it measured no load; give the result of its `restore` too"
    return None if summary.save_mb_s else "it measured no save"


def _is_durable(run: CaseRun) -> bool:
    return run.case.storage.durability != "none"
