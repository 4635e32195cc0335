"""Check a case against what its engine can do: refuse what cannot work, and settle the rest."""

import functools
import re
from dataclasses import replace
from importlib import metadata

from ckptbench.errors import UsageError
from ckptbench.planning.config import Config
from ckptbench.planning.tuning import STREAM_BYTES
from ckptbench.specs.engines import Releases
from ckptbench.specs.method import Method
from ckptbench.specs.strategies import STAGED
from ckptbench.units import exact_size
from ckptbench.workloads.shards import Work


def for_engine(config: Config, work: Work) -> Config:
    """Check a case, and fill in the settings that follow from its engine."""
    engine = config.engine_spec
    _check_engine(config)
    if config.stream:
        _check_stream(config)
    if config.node_local:
        _check_node_local(config, work)
    for injection in config.inject:
        if injection.rank >= config.ranks:
            raise UsageError(f"--inject {injection}: the ranks are 0 to {config.ranks - 1}")
    if not (config.store_kind.is_file_system or config.strategy_spec.stages):
        for field, values in engine.on_object_stores:
            if getattr(config, field) not in values:
                config = replace(config, **{field: values[0]})
    return replace(
        config,
        direct=config.direct and engine.is_ceiling,
        sync_in_stall=config.sync_in_stall and not engine.syncs,
        gather=config.gather and engine.division == "one writer" and config.ranks > 1,
    )


def data_files(config: Config, work: Work) -> int | None:
    """Count the files of one checkpoint, at most. `None` where only a save can tell."""
    engine = config.engine_spec
    if engine.files_per_rank:
        return config.ranks * engine.files_per_rank(config)
    return None if engine.is_opaque else work.file_count()


def _check_engine(config: Config) -> None:
    engine, subject = config.engine_spec, f"the {config.engine} engine"
    if engine.owns_io and (config.inject or config.calibrate):
        raise UsageError(f"--inject and --calibrate cannot reach {subject}'s own I/O")
    has_paths = config.store_kind.is_file_system or config.strategy_spec.stages
    if engine.needs_file_system and not has_paths:
        staged = "--strategy staged, " if STAGED in engine.strategies else ""
        raise UsageError(
            f"{subject} writes only to a mounted file system; a URL is reached by a mount of its "
            f"bucket, {staged}--engine dcp or --engine lightning"
        )
    if config.strategy_spec not in engine.strategies:
        raise UsageError(f"{subject} has only {', '.join(each.name for each in engine.strategies)}")
    if engine.always_syncs and not config.fsync:
        raise UsageError(f"{subject} always syncs, so --no-fsync cannot hold")
    if engine.extra and not engine.is_installed:
        raise UsageError(f"{subject} needs: pip install 'ckptbench[{engine.extra[1]}]'")
    check_torch(subject, engine.least_torch)
    if engine.releases:
        _check_release(config, engine.releases)


def check_torch(subject: str, least: str | None) -> None:
    if not (version := _version("torch")):
        return
    if least and _numbers(version) < _numbers(least):
        raise UsageError(
            f"{subject} needs torch {least} or newer, and {version} is installed; native and torch "
            "work with it"
        )
    if _numbers(version) < [2, 3] and _numbers(_version("numpy")) >= [2]:
        raise UsageError(f"torch {version} cannot use NumPy 2: pip install 'numpy<2'")


def _check_stream(config: Config) -> None:
    needs = {
        "--engine native, as a framework saves only tensors that exist": (
            config.engine_spec.stream_entry
        ),
        "--strategy sync, as it holds no state to take a snapshot of": config.strategy_spec.blocks,
        "--data random": config.data == "random",
        "--device cpu, as it makes its data on the host": config.device == "cpu",
        f"a --part-size of at most {exact_size(STREAM_BYTES)}": (
            config.part_size_bytes <= STREAM_BYTES
        ),
    }
    if unmet := [need for need, holds in needs.items() if not holds]:
        raise UsageError(f"--stream needs {unmet[0]}")


def _check_release(method: Method, releases: Releases) -> None:
    """Refuse an untested release of a framework, or one whose helper package is too old."""
    version = _version(releases.package)
    if not version:  # A checkout that is only on the path has none here, so its ranks check it.
        return
    helper = releases.tested[releases.check(version)]
    if not (helper and method.delegates):
        return
    package, least = helper
    if _numbers(_version(package)) < _numbers(least):
        raise UsageError(
            f"{releases.package} {version} saves in the background only with: "
            f"pip install '{package}>={least}'"
        )


@functools.cache
def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _check_node_local(config: Config, work: Work) -> None:
    if not config.store_kind.is_file_system:
        raise UsageError("--node-local needs a folder")
    if config.engine_spec.is_collective:
        raise UsageError(f"--node-local: the {config.engine} engine needs one folder for all ranks")
    last = config.ranks - 1
    if any(file.writer != rank for rank in (0, last) for file in work.each_file(rank)):
        raise UsageError("--node-local: ranks would load replicas that other hosts wrote")
