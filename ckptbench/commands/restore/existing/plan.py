"""Which ways of reading a user's files are measured, how often, and in how much memory."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckptbench.commands.restore.existing.discovery import Existing
from ckptbench.errors import UsageError
from ckptbench.launch.fleet import Fleet
from ckptbench.options.option import option_name
from ckptbench.planning.cases import Capacity, case_id, sweep
from ckptbench.planning.clients import checked_client, readers_client
from ckptbench.planning.config import Config
from ckptbench.planning.methods import check_torch
from ckptbench.planning.repeat import Options, setting_options
from ckptbench.planning.request import Request
from ckptbench.planning.tuning import default_concurrency, part_size_bytes
from ckptbench.redaction import redact_url
from ckptbench.specs.engines import NATIVE
from ckptbench.specs.strategies import SYNC
from ckptbench.specs.ways import MMAP, NEED_A_FOLDER, PREFETCH, READ, SHARE, USERS_FILES
from ckptbench.units import GIB, MIB, counted, format_size
from ckptbench.workloads.filenames import dcp_folders, is_safetensors

_ONLY_FOR_OURS = ("from_step", "all_steps", "engine", "layout", "pp", "ep", "replicas", "direct")
_OF_THE_COMMAND = ("read_as", "most_traffic_bytes", "iterations")
_LOADS, _MOST_REPEATED_BYTES = 3, 64 * GIB
_MOST_FROM_A_FOLDER, _MOST_FROM_A_BUCKET = 1024 * GIB, 200 * GIB
_RESIDENT_SHARE, _PROCESS_BYTES = 0.4, 512 * MIB
"""The page cache needs room too."""


class PlannedRead(NamedTuple):
    id: str
    config: Config
    chosen: Options
    traffic_bytes: int
    """About what one load takes from the storage."""


class ReadPlan(NamedTuple):
    cases: list[PlannedRead]
    loads: int
    notices: list[str]


def check_options(settings: Mapping[str, Any]) -> None:
    if unused := [field for field in _ONLY_FOR_OURS if field in settings]:
        raise UsageError(
            f"--{option_name(unused[0])} is for a checkpoint that ckptbench wrote; of yours, give "
            "the step's own folder, --ranks and --tp"
        )


def most_ranks(settings: Mapping[str, Any]) -> int | None:
    ranks: int | None = max(settings.get("ranks") or settings.get("tp") or (), default=None)
    return ranks


def engine_of(sizes: Mapping[str, int]) -> str:
    if dcp_folders(sizes):
        return "dcp"
    return "safetensors" if any(map(is_safetensors, sizes)) else NATIVE.name


def plan_reads(found: Existing, request: Request, capacity: Capacity, fleet: Fleet) -> ReadPlan:
    given = request.settings
    settings = {field: value for field, value in given.items() if field not in _OF_THE_COMMAND}
    settings.setdefault("safetensors_load", (READ.name, SHARE.name, MMAP.name, PREFETCH.name))
    points, swept = sweep(settings)
    cases, notices = [], []
    for point in points:
        config = _config(found, point, capacity)
        if obstacle := _obstacle(config):
            if "safetensors_load" in given:
                notices.append(f"{config.safetensors_load} is left out, as {obstacle}")
            continue
        traffic_bytes = _traffic_bytes(config, sum(found.sizes.values()), fleet)
        name = case_id(config, [field for field in swept if field != "safetensors_load"])
        name += f"-{config.safetensors_load}"
        cases.append(PlannedRead(name, config, setting_options(point), traffic_bytes))
    if not cases:
        raise UsageError(notices[0].replace(" is left out, as ", " cannot be used: "))
    return _within_the_traffic(cases, given, list(dict.fromkeys(notices)))


def held_by_a_rank(sizes: Mapping[str, int], tp: int | None) -> int:
    """Only tensors can be sliced, so each rank holds all of the plain files."""
    sliced = (name for name in sizes if is_safetensors(name) or name.endswith(".distcp"))
    sliced_bytes = sum(sizes[name] for name in sliced)
    return sum(sizes.values()) - sliced_bytes + sliced_bytes // (tp or 1)


def is_bounded(config: Config, sizes: Mapping[str, int], fleet: Fleet) -> bool:
    """Tell whether some host or GPU lacks the room for all that its ranks would hold."""
    size_bytes = sum(sizes.values())
    held_bytes = held_by_a_rank(sizes, config.tp) + _PROCESS_BYTES
    ranks: Counter[object] = Counter()
    for hello, seat in fleet.seated(config.ranks):
        holder, room_bytes = hello.host.name, _RESIDENT_SHARE * hello.available_bytes
        if config.device == "cuda":
            gpu = hello.host.gpus[seat.local_rank % len(hello.host.gpus)]
            if size_bytes > room_bytes:
                return True
            holder, room_bytes = gpu.uuid, 0.9 * (gpu.free_bytes or gpu.memory_bytes)
        ranks[holder] += 1
        if ranks[holder] * held_bytes > room_bytes:
            return True
    return False


def _config(found: Existing, point: dict[str, Any], capacity: Capacity) -> Config:
    location = found.location
    ranks = point.get("ranks") or capacity.ranks or point.get("tp") or 1
    capacity.check(ranks)
    if ranks % (point.get("tp") or 1):
        raise UsageError(f"--tp {point['tp']} does not divide {counted(ranks, 'rank')}")
    config = replace(
        Config(**point),
        ranks=ranks,
        workload=USERS_FILES,
        engine=engine_of(found.sizes),
        strategy=SYNC.name,
        warmup=0,
        direct=False,
        backend=location.backend,
        target=location.name or location.backend,
        endpoint_url=location.endpoint_url and redact_url(location.endpoint_url),
    )
    check_torch("a DCP checkpoint", config.engine_spec.least_torch)
    # Only DCP reaches a bucket by itself. All else is read by ranges, as the ceiling is.
    reader = config if config.engine_spec.reads_users_files else replace(config, engine=NATIVE.name)
    reader = replace(reader, client=config.client or readers_client(reader, location))
    client = checked_client(reader, location).name
    concurrency = point.get("concurrency") or default_concurrency(location.kind, client)
    config = replace(config, client=client, concurrency=concurrency)
    part_bytes = part_size_bytes(config, ranks * sum(found.sizes.values()))
    return replace(config, part_size_bytes=part_bytes, device=capacity.device(config.device))


def _obstacle(config: Config) -> str | None:
    way = config.safetensors_load
    if way in NEED_A_FOLDER and not config.store_kind.is_file_system:
        return "a bucket has no page cache"
    if way == MMAP.name and config.engine_spec.reads_users_files:
        return "DCP maps no file"
    if way == SHARE.name and config.ranks == 1:
        return "one rank has nobody to share with"
    return None


def _traffic_bytes(config: Config, size_bytes: int, fleet: Fleet) -> int:
    if config.safetensors_load == SHARE.name:
        return size_bytes
    if config.store_kind.is_file_system:  # The ranks of a host usually share its page cache.
        return size_bytes * len(set(fleet.hosts_of(config.ranks)))
    return size_bytes * config.ranks


def _within_the_traffic(
    cases: list[PlannedRead], given: Mapping[str, Any], notices: list[str]
) -> ReadPlan:
    """Drop repeats, and then the ways that nobody has asked for. Refuse what still exceeds it."""
    is_folder = cases[0].config.store_kind.is_file_system
    most_bytes = given.get("most_traffic_bytes")
    most_bytes = most_bytes or (_MOST_FROM_A_FOLDER if is_folder else _MOST_FROM_A_BUCKET)

    def round_bytes() -> int:
        return sum(case.traffic_bytes for case in cases)

    fitting = min(most_bytes, _MOST_REPEATED_BYTES) // round_bytes()
    loads = given.get("iterations") or min(max(fitting, 1), _LOADS)
    while loads * round_bytes() > most_bytes and len(cases) > 1 and "safetensors_load" not in given:
        costliest = max(reversed(cases), key=lambda case: case.traffic_bytes)
        cases.remove(costliest)
        notices.append(
            f"{costliest.id} is left out, to stay within {format_size(most_bytes)}; "
            "--most-traffic allows more"
        )
    count, total_bytes = counted(loads * len(cases), "load"), loads * round_bytes()
    if total_bytes > most_bytes:
        raise UsageError(
            f"{count} would read about {format_size(total_bytes)} from the storage, which is past "
            f"the limit of {format_size(most_bytes)}; --most-traffic "
            f"{math.ceil(total_bytes / GIB)}GiB allows that"
        )
    notices.append(f"{count} will read about {format_size(total_bytes)} from the storage")
    return ReadPlan(cases, loads, notices)
