"""Refuse, before the start, a case that the hosts or the target cannot hold."""

import shutil
from collections import Counter
from pathlib import Path

from ckptbench import host
from ckptbench.analysis.schema import Host
from ckptbench.errors import Notice, UsageError
from ckptbench.launch.fleet import Fleet
from ckptbench.launch.launcher import Launcher
from ckptbench.planning.cases import Capacity
from ckptbench.planning.config import Config
from ckptbench.planning.needs import Needs
from ckptbench.planning.request import Invocation, Request
from ckptbench.planning.retained_deletes import StayingData
from ckptbench.runner.runfolder import RunFolder
from ckptbench.textfile import check_writable
from ckptbench.units import counted, format_size, listed

_OWN_FILES = 48
_GROUPS = 2
"""Each rank has one for its training loop, and one for the thread that commits."""

_Demand = tuple[str, str, str, int]
"""A host's name, a GPU's id or nothing, the kind of memory, and what one rank needs of it."""


def capacity_of(fleet: Fleet, launcher: Launcher, request: Request) -> Capacity:
    environment = fleet.environment()
    hosts = [node.hello.host for node in fleet.nodes if node.hello]
    gpus = min(len(each.gpus) for each in hosts)
    if request.settings.get("device") == "cuda" and not gpus:
        build = "" if "cuda" in environment.versions else ", and this torch is built without CUDA"
        cause = next((f": {each.gpu_problem}" for each in hosts if each.gpu_problem), build)
        raise UsageError(f"--device cuda: no GPU is available on {_without_gpus(hosts)}{cause}")
    return Capacity(gpus=gpus, ranks=launcher.size)


def unused_gpus(fleet: Fleet) -> str | None:
    """Say why the hosts' GPUs cannot be used, if there are any and they cannot."""
    hosts = [node.hello.host for node in fleet.nodes if node.hello]
    for each in hosts:
        if each.gpu_problem:
            return f"on {each.name}, {each.gpu_problem}"
    if len({bool(each.gpus) for each in hosts}) > 1:
        return f"some ranks on {_without_gpus(hosts)} see none"
    return None


def _without_gpus(hosts: list[Host]) -> str:
    return listed(list(dict.fromkeys(each.name for each in hosts if not each.gpus)))


def check_hosts(config: Config, needs: Needs, fleet: Fleet) -> None:
    _check_open_files(config)
    demands: Counter[_Demand] = Counter()
    offers: dict[_Demand, int] = {}
    for hello, seat in fleet.seated(config.ranks):
        name, gpus = hello.host.name, hello.host.gpus
        own = {
            (name, "", "memory", needs.host_memory_bytes): hello.available_bytes,
            (name, "", "shared memory in /dev/shm", needs.shared_memory_bytes): hello.shared_bytes,
        }
        if config.device == "cuda":
            gpu = gpus[seat.local_rank % len(gpus)]
            free_bytes = gpu.memory_bytes if gpu.free_bytes is None else gpu.free_bytes
            own[name, gpu.uuid, "memory on each GPU", needs.device_memory_bytes] = free_bytes
        demands.update(own.keys())
        offers |= own
    for demand, ranks in demands.items():
        name, uuid, what, each_bytes = demand
        if ranks * each_bytes > offers[demand]:
            where = "" if fleet.is_local else f" on {name}"
            is_model = config.layout or "mlperf" in config.workload
            size_option = "--scale" if is_model else "--size-per-rank"
            advice = f"lower {size_option}, or the ranks on a {'GPU' if uuid else 'host'}"
            if not config.stream and config.steps is None:
                advice += "; or measure the storage with --stream, which holds no state"
            raise UsageError(
                f"not enough {what}{where}: {format_size(ranks * each_bytes)} is needed for "
                f"{counted(ranks, 'rank')}, and {format_size(offers[demand])} is available; "
                f"{advice}"
            )


def most_open_files(config: Config) -> int:
    """Count the descriptors of rank 0, at which all ranks meet, and so do their writers."""
    writers = config.strategy_spec.needs_process and config.calls_torch_distributed
    meeting = (_GROUPS + writers) * config.ranks
    meshes = 0
    if config.calls_torch_distributed:  # A framework may add a group of its own, and NCCL.
        meshes = (3 if config.wants_nccl else 1) * config.ranks
    requests = config.concurrency * config.client_spec.descriptors_per_request
    return meeting + meshes + requests + _OWN_FILES


def _check_open_files(config: Config) -> None:
    needed, limit = most_open_files(config), host.open_file_limit()
    if needed > limit:
        raise UsageError(f"a rank may need {needed:,} open files, and `ulimit -n` allows {limit:,}")


def check_space(needs: Needs, free_bytes: int | None, place: str) -> None:
    if free_bytes is not None and needs.space_bytes > free_bytes:
        raise UsageError(
            f"not enough space in {place}: {format_size(needs.space_bytes)} is needed for "
            f"{counted(needs.checkpoints, 'checkpoint')}, and {format_size(max(free_bytes, 0))} is "
            "free; lower --keep-last, --iterations or --size-per-rank"
        )


def check_leftovers(
    leftovers: StayingData, folder: RunFolder, invocation: Invocation, notice: Notice
) -> None:
    outlook = (
        f"{leftovers} would stay in {folder.target.shown} after its deletion, and be billed, as "
        f"{folder.keeps_deleted}"
    )
    if leftovers.needs_consent and not invocation.allow_leftovers:
        raise UsageError(f"{outlook}. Use another bucket, or accept that with --allow-leftovers")
    notice(outlook)


def check_staging(config: Config, needs: Needs, fleet: Fleet) -> None:
    """Check the staging folder on the coordinator's host, which stands for the others."""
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
