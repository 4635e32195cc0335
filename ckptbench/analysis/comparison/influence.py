"""Which metrics a setting can affect. A difference in any other is noise, and has no winner."""

from collections.abc import Sequence

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.figures.metrics import Metric
from ckptbench.analysis.schema import Case
from ckptbench.planning.config import DRILL_FIELDS

_PACE = {"compute", "step_time_s"}
_ONLY_SAVES = {
    *("strategy", "sync_in_stall", "fsync", "interval_s", "save_last", "gather"),
    *("dcp_plan_cache", "dcp_stager", *_PACE, *DRILL_FIELDS),
}
_ONLY_LOADS = {"safetensors_load", "fsspec_cache", "between"}
_OF_THE_TARGET = {
    *("target", "backend", "client", "path", "endpoint", "storage_option", "node_local"),
    *("filesystem", "mount_options", "durability", "cache", "sandbox"),
}
_OF_THE_WRITER = {
    *("concurrency", "part_size_bytes", "direct", "fsync", "file_order", "sync_in_stall"),
    "gather",
    *("data", "dcp_threads", "staging_dir"),
}


def can_affect(settings: Sequence[str], metric: Metric, runs: Sequence[CaseRun]) -> bool:
    """Tell whether these settings could make the runs differ in a metric.

    With no setting, the storage itself may have changed.
    """
    cases = [run.case for run in runs]
    if not settings or any(case.is_of_a_job for case in cases):
        return True
    return not all(_without_effect(metric, case) >= {*settings} for case in cases)


def _without_effect(metric: Metric, case: Case) -> set[str]:
    config, strategy = case.config, case.config.strategy_spec
    if metric.measures == "load":
        # A staged load is a download first. Its strategy thus decides how it reads.
        return _ONLY_SAVES - {"strategy"} if strategy.stages else _ONLY_SAVES
    if metric.measures != "save":
        return set()
    # In a timed run the loads, and the command before each, come between the saves.
    names = _ONLY_LOADS - {"between"} if config.duration_s else set(_ONLY_LOADS)
    if not strategy.snapshots:
        names |= {"dcp_stager"}
    if metric.name == "step_s":  # No save is in flight during these steps.
        return names | _OF_THE_TARGET | _OF_THE_WRITER | _ONLY_SAVES - _PACE | {"engine"}
    if metric.name == "stage_s" or _ends_before_the_target(metric, case):
        names |= _OF_THE_TARGET if strategy.stages else _OF_THE_TARGET | _OF_THE_WRITER
    return names


def _ends_before_the_target(metric: Metric, case: Case) -> bool:
    """Tell whether a metric is only the wait for a snapshot, or for the staging folder."""
    config, strategy = case.config, case.config.strategy_spec
    if not (metric.is_wait and (strategy.snapshots or strategy.stages)):
        return False
    may_wait_for_a_save = config.interval_s is not None or case.drill
    slows_steps = metric.name == "lost_s" and config.compute == "train"
    return not (may_wait_for_a_save or slows_steps)
