"""Refuse, before the start, a case that the hosts or the target cannot hold."""

import shutil
from collections import Counter
from pathlib import Path

from ckptbench import host
from ckptbench.errors import UsageError
from ckptbench.launch.fleet import Fleet
from ckptbench.launch.launcher import Launcher
from ckptbench.planning.cases import Capacity
from ckptbench.planning.config import Config
from ckptbench.planning.needs import Needs
from ckptbench.planning.request import Request
from ckptbench.textfile import check_writable
from ckptbench.units import counted, format_size, listed

_OWN_FILES = 48


def capacity_of(fleet: Fleet, launcher: Launcher, request: Request) -> Capacity:
    environment = fleet.environment()
    gpus = min(len(machine.gpus) for machine in environment.hosts)
    if request.settings.get("device") == "cuda" and not gpus:
        build = "" if "cuda" in environment.versions else ", and this torch is built without CUDA"
        where = listed([each.name for each in environment.hosts if not each.gpus])
        raise UsageError(f"--device cuda: no GPU is available on {where}{build}")
    return Capacity(gpus=gpus, ranks=launcher.size)


def check_hosts(config: Config, needs: Needs, fleet: Fleet) -> None:
    _check_open_files(config)
    seated = [(hello, count) for hello, count in fleet.seated(config.ranks) if count]
    on_host: Counter[str] = Counter()
    for hello, count in seated:
        on_host[hello.host.name] += count
    for hello, count in seated:
        ranks = on_host[hello.host.name]
        demands = [
            ("memory", ranks * needs.host_memory_bytes, hello.available_bytes),
            ("shared memory in /dev/shm", ranks * needs.shared_memory_bytes, hello.shared_bytes),
        ]
        if config.device == "cuda":
            gpus = hello.host.gpus
            sharing, smallest = -(-count // len(gpus)), min(gpu.memory_bytes for gpu in gpus)
            demands.append(("memory on each GPU", sharing * needs.device_memory_bytes, smallest))
        for what, needed, available in demands:
            if needed > available:
                where = "" if fleet.is_local else f" on {hello.host.name}"
                smaller = (
                    "--scale" if config.layout or "mlperf" in config.workload else "--size-per-rank"
                )
                raise UsageError(
                    f"not enough {what}{where}: {format_size(needed)} is needed for "
                    f"{counted(ranks, 'rank')}, and {format_size(available)} is available; "
                    f"lower {smaller}, or the ranks on a host"
                )


def _check_open_files(config: Config) -> None:
    """Check the limit on open files: a rank has four connections a peer, and its requests."""
    needed, limit = 4 * config.ranks + config.concurrency + _OWN_FILES, host.open_file_limit()
    if needed > limit:
        raise UsageError(f"a rank may need {needed:,} open files, and `ulimit -n` allows {limit:,}")


def check_space(needs: Needs, free_bytes: int | None, place: str) -> None:
    if free_bytes is not None and needs.space_bytes > free_bytes:
        raise UsageError(
            f"not enough space in {place}: {format_size(needs.space_bytes)} is needed for "
            f"{counted(needs.checkpoints, 'checkpoint')}, and {format_size(max(free_bytes, 0))} is "
            "free; lower --keep-last, --iterations or --size-per-rank"
        )


def check_staging(config: Config, needs: Needs, fleet: Fleet) -> None:
    """Check the staging folder on the leader's host, which stands for the others."""
    ranks = fleet.hosts_of(config.ranks).count(0)
    if folder := config.staging_dir:
        check_writable(Path(folder, "file"))
        existing = next(path for path in Path(folder, "file").parents if path.exists())
        needed, free = ranks * needs.staging_bytes, shutil.disk_usage(existing).free
        if needed > free:
            raise UsageError(
                f"not enough space to stage in {folder}: {format_size(needed)} is needed, and "
                f"{format_size(free)} is free; give another --staging-dir"
            )
