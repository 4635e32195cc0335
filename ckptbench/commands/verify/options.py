"""The options of `verify`."""

from dataclasses import replace
from typing import Annotated

from msgspec import Struct

from ckptbench.options.option import Option, options_of
from ckptbench.options.values import DURATION, FLAG, choice, positive
from ckptbench.planning.request import REACH, pick_options


class Wanted(Struct, frozen=True, kw_only=True):
    latest: Annotated[
        bool,
        Option(
            FLAG,
            "Print only the path of the newest whole checkpoint, or nothing if there is none yet.",
        ),
    ] = False
    quick: Annotated[
        bool, Option(FLAG, "Check only that no file is missing or cut off, and read no tensors.")
    ] = False
    max_age_s: Annotated[
        float | None,
        Option(positive(DURATION), "Exit 1 if the newest whole checkpoint is older, as in 2h."),
    ] = None


_SHARED = pick_options(
    *REACH, "concurrency", "launcher", "launch_timeout_s", "label", "output", "json", "verbose"
)
OPTIONS = options_of(Wanted) | _SHARED
OPTIONS["concurrency"] = replace(
    _SHARED["concurrency"],
    help="The number of concurrent reads. Default: 16 on a folder, and 32 on a bucket.",
    sweep=False,
)
OPTIONS["launcher"] = replace(
    _SHARED["launcher"],
    kind=choice("auto", "local", "torchrun", "mpi", "slurm"),
    help="Divide the files among the ranks of this launcher's job. Default: auto, or local with "
    "--latest.",
)
