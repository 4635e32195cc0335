"""What a recorded job tells of the cluster, and what its checkpoints cost as it runs today."""

import math
from collections.abc import Sequence

from msgspec import Struct, structs

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.commands.advise.cluster import Cluster, Forecast, forecast
from ckptbench.commands.record.page import usual_loss_s
from ckptbench.commands.record.restarts import usual_restart
from ckptbench.errors import UsageError


class Today(Struct, kw_only=True):
    """The recorded job's own times and pace, at the cluster's rate of failures."""

    engine: str
    ranks: int
    checkpoint_size_bytes: int
    has_resume: bool
    is_durable_seen: bool
    forecast: Forecast


def the_recording(runs: Sequence[CaseRun]) -> CaseRun | None:
    recordings = [run for run in runs if run.case.job and run.case.saves]
    if len(recordings) > 1:
        raise UsageError("advice is for one job, and these results hold several recordings")
    return recordings[0] if recordings else None


def is_of_its_size(run: CaseRun, cluster: Cluster) -> bool:
    """Tell whether the recording's own times can stand beside the forecasts."""
    return math.isclose(run.case.payload_bytes, cluster.checkpoint_size_bytes or 0, rel_tol=0.2)


def start_outside_the_load_s(run: CaseRun) -> float:
    """A restart takes this long on any store, once the scheduler has started the job."""
    restart = usual_restart(run.case.job) if run.case.job else None
    return restart.total_s - restart.load_s if restart else 0.0


def today(run: CaseRun, cluster: Cluster) -> Today:
    case, summary = run.case, run.case.summary
    assert case.job
    cost_s = max(usual_loss_s(case), 1e-6)
    save_s = summary.save_s.median if summary.save_s else cost_s
    load_s = summary.load_s.median if summary.load_s else 0.0
    return Today(
        engine=case.config.engine,
        ranks=case.config.ranks,
        checkpoint_size_bytes=case.payload_bytes,
        has_resume=bool(summary.load_s),
        is_durable_seen=bool(summary.save_s),
        forecast=forecast(cluster, cost_s, save_s, load_s, interval_s=case.job.between_s),
    )


def with_gpus_per_host(cluster: Cluster, runs: Sequence[CaseRun]) -> Cluster:
    """Take a host's GPUs from whatever ran on GPUs, the recording first. Or else ask."""
    if cluster.gpus_per_host:
        return cluster
    for run in sorted(runs, key=lambda run: not run.case.job):
        on_each_host = math.ceil(run.case.config.ranks / run.hosts)
        is_whole_job = run.case.config.ranks == cluster.gpus
        gpus = [len(host.gpus) for host in run.result.environment.hosts if host.gpus]
        if is_whole_job or (run.case.job and run.case.config.device == "cuda"):
            return structs.replace(cluster, gpus_per_host=on_each_host)
        if gpus:
            return structs.replace(cluster, gpus_per_host=max(gpus))
    raise UsageError("give the GPUs of each host, such as --gpus-per-host 8; no result tells them")
