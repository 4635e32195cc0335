"""Write a set-up down as options. Every command and config file that we print is made here."""

import shlex
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlsplit

from ckptbench.options.option import option_name
from ckptbench.planning.config import SETTINGS
from ckptbench.planning.request import Invocation
from ckptbench.planning.targets import Target
from ckptbench.redaction import is_secret, redact_url
from ckptbench.units import exact_size

Value = str | int | float | bool | list[str]
Options = dict[str, Value]
"""Values as a user would give them, by their names in a config file. They hold no secret."""

LEFT_OUT = "..."
"""Stands for a secret, which the user fills in."""
_REACH = ("backend", "endpoint-url", "storage-option")
_CLOUDS = (".amazonaws.com", ".amazonaws.com.cn", ".googleapis.com", ".core.windows.net")
_NEGATABLE = [option_name(field) for field, option in SETTINGS.items() if option.negatable]


def setting_options(settings: Mapping[str, Any]) -> Options:
    """Write down settings that are given by field. A target's own options say how to reach it."""
    named = {option_name(field): _plain(field, value) for field, value in settings.items()}
    return {name: value for name, value in named.items() if name not in _REACH}


def schedule_options(invocation: Invocation) -> Options:
    """Write down those options of a whole command that change what its cases measure."""
    options: Options = {}
    if invocation.rounds > 1:
        options["rounds"] = invocation.rounds
    if invocation.between:
        options["between"] = LEFT_OUT
    if invocation.allow_leftovers:
        options["allow-leftovers"] = True
    return options


def reach_options(target: Target, endpoint_in_use: str | None = None) -> Options:
    """Write down how to reach a target, also where a variable or a profile named its address."""
    options: Options = {}
    if target.sandbox or not target.kind.schemes:
        options["backend"] = target.backend
    if target.sandbox:
        return options
    endpoint = target.endpoint_url
    if endpoint_in_use and not str(urlsplit(endpoint_in_use).hostname).endswith(_CLOUDS):
        endpoint = endpoint or endpoint_in_use
    if endpoint and not target.endpoint_urls:
        options["endpoint-url"] = redact_url(endpoint)
    if target.options:
        options["storage-option"] = [
            f"{name}={LEFT_OUT if is_secret(name, value) else redact_url(value)}"
            for name, value in target.options.items()
        ]
    return options


def target_options(target: Target, endpoint_in_use: str | None = None) -> Options:
    """Write down a target, with its name, and how to reach it."""
    place: Options = {} if target.sandbox else {"target": [f"{target.name}={target.shown}"]}
    return place | reach_options(target, endpoint_in_use)


def only_reach(options: Mapping[str, Value]) -> Options:
    """Pick the options for a command that takes its place as an argument."""
    reach = {name: options[name] for name in _REACH if name in options}
    if isinstance(pairs := reach.get("storage-option"), list):
        split = (pair.partition("=") for pair in pairs)
        reach["storage-option"] = [f"{key.rpartition(':')[2]}={value}" for key, _, value in split]
    return reach


def without_gaps(options: Mapping[str, Value]) -> Options:
    """Drop what stands for a secret. A config file would take it for the secret itself."""
    whole: Options = {}
    for name, value in options.items():
        if isinstance(value, list):
            value = [each for each in value if not each.endswith(f"={LEFT_OUT}")]
        if value not in (LEFT_OUT, []):
            whole[name] = value
    return whole


def command(words: Iterable[str], options: Mapping[str, Value]) -> str:
    """Write a line for a shell."""
    line = list(words)
    for name, value in options.items():
        if value is True:
            line.append(f"--{name}")
        elif value is False:
            if name in _NEGATABLE:
                line.append(f"--no-{name}")
        elif isinstance(value, list):
            for each in value:
                line += [f"--{name}", str(each)]
        else:
            line += [f"--{name}", str(value)]
    return shlex.join(line)


def _plain(field: str, value: Any) -> Value:
    if isinstance(value, tuple):
        return _plain(field, value[0]) if len(value) == 1 else list(map(str, value))
    if field.endswith("_bytes"):
        return exact_size(value)
    return value if isinstance(value, int | float) else redact_url(str(value))
