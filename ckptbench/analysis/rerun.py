"""Write the command that measures a case again, on more hosts."""

import shlex

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.options.option import option_name
from ckptbench.planning.config import Config

_REPEATED = (
    "endpoint_url",
    "workload",
    "size_per_rank_bytes",
    "layout",
    "tp",
    "pp",
    "optimizer",
    "engine",
    "strategy",
    "compute",
)


def command_for(run: CaseRun, hosts: int, ranks_per_host: int) -> str:
    config, ranks = run.case.config, hosts * ranks_per_host
    words = ["srun", f"--nodes={hosts}", f"--ntasks-per-node={ranks_per_host}", "ckptbench", "run"]
    words += ["--target", f"{config.target}={run.path or 'PLACE'}"]
    for field in _REPEATED:
        if (value := getattr(config, field)) not in (
            getattr(Config(), field),
            1,
        ) or field == "strategy":
            words += [f"--{option_name(field)}", str(value)]
    words += ["--stream"] * config.stream
    if config.scale:  # Each rank keeps its bytes, up to the model's real size.
        scale = (
            config.scale
            * ranks
            / (config.world_size if config.is_subset and config.world_size else config.ranks)
        )
        words += ["--scale", f"{scale:.3g}"] * (scale < 1)
    return shlex.join(words)
