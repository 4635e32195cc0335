"""Replay a workload that a known stack wrote: that stack as it saves, and the ceiling beside it."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptbench.planning.config import SETTINGS
from ckptbench.specs.engines import ENGINES, NATIVE, engine_title, is_option_of_another
from ckptbench.specs.strategies import ASYNC, SYNC, strategy_spec
from ckptbench.units import format_duration
from ckptbench.workloads.kinds import Habits, Model, RecordedFiles, Workload
from ckptbench.workloads.recording import OF_THE_BASE, base_model_of

MOST_INTERVAL_S = 60.0
"""A job's longer pace is not waited for."""
MOST_RANKS_BY_DEFAULT = 8

Given = dict[str, Any]


def replays(
    workload: Workload, defaults: Given, chosen: Mapping[str, Any], *, with_ceiling: bool
) -> Iterator[tuple[Given, Given]]:
    """Yield the settings of each sweep, and those among them that the job has decided."""
    habits = workload.habits
    if not habits or chosen.get("stream"):
        yield defaults | dict(chosen), {}
        return
    own = replaying_engine(habits)
    with_ceiling = with_ceiling and not workload.name.endswith(OF_THE_BASE)
    engines = chosen.get("engine") or ((own, NATIVE.name) if with_ceiling else (own,))
    for engine in engines:
        decided: Given = {"engine": engine}
        if "layout" in dict(habits.settings):
            decided["layout"] = dict(habits.settings)["layout"]
        if engine == own:
            decided |= _as_the_job_saves(habits, engine)
        elif "engine" not in chosen:
            decided["strategy"] = SYNC.name
        swept = {f: (value,) if SETTINGS[f].sweep else value for f, value in decided.items()}
        yield defaults | swept | dict(chosen) | {"engine": (engine,)}, decided


def base_models(workloads: Mapping[str, Workload]) -> dict[str, Workload]:
    """A job whose restart is slowed by reading a base model has that read replayed too."""
    slowed = {typed: w for typed, w in workloads.items() if w.habits and w.habits.base_bytes}
    return {typed + OF_THE_BASE: base_model_of(each) for typed, each in slowed.items()}


def replaying_engine(habits: Habits) -> str:
    engine = ENGINES[habits.engine]
    return engine.name if engine.is_installed or not engine.stand_in else engine.stand_in


def _as_the_job_saves(habits: Habits, engine: str) -> Given:
    settings: Given = {"strategy": SYNC.name}
    settings |= {f: value for f, value in habits.settings if not is_option_of_another(f, engine)}
    offered = ENGINES[engine].strategies
    if strategy_spec(settings["strategy"]) not in offered:
        settings["strategy"] = ASYNC.name if ASYNC in offered else SYNC.name
    in_background = not strategy_spec(settings["strategy"]).blocks
    if in_background and habits.between_s is not None and habits.between_s <= MOST_INTERVAL_S:
        settings["interval_s"] = round(habits.between_s, 2)
    return settings


def subset_of_a_large_job(workload: Workload, hosts_ranks: int) -> Given:
    """Play only the first ranks of a job that this host could not hold."""
    ranks = None
    if isinstance(workload, RecordedFiles):
        ranks = workload.recorded_ranks
    elif isinstance(workload, Model) and workload.habits and workload.habits.settings:
        ranks = workload.usual_ranks
    if ranks and ranks > max(hosts_ranks, MOST_RANKS_BY_DEFAULT):
        return {"world_size": ranks}
    return {}


def replay_notices(workload: Workload, chosen: Mapping[str, Any]) -> Iterator[str]:
    habits = workload.habits
    if not habits or "engine" in chosen or chosen.get("stream"):
        return
    if habits.note:
        yield f"{workload.name}: {habits.note}"
    engine, own = ENGINES[habits.engine], replaying_engine(habits)
    if own != engine.name and engine.extra:
        yield (
            f"{engine_title(engine.name)} is not installed, so {engine_title(own)} stands in for "
            f"it; pip install 'ckptbench[{engine.extra[1]}]' measures the real one"
        )
    in_background = dict(habits.settings).get("strategy", SYNC.name) != SYNC.name
    is_replayed_in_the_foreground = _as_the_job_saves(habits, own)["strategy"] == SYNC.name
    if in_background and is_replayed_in_the_foreground:
        yield (
            f"the job saves in the background, which the {own} engine cannot, so its stall here is "
            "the most that the job would wait"
        )
    elif in_background and (habits.between_s or 0) > MOST_INTERVAL_S and "interval_s" not in chosen:
        yield (
            f"the job trains {format_duration(habits.between_s or 0)} between saves, which is not "
            "waited for; a save that takes longer than that would delay the next"
        )
