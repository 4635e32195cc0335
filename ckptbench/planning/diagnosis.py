"""A diagnosis's request: one case, with the schedule left to the experiments."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckptbench.errors import UsageError
from ckptbench.options.option import option_name
from ckptbench.parts.strategies import SYNC
from ckptbench.planning.cases import sweep
from ckptbench.planning.request import Request
from ckptbench.redaction import SECRET_NAME, redact, redact_url
from ckptbench.units import exact_size

_TIME_LIMIT_S = 300.0
_SCHEDULE = (
    "iterations",
    "duration_s",
    "phases",
    "warmup",
    "interval_s",
    "keep_last",
    "keep_data",
    "calibrate",
    "trace",
    "seed",
)


def time_limit_s(request: Request) -> float:
    return float(request.settings.get("time_limit_s", _TIME_LIMIT_S))


def as_diagnosis(request: Request) -> Request:
    given = {k: v for k, v in request.settings.items() if k not in (*_SCHEDULE, "time_limit_s")}
    counts = len(sweep(given)[0]), len(request.invocation.target), len(given.get("backend", ()))
    if max(counts) > 1:
        raise UsageError("`diagnose` starts from one case, so it takes no list and one target")
    return replace(request, settings={"strategy": (SYNC.name,)} | given)


def ignored_in_diagnosis(request: Request) -> Iterator[str]:
    names = [option_name(field) for field in _SCHEDULE if field in request.settings]
    if names := names + ["rounds"] * (request.invocation.rounds > 1):
        yield f"the experiments choose their own schedule, and ignore --{', --'.join(names)}"


def options_to_keep(request: Request) -> dict[str, Any]:
    """Write the options down for a config file. It holds no secret, and no command."""
    invocation = request.invocation
    options = {
        option_name(field): _plain(field, value)
        for field, value in request.settings.items()
        if field != "time_limit_s"
    }
    places = {
        "target": [redact_url(place) for place in invocation.target],
        "storage-option": [
            redact(f"{key}={value}")
            for key, value in invocation.storage_option
            if not SECRET_NAME.search(key)
        ],
    }
    return {name: values for name, values in places.items() if values} | options


def _plain(field: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return _plain(field, value[0]) if len(value) == 1 else list(map(str, value))
    if field.endswith("_bytes"):
        return exact_size(value)
    return value if isinstance(value, int | float) else redact(str(value))
