"""The settings by which some cases differ, leaving out those that only follow from others."""

from collections.abc import Sequence
from functools import cached_property

from ckptbench.analysis.caseruns import CaseRun, distinct_names
from ckptbench.analysis.comparison.chosen import chosen_fields
from ckptbench.analysis.comparison.identity import Setting, Settings, definition, surroundings
from ckptbench.options.option import option_name
from ckptbench.planning.config import SETTINGS, Config
from ckptbench.specs.engines import ENGINE_OF_OPTION
from ckptbench.specs.stores import has_choice_of_client
from ckptbench.specs.ways import USERS_FILES
from ckptbench.units import counted, format_duration, format_size
from ckptbench.workloads.shape import SHAPING_FIELDS

RUN = "run"
"""The setting of last resort, for cases that differ in no other."""
DEFAULT = "by default"
"""Stands for the value of a setting that nobody chose."""
_MAIN = ("target", "engine", "strategy", "workload", "ranks")
_SELF_EVIDENT = ("target", "engine", "strategy", "workload", "client", "layout", "device", RUN)
# With no choice of the user's, these take a value that suits the store, the engine or the work.
_ADAPTIVE = (
    "client",
    "direct",
    "sync_in_stall",
    "gather",
    *ENGINE_OF_OPTION,
    *(name for name, option in SETTINGS.items() if option.effect == "tunes" and name not in _MAIN),
)


class Axes:
    """Two cases agree in a setting if it has one value in both, or was chosen for neither."""

    def __init__(self, runs: Sequence[CaseRun]) -> None:
        self._runs = runs
        self._columns: dict[str, list[Setting]] = {}
        for name, values in _candidates(runs).items():
            if self._is_axis(name, values):
                self._columns[name] = values
        self.points: list[Settings] = [
            {name: values[index] for name, values in self._columns.items()}
            for index in range(len(runs))
        ]
        """Each case's values of the settings that differ."""

    def stands_for(self, index: int, name: str) -> list[Setting]:
        """List the values of a setting that one case agrees with."""
        values = self._columns[name]
        if name not in _ADAPTIVE:
            return [values[index]]
        if not self._applies(index, name, values):  # A folder has no client, and meets every one.
            return [*dict.fromkeys(value for value in values if value is not None), DEFAULT]
        return [values[index]] if name in self._chosen[index] else [values[index], DEFAULT]

    def differences(self, one: int, other: int) -> list[str]:
        """Name the settings in which two cases do not agree."""
        return [
            name
            for name in self._columns
            if name != RUN and not {*self.stands_for(one, name)} & {*self.stands_for(other, name)}
        ]

    @cached_property
    def _chosen(self) -> list[set[str]]:
        return [chosen_fields(run) for run in self._runs]

    def _is_axis(self, name: str, values: list[Setting]) -> bool:
        if len({*values}) < 2:
            return False
        if name in _ADAPTIVE:
            concerned = [n for n in range(len(values)) if self._applies(n, name, values)]
            if any(name in self._chosen[n] for n in concerned):
                return len({values[n] for n in concerned}) > 1
        elif name in (*_MAIN, "between") or (name != "backend" and _defines_the_work(name)):
            return True
        # Anything else counts only if the axes so far do not account for it.
        causes = ["ranks"] if name == "hosts" else list(self._columns)
        columns = [self._columns[cause] for cause in causes if cause in self._columns]
        rows = [tuple(column[n] for column in columns) for n in range(len(values))]
        return len({*zip(rows, values, strict=True)}) > len({*rows})

    def _applies(self, index: int, name: str, values: list[Setting]) -> bool:
        config = self._runs[index].case.config
        if name not in SHAPING_FIELDS:
            return _concerns(name, config)
        workloads = [run.case.config.workload for run in self._runs]
        alike = (v for v, each in zip(values, workloads, strict=True) if each == config.workload)
        return any(value is not None for value in alike)


def stores_of(runs: Sequence[CaseRun]) -> list[str]:
    """Name each case's store: by its target's name, or by its place where names repeat."""
    keys = [(run.case.config.target, run.place) for run in runs]
    places = {name: {place for other, place in keys if other == name} for name, _ in keys}
    return [name if len(places[name]) == 1 else place or name for name, place in keys]


def labels_of(runs: Sequence[CaseRun]) -> list[str]:
    """Label cases by what differs, such as `vendor-a, async`. A case alone keeps its id."""
    labels = [label(point) for point in Axes(runs).points]
    return [text or name for text, name in zip(labels, distinct_names(runs), strict=True)]


def label(point: Settings) -> str:
    return ", ".join(word(name, value) for name, value in point.items() if value is not None)


def word(name: str, value: Setting) -> str:
    """Write a setting's value so that it is understood without a column's header."""
    if value == DEFAULT:
        return f"the default {option_name(name)}"
    if name in _SELF_EVIDENT:
        return str(value)
    if name == "ranks" and isinstance(value, int):
        return counted(value, "rank")
    if isinstance(value, bool) or value is None:
        return f"{'' if value else 'no '}{option_name(name)}"
    if not isinstance(value, str) and name.endswith(("_bytes", "_s")):
        value = format_size(value) if name.endswith("_bytes") else format_duration(value)
    return f"{option_name(name).removeprefix('label ')} {value}"


def _candidates(runs: Sequence[CaseRun]) -> dict[str, list[Setting]]:
    """List every setting's values, with those first that may account for others."""
    settings: list[Settings] = []
    for run, store, name in zip(runs, stores_of(runs), _run_names(runs), strict=True):
        own = definition(run) | surroundings(run) | {"target": store, RUN: name}
        own |= {f"label {key}": value for key, value in run.result.labels.items()}
        own |= {field: None for field in _ADAPTIVE if not _concerns(field, run.case.config)}
        settings.append(own)
    every = dict.fromkeys(name for each in settings for name in each if name != RUN)
    labels = [name for name in every if name.startswith("label ")]
    options = [name for name in SETTINGS if name in every]
    chosen = {field for run in runs for field in chosen_fields(run)}
    options.sort(key=lambda name: name not in chosen and name in _ADAPTIVE)
    names = dict.fromkeys((*_MAIN, "hosts", *options, *labels, *every, RUN))
    return {name: [each.get(name) for each in settings] for name in names}


def _run_names(runs: Sequence[CaseRun]) -> list[str]:
    """Where several results repeat one sweep, the cases of each result share its name."""
    ids = {run.case.id for run in runs}
    pairs = {(run.case.id, run.result.run_id) for run in runs}
    if 1 < len(ids) < len(pairs) == len(runs):
        return [run.result.run_id for run in runs]
    return distinct_names(runs)


def _defines_the_work(name: str) -> bool:
    return name in SETTINGS and SETTINGS[name].effect == "defines"


def _concerns(name: str, config: Config) -> bool:
    """Tell whether a setting means anything to a case's store, engine and strategy."""
    if name == "safetensors_load" and config.workload == USERS_FILES:
        return True
    if name in ENGINE_OF_OPTION:
        return ENGINE_OF_OPTION[name].name == config.engine
    on_folder = config.store_kind.is_file_system
    conditions = {
        "client": has_choice_of_client(config.store_kind),
        "direct": on_folder and config.engine_spec.is_ceiling,
        "file_order": on_folder,
        "sync_in_stall": not config.engine_spec.syncs,
        "gather": config.engine_spec.division == "one writer",
        "fsspec_cache": config.client_spec.is_for_frameworks,
        "staging_dir": config.strategy_spec.stages,
    }
    return conditions.get(name, True)
