"""Write the commands that go on from a measured case."""

import math

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.comparison.chosen import options_of_case
from ckptbench.analysis.schema import Case
from ckptbench.options.option import option_name
from ckptbench.planning.config import DRILL_FIELDS, READER_FIELDS
from ckptbench.planning.repeat import Options, command, only_reach
from ckptbench.specs.engines import USERS_ENGINE
from ckptbench.units import MIB, exact_size

# The launcher gives the ranks. Advice needs loads, and no checkpoint afterwards.
_NOT_ON_MORE_HOSTS = ("ranks", "phases", "keep-data", *map(option_name, DRILL_FIELDS))


def on_more_hosts(
    run: CaseRun, hosts: int, ranks_per_host: int, payload_bytes: int, least_saves: int
) -> str:
    """Write the command that measures a case again, with that many bytes in each save."""
    case, config, ranks = run.case, run.case.config, hosts * ranks_per_host
    options = {k: v for k, v in options_of_case(run).items() if k not in _NOT_ON_MORE_HOSTS}
    if case.full_size or case.parameters or config.scale:
        options = _scaled(options, case, ranks, payload_bytes)
    elif (each_bytes := payload_bytes / ranks) > case.payload_bytes / config.ranks:
        options["size-per-rank"] = exact_size(math.ceil(each_bytes / MIB) * MIB)
    if least_saves > config.iterations and not config.duration_s:
        options["iterations"] = least_saves
    launcher = ["srun", f"--nodes={hosts}", f"--ntasks-per-node={ranks_per_host}"]
    return command([*launcher, "ckptbench", "run"], options)


def _scaled(options: Options, case: Case, ranks: int, payload_bytes: int) -> Options:
    """Size a model or a user's checkpoint. The ranks play a subset if its job has more."""
    config = case.config
    job_ranks = config.world_size or config.ranks
    played = config.ranks / job_ranks if config.is_subset else 1
    whole_bytes = case.payload_bytes / (config.scale or 1) / played
    if case.full_size:
        whole_bytes = case.full_size.payload_bytes
    options = {
        name: value for name, value in options.items() if name not in ("scale", "world-size")
    }
    if ranks < job_ranks or config.whole_job:
        options["world-size"] = max(job_ranks, ranks)
    if ranks < job_ranks and config.is_subset and config.layout != "rank0":
        whole_bytes *= ranks / job_ranks
    scale = float(f"{payload_bytes / whole_bytes:.3g}")
    if scale != 1:
        options["scale"] = scale if scale < 1 else f"{100 * scale:.0f}%"
    return options


def restore_command(case: Case) -> str:
    """Write the command that loads all that a case has kept, as that case would load it."""
    given = case.options or {}
    options = only_reach(given) | {"all-steps": True}
    of_loads = (*map(option_name, READER_FIELDS), "between")
    options |= {name: given[name] for name in of_loads if name in given}
    if case.config.engine_spec is USERS_ENGINE:
        options["engine"] = given.get("engine", case.config.engine)
    return command(["ckptbench", "restore", case.location], options)
