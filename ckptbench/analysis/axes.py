"""The settings by which some cases differ, leaving out those that only follow from others."""

from collections.abc import Sequence

from ckptbench.analysis.caseruns import CaseRun, distinct_names
from ckptbench.analysis.identity import Setting, Settings, definition, surroundings
from ckptbench.options.option import option_name
from ckptbench.parts.engines import ENGINE_OF_OPTION
from ckptbench.parts.stores import has_choice_of_client
from ckptbench.planning.config import SETTINGS
from ckptbench.units import format_duration, format_size
from ckptbench.workloads.shape import SHAPING_FIELDS

RUN = "run"
"""The setting of last resort, for cases that differ in no other."""

_CHOSEN = ("target", "engine", "strategy", "workload", "ranks")
_SELF_EVIDENT = (*_CHOSEN[:-1], "client", "layout", "device", RUN)
_FOLLOW_THE_STORE = ("backend", "direct", "client")


def stores_of(runs: Sequence[CaseRun]) -> list[str]:
    """Name each case's store: by its target's name, or by its place where names repeat."""
    keys = [(run.case.config.target, run.place) for run in runs]
    places = {name: {place for other, place in keys if other == name} for name, _ in keys}
    return [name if len(places[name]) == 1 else place or name for name, place in keys]


def points_of(runs: Sequence[CaseRun]) -> list[Settings]:
    """Give each case's values of the settings that differ."""
    columns: dict[str, list[Setting]] = {}
    for name, values in _candidates(runs).items():
        causes = [columns[each] for each in _causes(name, list(columns))]
        rows = list(zip(*causes, strict=True)) or [()] * len(runs)
        if len({*zip(rows, values, strict=True)}) > len({*rows}):
            columns[name] = values
    return [{name: values[n] for name, values in columns.items()} for n in range(len(runs))]


def labels_of(runs: Sequence[CaseRun]) -> list[str]:
    """Label cases by what differs, such as `vendor-a, async`. A case alone keeps its id."""
    labels = [label(point) for point in points_of(runs)]
    return [text or name for text, name in zip(labels, distinct_names(runs), strict=True)]


def label(point: Settings) -> str:
    return ", ".join(word(name, value) for name, value in point.items() if value is not None)


def word(name: str, value: Setting) -> str:
    """Write a setting's value so that it is understood without a column's header."""
    if name in _SELF_EVIDENT:
        return str(value)
    if name == "ranks":
        return f"{value} rank{'s' * (value != 1)}"
    if isinstance(value, bool) or value is None:
        return f"{'' if value else 'no '}{option_name(name)}"
    if not isinstance(value, str) and name.endswith(("_bytes", "_s")):
        value = format_size(value) if name.endswith("_bytes") else format_duration(value)
    return f"{option_name(name).removeprefix('label ')} {value}"


def _candidates(runs: Sequence[CaseRun]) -> dict[str, list[Setting]]:
    """List every setting's values, with those first that are most likely a user's own choice."""
    settings = [
        definition(run)
        | surroundings(run)
        | {f"label {key}": value for key, value in run.result.labels.items()}
        | {"target": store, RUN: name}
        | ({} if has_choice_of_client(run.case.config.store_kind) else {"client": None})
        for run, store, name in zip(runs, stores_of(runs), distinct_names(runs), strict=True)
    ]
    every = dict.fromkeys(name for each in settings for name in each)
    labels = [name for name in every if name.startswith("label ")]
    options = [name for name in SETTINGS if name in every]
    names = dict.fromkeys((*_CHOSEN, "hosts", *options, *labels, *every))
    return {name: [each.get(name) for each in settings] for name in names}


def _causes(name: str, axes: list[str]) -> list[str]:
    """Pick the axes whose values may account for this setting's."""
    if name in _CHOSEN:
        return []
    if name in SHAPING_FIELDS:
        return [axis for axis in axes if axis in ("workload", "ranks", *SHAPING_FIELDS)]
    if name in ENGINE_OF_OPTION or name in _FOLLOW_THE_STORE or name not in SETTINGS:
        return axes
    return [] if SETTINGS[name].effect == "defines" else axes
