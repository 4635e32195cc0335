"""What each engine can do, and what follows from choosing it."""

from importlib.util import find_spec

from msgspec import structs

from ckptbench.errors import UsageError
from ckptbench.planning.config import Config
from ckptbench.planning.shards import Work

RESHARDING_ENGINES = ("native", "dcp", "megatron")
SHARDED_ENGINES = ("dcp", "megatron")
"""They plan their own files, and have their own background writers."""
MEGATRON_WRITERS = 2
_MEGATRON_STRATEGIES = ("sync", "async", "async-process")


def for_engine(config: Config, work: Work) -> Config:
    """The frameworks write through the page cache, as they do in their users' jobs."""
    if config.engine == "megatron":
        _check_megatron(config)
    if config.node_local:
        _check_node_local(config, work)
    for injection in config.inject:
        if injection.rank >= config.ranks:
            raise UsageError(f"--inject {injection}: the ranks are 0 to {config.ranks - 1}")
    return config if config.engine == "native" else structs.replace(config, direct=False)


def data_files(config: Config, work: Work) -> int:
    """In one checkpoint. Megatron leaves out the files that would be empty."""
    per_rank = {"dcp": config.dcp_threads, "megatron": MEGATRON_WRITERS}
    return (
        config.ranks * per_rank[config.engine] if config.engine in per_rank else work.file_count()
    )


def _check_node_local(config: Config, work: Work) -> None:
    if config.backend != "local" or config.engine in SHARDED_ENGINES:
        raise UsageError("--node-local needs a folder, and the native or the torch engine")
    last = config.ranks - 1
    if any(file.writer != rank for rank in (0, last) for file in work.files_of(rank)):
        raise UsageError("--node-local: ranks would load replicas that other hosts wrote")


def _check_megatron(config: Config) -> None:
    if config.inject or config.calibrate:
        raise UsageError("--inject and --calibrate cannot reach Megatron's own writers")
    if config.backend != "local":
        raise UsageError("the megatron engine writes only to a mounted file system")
    if config.strategy not in _MEGATRON_STRATEGIES:
        raise UsageError(f"the megatron engine has only {', '.join(_MEGATRON_STRATEGIES)}")
    if not config.fsync:
        raise UsageError("the megatron engine always syncs, so --no-fsync cannot hold")
    if not find_spec("megatron"):
        raise UsageError("the megatron engine needs: pip install 'ckptbench[megatron]'")
