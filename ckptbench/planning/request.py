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
    *("target", "backend", "endpoint_url", "workload", "size_per_rank_bytes", "ranks", "engine"),
    *("strategy", "iterations", "output", "json", "config"),
)
"""The options that most runs need."""
_OUTPUT = ("config", "label", "output", "json", "no_save", "details", "verbose")

_NOT_IN_DRILLS = ("calibrate", "stream", "whole_job", "duration_s", "phases", "between", "rounds")
_SECTIONS = ("run", "restore", "drill", "diagnose", "gate")
CASES = Option(
    text("ID"), "Use only the cases whose id matches this glob or contains these words.", sweep=True
)

S = TypeVar("S", bound=Struct)

_Storage = partial(Option, group="Storage")
_STEP = whole(0, 10**18)
_Cluster = partial(Option, group="Cluster")
_Output = partial(Option, group="Output")
_Drill = partial(Option, group="Drill")
JOB_DRILL_OPTIONS = {
    "resume_command": _Drill(
        text("COMMAND"),
        "Restart your job with this command, which must also contain {folder}. Default: "
        "the original command.",
    ),
    "crash_host": _Drill(
        whole(0, 10**6),
        "Kill your job's processes on this host, and empty the local folder of its trial.",
    ),
    "crash_point": _Drill(
        text("NAME"), "Try only this crash point, by the name that --when every prints."
    ),
    "scheduler": _Drill(
        choice(SLURM, KUBERNETES),
        "Whose preemption to imitate: slurm or kubernetes. Default: kubernetes inside a pod, "
        "and otherwise slurm.",
    ),
    "time_limit_s": _Drill(positive(DURATION), "Begin no further fault after this time."),
}


class Invocation(Struct, frozen=True, kw_only=True):
    """The options that hold for a whole command, and not for one case."""

    target: Annotated[
        tuple[str, ...],
        _Storage(
            text("[NAME=]PLACE"),
            "The storage to use: a folder, or an s3://, gs:// or az:// URL. Repeat it to "
            "compare several. Default: CKPTBENCH_TARGET, or the current folder.",
            repeat=True,
        ),
    ] = ()
    storage_option: Annotated[
        tuple[tuple[str, str], ...],
        _Storage(
            PAIR,
            "A setting for the backend, such as region=eu-west-1. Write NAME:K=V to set it for "
            "one target only.",
            repeat=True,
        ),
    ] = ()
    allow_leftovers: Annotated[
        bool,
        _Storage(
            FLAG, "Allow a long or large run on a bucket that keeps deleted data and bills for it."
        ),
    ] = False
    launcher: Annotated[
        str,
        _Cluster(
            choice("auto", "local", "torchrun", "mpi", "slurm", "ray"),
            "How the ranks start: auto, local, torchrun, mpi, slurm or ray. Default: auto, "
            "which joins the job that ckptbench was started in.",
        ),
    ] = "auto"
    launch_timeout_s: Annotated[
        float,
        _Cluster(positive(DURATION), "How long to wait for all ranks to join. Default: 300s."),
    ] = 300.0
    ray_address: Annotated[
        str | None,
        _Cluster(
            text("ADDRESS"),
            "The Ray cluster to use. Default: RAY_ADDRESS, or the cluster on this host.",
        ),
    ] = None
    ranks_per_node: Annotated[
        int | None,
        _Cluster(whole(1, 1024), "The ranks on each Ray node. Default: spread over the nodes."),
    ] = None
    cpus_per_rank: Annotated[
        float, _Cluster(positive(NUMBER), "The CPUs that each rank reserves on Ray. Default: 1.")
    ] = 1.0
    gpus_per_rank: Annotated[
        float | None,
        _Cluster(
            SHARE,
            "The GPUs that each rank reserves on Ray: 1 or a fraction. Default: 1 if the "
            "cluster has GPUs.",
        ),
    ] = None
    between: Annotated[
        str | None,
        Option(
            text("COMMAND"),
            "A shell command, such as a cache flush, that each host runs between the saves and "
            "the loads. It is not timed.",
            group="Schedule",
        ),
    ] = None
    rounds: Annotated[
        int,
        Option(
            whole(1, 1000),
            "Alternate between the cases this many times, so that drift affects them equally.",
            group="Schedule",
        ),
    ] = 1
    config: Annotated[
        str | None,
        Option(text("FILE"), "Read options from a TOML file, in which they have the same names."),
    ] = None
    label: Annotated[
        tuple[tuple[str, str], ...],
        _Output(PAIR, "Add a label of your choice to the result.", repeat=True),
    ] = ()
    output: Annotated[
        tuple[str, ...],
        _Output(
            text("FILE"),
            "Write a file in the format that its extension names, such as .json, .csv or .html. "
            "FORMAT=FILE also works. Repeatable.",
            repeat=True,
            short="-o",
        ),
    ] = ()
    json: Annotated[bool, _Output(FLAG, "Print only JSON on standard output.")] = False
    no_save: Annotated[bool, _Output(FLAG, "Do not save the JSON result in results/.")] = False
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
        "resume": Option(
            text("LOCATION"),
            "Continue a drill of the built-in loop whose checkpoints were kept.",
            group="Drill",
        ),
        "from_step": Option(_STEP, "With --resume: start a new run from this step.", group="Drill"),
    }
    table |= JOB_DRILL_OPTIONS
    table |= {field: each for field, each in run_options().items() if field not in _NOT_IN_DRILLS}
    return table | {
        "strategy": replace(table["strategy"], help="How to save, as in `run`. Default: sync.")
    }


def diagnose_options() -> dict[str, Option]:
    table = run_options()
    limit = Option(positive(DURATION), "The total time for the diagnosis. Default: 5min.")
    strategy = replace(table["strategy"], help="How to save, as in `run`. Default: sync.")
    return {"time_limit_s": limit} | table | {"strategy": strategy}


def pick_options(*fields: str) -> dict[str, Option]:
    table = run_options()
    return {field: table[field] for field in fields}


def restore_options() -> dict[str, Option]:
    table = pick_options(*REACH, *READER_FIELDS, "ranks", *DIVIDING_FIELDS, "iterations", *_OUTPUT)
    table |= pick_options("between")
    table |= {field: each for field, each in run_options().items() if each.group == "Cluster"}
    table["ranks"] = replace(
        table["ranks"],
        help="The number of processes. Default: as many as saved the checkpoint, or 1.",
    )
    table["engine"] = replace(
        SETTINGS["engine"], help="Your own engine, if that saved the checkpoint.", sweep=False
    )
    table["iterations"] = replace(
        table["iterations"],
        help="The number of loads. Default: 3 for your own files, and otherwise 1.",
    )
    table |= pick_options("read_as")
    table["most_traffic_bytes"] = Option(
        positive(SIZE),
        "A limit on the total bytes that are read. Default: 1TiB for a folder, and 200GiB "
        "for a bucket.",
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
