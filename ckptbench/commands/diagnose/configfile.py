"""A diagnosis's best settings, as a config file and as flags."""

import json
from collections.abc import Sequence

from ckptbench.analysis.schema import Result, Tunables
from ckptbench.errors import UsageError
from ckptbench.planning.config import READER_FIELDS
from ckptbench.planning.repeat import Options, command, only_reach, setting_options, without_gaps

_NO_WORSE = 0.95
_HEADER = "# Your options, with any faster settings that `ckptbench diagnose` confirmed."


def to_config(results: Sequence[Result]) -> str:
    """Write the best settings as a config file.

    `run` gets the saves' settings, or the loads' if only loads gain and saves lose nothing.
    """
    found = [result.diagnosis for result in results if result.diagnosis]
    if len(found) != 1:
        raise UsageError(f"a config file needs one finished diagnosis, and there are {len(found)}")
    [diagnosis] = found
    save, load = diagnosis.save, diagnosis.load
    best = load if not save.confirmed and (load.other_phase or 0) >= _NO_WORSE else save
    for_loads = {field: value for field, value in load.settings.items() if field in READER_FIELDS}
    between = {name: value for name, value in diagnosis.options.items() if name == "between"}
    sections: dict[str, Options] = {
        "run": diagnosis.options | setting_options(best.settings),
        "restore": only_reach(diagnosis.options) | between | setting_options(for_loads),
    }
    lines = [_HEADER]
    for section, options in sections.items():
        if options:
            lines += ["", f"[{section}]"]
        whole = without_gaps(options)
        lines += [f"{_key(name)} = {_value(value)}" for name, value in whole.items()]
        if gaps := {name: value for name, value in options.items() if value != whole.get(name)}:
            lines.append(f"# No secret is stored, so add to the command: {command([], gaps)!r}")
    return "\n".join(lines) + "\n"


def flags_for(settings: Tunables, start: Tunables) -> str:
    """Spell the settings that differ from the start as flags of the command."""
    changed = {field: value for field, value in settings.items() if value != start.get(field)}
    return command([], setting_options(changed))


def _key(name: str) -> str:
    return name if name.replace("-", "_").isidentifier() else _value(name)


def _value(value: object) -> str:
    """Write a value as TOML, whose strings, numbers and lists are those of JSON."""
    return json.dumps(value, ensure_ascii=False)
