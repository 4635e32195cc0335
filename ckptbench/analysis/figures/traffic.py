"""The bytes that storage delivered for a load, which replicas and the page cache both change."""

from collections.abc import Sequence

from ckptbench.analysis.schema import Case, RankLoad, StorageInfo
from ckptbench.planning.config import Config
from ckptbench.specs.filesystems import ON_OWN_DISK
from ckptbench.specs.ways import SHARE

# The kernel counts what it fetches from these for a process. FUSE and GPFS are not among them.
_COUNTED = (*ON_OWN_DISK, "nfs", "nfs4")
_SHARED_BELOW = 0.75


def delivered_bytes(
    ranks: Sequence[RankLoad], config: Config, storage: StorageInfo, hosts: Sequence[int]
) -> int | None:
    """Count them, or give `None` where neither a client nor the kernel tells."""
    asked_bytes = sum(rank.read_bytes for rank in ranks)
    needed_bytes = sum(rank.payload_bytes for rank in ranks)
    is_past_the_cache = config.engine_spec.is_ceiling and storage.io_mode == "direct"
    if not config.store_kind.is_file_system or config.strategy_spec.stages or is_past_the_cache:
        return asked_bytes or None
    fetched = [rank.device_read_bytes for rank in ranks]
    fetched_bytes = sum(filter(None, fetched))
    is_counted = storage.filesystem in _COUNTED or fetched_bytes > needed_bytes / len(ranks) / 2
    if is_counted and None not in fetched:
        return fetched_bytes
    if storage.durability == "none" or storage.cache == "unchecked":
        return None
    if (
        config.safetensors_load == SHARE.name
        and not config.engine_spec.reads_users_files
        and asked_bytes
    ):
        return asked_bytes
    # With no rank beside it, a rank that reads whole files shares nothing.
    reads_alone = len(set(hosts)) == len(hosts) and (config.tp or 1) == 1
    return needed_bytes if reads_alone else None


def shares_the_cache(case: Case) -> bool:
    """Tell whether the ranks of a host got by with fewer bytes than they needed together."""
    if not case.config.store_kind.is_file_system or case.config.safetensors_load == SHARE.name:
        return False
    has_neighbours = len({rank.host for rank in case.ranks}) < len(case.ranks)
    return has_neighbours and any(
        case.payload_bytes / 2 < load.delivered_bytes < _SHARED_BELOW * load.needed_bytes
        for load in case.verified_loads
        if load.delivered_bytes and load.needed_bytes
    )
