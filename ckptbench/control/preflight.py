"""Refuse, before the start, a case that the hosts or the target cannot hold."""

import shutil
from pathlib import Path

from ckptbench import host
from ckptbench.analysis.schema import Environment
from ckptbench.errors import UsageError
from ckptbench.planning.cases import Capacity
from ckptbench.planning.config import Config
from ckptbench.planning.needs import Needs
from ckptbench.textfile import check_writable
from ckptbench.units import counted, format_size


def capacity_of(environment: Environment, wanted_device: str | None) -> Capacity:
    gpus = min(len(machine.gpus) for machine in environment.hosts)
    if wanted_device == "cuda" and not gpus:
        build = "" if "cuda" in environment.versions else ", and this torch is built without CUDA"
        raise UsageError(f"--device cuda: no GPU is available{build}")
    return Capacity(gpus=gpus)


def check_memory(config: Config, needs: Needs, environment: Environment) -> None:
    advice = "lower --ranks or --size-per-rank"
    ranks = counted(config.ranks, "rank")
    demands = [
        ("memory", config.ranks * needs.host_memory_bytes, host.available_memory_bytes()),
        ("shared memory", config.ranks * needs.shared_memory_bytes, host.shared_memory_bytes()),
    ]
    if config.device == "cuda":
        gpus = environment.hosts[0].gpus
        sharing = -(-config.ranks // len(gpus))
        smallest = min(gpu.memory_bytes for gpu in gpus)
        demands.append(("memory on each GPU", sharing * needs.device_memory_bytes, smallest))
    for what, needed, available in demands:
        if needed > available:
            raise UsageError(
                f"not enough {what}: {format_size(needed)} is needed for {ranks}, and "
                f"{format_size(available)} is available; {advice}"
            )


def check_space(needs: Needs, free_bytes: int | None, place: str) -> None:
    if free_bytes is not None and needs.space_bytes > free_bytes:
        raise UsageError(
            f"not enough space in {place}: {format_size(needs.space_bytes)} is needed for "
            f"{counted(needs.checkpoints, 'checkpoint')}, and {format_size(max(free_bytes, 0))} is "
            "free; lower --keep-last, --iterations or --size-per-rank"
        )


def check_staging(config: Config, needs: Needs) -> None:
    if folder := config.staging_dir:
        check_writable(Path(folder, "file"))
        existing = next(path for path in Path(folder, "file").parents if path.exists())
        needed, free = config.ranks * needs.staging_bytes, shutil.disk_usage(existing).free
        if needed > free:
            raise UsageError(
                f"not enough space to stage in {folder}: {format_size(needed)} is needed, and "
                f"{format_size(free)} is free; give another --staging-dir"
            )
