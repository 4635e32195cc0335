"""A diagnosis's request: one case, with the schedule left to the experiments."""

from collections.abc import Iterator
from dataclasses import replace

from ckptbench.errors import UsageError
from ckptbench.options.option import option_name
from ckptbench.planning.cases import sweep
from ckptbench.planning.repeat import Options, schedule_options, setting_options
from ckptbench.planning.request import Request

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
    """Reduce a request to its one case, without the options that make a schedule."""
    dropped = (*_SCHEDULE, "time_limit_s")
    given = {field: value for field, value in request.settings.items() if field not in dropped}
    counts = len(sweep(given)[0]), len(request.invocation.target), len(given.get("backend", ()))
    if max(counts) > 1:
        raise UsageError("`diagnose` starts from one case, so it takes no list and one target")
    return replace(request, settings=given)


def ignored_in_diagnosis(request: Request) -> Iterator[str]:
    """Yield a notice if the user gave options that a diagnosis ignores."""
    names = [option_name(field) for field in _SCHEDULE if field in request.settings]
    if request.invocation.rounds > 1:
        names.append("rounds")
    if names:
        yield f"the experiments choose their own schedule, and ignore --{', --'.join(names)}"


def options_to_keep(request: Request, of_target: Options, strategy: str) -> Options:
    """Write the options down for a config file, with the strategy that the diagnosis had."""
    settings = {"strategy": strategy, **request.settings}
    settings.pop("time_limit_s", None)
    own = setting_options(settings) | schedule_options(request.invocation)
    return of_target | own
