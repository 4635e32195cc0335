"""Write the commands that go on from a measured case."""

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.comparison.chosen import options_of_case
from ckptbench.analysis.schema import Case
from ckptbench.options.option import option_name
from ckptbench.planning.config import DRILL_FIELDS, READER_FIELDS
from ckptbench.planning.repeat import command, only_reach
from ckptbench.specs.engines import USERS_ENGINE

# The launcher gives the ranks. Advice needs loads, and no checkpoint afterwards.
_NOT_ON_MORE_HOSTS = ("ranks", "phases", "keep-data", *map(option_name, DRILL_FIELDS))


def on_more_hosts(run: CaseRun, hosts: int, ranks_per_host: int) -> str:
    """Write the command that measures a case again, with as many bytes on each rank."""
    config, ranks = run.case.config, hosts * ranks_per_host
    options = {k: v for k, v in options_of_case(run).items() if k not in _NOT_ON_MORE_HOSTS}
    job_ranks = config.world_size or config.ranks
    if ranks < job_ranks:
        options["world-size"] = job_ranks
    else:
        options.pop("world-size", None)
        options.pop("scale", None)
        scale = (config.scale or 1) * ranks / job_ranks
        if scale < 1:
            options["scale"] = float(f"{scale:.3g}")
    launcher = ["srun", f"--nodes={hosts}", f"--ntasks-per-node={ranks_per_host}"]
    return command([*launcher, "ckptbench", "run"], options)


def restore_command(case: Case) -> str:
    """Write the command that loads all that a case has kept, as that case would load it."""
    given = case.options or {}
    options = only_reach(given) | {"all-steps": True}
    of_loads = (*map(option_name, READER_FIELDS), "between")
    options |= {name: given[name] for name in of_loads if name in given}
    if case.config.engine_spec is USERS_ENGINE:
        options["engine"] = given.get("engine", case.config.engine)
    return command(["ckptbench", "restore", case.location], options)
