"""What a user asked for: the command line or keyword arguments, over a config file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from msgspec import Struct

from ckptbench.errors import UsageError
from ckptbench.options.option import Option, options_of, parse_options
from ckptbench.options.values import (
    DURATION,
    FLAG,
    NUMBER,
    PAIR,
    SHARE,
    SIZE,
    choice,
    positive,
    text,
    whole,
)
from ckptbench.planning.config import DRILL_FIELDS, READER_FIELDS, SETTINGS
from ckptbench.specs.drill import KUBERNETES, SLURM
from ckptbench.textfile import read_toml
from ckptbench.workloads.shape import DIVIDING_FIELDS

REACH = ("backend", "endpoint_url", "storage_option")
MOST_NEEDED = (
    *("target", "workload", "size_per_rank_bytes", "scale", "ranks", "engine", "strategy"),
    *("iterations", "endpoint_url", "output", "json", "config"),
)
"""The options that most runs need."""
_OUTPUT = ("config", "label", "output", "json", "no_save", "details", "verbose")

_NOT_IN_DRILLS = ("calibrate", "stream", "whole_job", "duration_s", "phases", "between", "rounds")
_SECTIONS = ("run", "restore", "drill", "diagnose", "gate")
CASES = Option(text("ID"), "Only these cases: a glob, or words of the id.", sweep=True)

S = TypeVar("S", bound=Struct)

_Storage = partial(Option, group="Storage")
_STEP = whole(0, 10**18)
_Cluster = partial(Option, group="Cluster")
_Output = partial(Option, group="Output")
_Drill = partial(Option, group="Drill")
JOB_DRILL_OPTIONS = {
    "resume_command": _Drill(
        text("COMMAND"), "Restart your job with this, which has {folder} too. Default: the same."
    ),
    "crash_host": _Drill(whole(0, 10**6), "Lose this host of your job, with its local disk."),
    "crash_point": _Drill(text("NAME"), "Try only this one of --when every."),
    "scheduler": _Drill(
        choice(SLURM, KUBERNETES),
        "Preempt your job as slurm does (default), or as kubernetes does (default in a pod).",
    ),
    "time_limit_s": _Drill(positive(DURATION), "Start your job no more after this time."),
}


class Invocation(Struct, frozen=True, kw_only=True):
    """The options that hold for a whole command, and not for one case."""

    target: Annotated[
        tuple[str, ...],
        _Storage(
            text("[NAME=]PLACE"),
            "A folder, s3://, gs:// or az:// URL; repeat it to compare stores. Default: "
            "CKPTBENCH_TARGET, or the current folder, or for a cloud's --backend a throw-away "
            "server.",
            repeat=True,
        ),
    ] = ()
    storage_option: Annotated[
        tuple[tuple[str, str], ...],
        _Storage(
            PAIR,
            "A setting of the backend, such as region=eu-west-1. NAME:K=V is for one target.",
            repeat=True,
        ),
    ] = ()
    allow_leftovers: Annotated[
        bool,
        _Storage(FLAG, "Make a long or large run on a bucket that keeps, and bills, deleted data."),
    ] = False
    launcher: Annotated[
        str,
        _Cluster(
            choice("auto", "local", "torchrun", "mpi", "slurm", "ray"),
            "auto (default) joins a torchrun, mpi or slurm job if it is in one; local; or ray.",
        ),
    ] = "auto"
    launch_timeout_s: Annotated[
        float, _Cluster(positive(DURATION), "The longest wait for all ranks. Default: 300s.")
    ] = 300.0
    ray_address: Annotated[
        str | None, _Cluster(text("ADDRESS"), "Default: RAY_ADDRESS, or this host's cluster.")
    ] = None
    ranks_per_node: Annotated[
        int | None, _Cluster(whole(1, 1024), "On Ray. Default: spread over the nodes.")
    ] = None
    cpus_per_rank: Annotated[float, _Cluster(positive(NUMBER), "On Ray. Default: 1.")] = 1.0
    gpus_per_rank: Annotated[
        float | None, _Cluster(SHARE, "On Ray: 1, or a fraction. Default: 1 where there are GPUs.")
    ] = None
    between: Annotated[
        str | None,
        Option(
            text("COMMAND"),
            "Run this on each host, untimed, between saves and loads: your cache flush.",
            group="Schedule",
        ),
    ] = None
    rounds: Annotated[
        int,
        Option(
            whole(1, 1000),
            "Measure the cases in turns, so many times over. Drift then hits all alike.",
            group="Schedule",
        ),
    ] = 1
    config: Annotated[
        str | None, Option(text("FILE"), "A TOML file of these options, by the same names.")
    ] = None
    label: Annotated[
        tuple[tuple[str, str], ...], _Output(PAIR, "A free tag for the result.", repeat=True)
    ] = ()
    output: Annotated[
        tuple[str, ...],
        _Output(
            text("FILE"),
            "Export by extension, or as FORMAT=FILE; repeatable.",
            repeat=True,
            short="-o",
        ),
    ] = ()
    json: Annotated[bool, _Output(FLAG, "Print JSON alone on standard output.")] = False
    no_save: Annotated[bool, _Output(FLAG, "Do not put the JSON in results/.")] = False
    details: Annotated[
        bool, _Output(FLAG, "Show each case of a sweep in full, with its request latencies.")
    ] = False
    verbose: Annotated[bool, _Output(FLAG, "Show tracebacks.", short="-v")] = False


@dataclass(frozen=True)
class Request:
    invocation: Invocation
    settings: Mapping[str, Any]
    """The other options that were given, by field. One that can sweep holds a tuple."""

    def holder(self, kind: type[S]) -> S:
        """Make a struct from those of the options that it declares."""
        return kind(**{k: v for k, v in self.settings.items() if k in options_of(kind)})


def run_options() -> dict[str, Option]:
    table = options_of(Invocation) | SETTINGS
    return {field: option for field, option in table.items() if field not in DRILL_FIELDS}


def drill_options() -> dict[str, Option]:
    table = {field: SETTINGS[field] for field in DRILL_FIELDS} | {
        "resume": Option(text("LOCATION"), "Go on with a drill that was kept.", group="Drill"),
        "from_step": Option(_STEP, "With --resume: start a new run from this step.", group="Drill"),
    }
    table |= JOB_DRILL_OPTIONS
    table |= {field: each for field, each in run_options().items() if field not in _NOT_IN_DRILLS}
    return table | {"strategy": replace(table["strategy"], help="As for `run`. Default: sync.")}


def diagnose_options() -> dict[str, Option]:
    table = run_options()
    limit = Option(positive(DURATION), "The time for all experiments. Default: 5min.")
    strategy = replace(table["strategy"], help="As for `run`. Default: sync.")
    return {"time_limit_s": limit} | table | {"strategy": strategy}


def pick_options(*fields: str) -> dict[str, Option]:
    table = run_options()
    return {field: table[field] for field in fields}


def restore_options() -> dict[str, Option]:
    table = pick_options(*REACH, *READER_FIELDS, "ranks", *DIVIDING_FIELDS, "iterations", *_OUTPUT)
    table |= pick_options("between")
    table |= {field: each for field, each in run_options().items() if each.group == "Cluster"}
    table["ranks"] = replace(table["ranks"], help="Processes. Default: as many as saved it, or 1.")
    table["engine"] = replace(
        SETTINGS["engine"], help="Your own engine, if that saved the checkpoint.", sweep=False
    )
    table["iterations"] = replace(table["iterations"], help="Loads. Default: 1; of your files, 3.")
    table |= pick_options("read_as")
    table["most_traffic_bytes"] = Option(
        positive(SIZE), "The most that the loads may read. Default: 1TiB; of a bucket, 200GiB."
    )
    steps = {
        "from_step": Option(_STEP, "The step to load. Default: the newest."),
        "all_steps": Option(FLAG, "Load every checkpoint once, oldest first."),
    }
    return steps | table


def parse_request(
    raw: Mapping[str, object], table: Mapping[str, Option], section: str = "run"
) -> Request:
    """Read the options in `table`. Those in `raw` win over those in its config file.

    That file may have a section for each command, of which one is read.
    """
    values = parse_options(raw, table)
    if "config" in values:
        values = _merge(_read_config(Path(values["config"]).expanduser(), table, section), values)
    if "target" in table and not values.get("target") and os.environ.get("CKPTBENCH_TARGET"):
        values["target"] = (os.environ["CKPTBENCH_TARGET"],)
    own = {field: values.pop(field) for field in options_of(Invocation) if field in values}
    return Request(Invocation(**own), values)


def _read_config(path: Path, table: Mapping[str, Option], section: str) -> dict[str, Any]:
    document, known = read_toml(path), {k: v for k, v in table.items() if k != "config"}
    sections = {
        key.lower(): document.pop(key)
        for key, value in list(document.items())
        if key.lower() in _SECTIONS and isinstance(value, dict)
    }
    try:
        return _merge(
            *(parse_options(part, known) for part in (document, sections.get(section, {})))
        )
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _merge(from_file: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    merged = from_file | given
    for field in ("label", "storage_option"):
        if field in from_file and field in given:
            merged[field] = from_file[field] + given[field]
    return merged
