"""Where a case ran: its storage, its ranks and their hosts."""

from typing import Annotated

from msgspec import Meta, Struct

from ckptbench.analysis.schema.bounds import Count, Seconds


class Striping(Struct, kw_only=True):
    """How Lustre spreads a file over its storage targets, from some offset on."""

    from_bytes: Count
    count: Count | None
    """`None` means all of them."""
    size_bytes: Count


class StorageInfo(Struct, kw_only=True):
    filesystem: str | None = None
    mount_point: str | None = None
    mount_options: str | None = None
    endpoint: str | None = None
    io_mode: str | None = None
    """`direct` or `buffered`, on a file system."""
    durability: str = "acknowledged"
    """`fsync`, `acknowledged` (by an object store), `none` or `unknown`."""
    cache: str = "none"
    """The client's cache: `bypassed`, `evicted`, `none`, or `uncontrolled`.

    Of another user's files it is `unchecked`, as the kernel does not tell what stayed.
    """
    free_bytes: int | None = None
    dirty_limit_bytes: Count | None = None
    """What a host may hold unwritten for this file system, before a writer must wait for it."""
    adaptations: list[str] = []
    """What was done otherwise than usual, to suit this storage."""
    striping: list[Striping] = []
    storage_targets: Count | None = None


class RankInfo(Struct, kw_only=True):
    rank: int
    host: str
    pid: int = 0
    cpus: Annotated[float, Meta(ge=0, le=1e6)] = 0
    first_cpu: int = 0
    """Ranks of one host that agree in these two share their cores."""
    numa_nodes: list[int] = []
    """Those of the cores that it may run on."""
    barrier_s: Seconds | None = None
    """What a barrier took when no rank was late."""
    device: str
    gpu_uuid: str | None = None
    """It names one of its host's `gpus`."""
    idle_host_bytes: Count
    """Resident memory before the state was allocated."""
    peak_host_bytes: Count
    peak_device_bytes: Count


class Gpu(Struct, kw_only=True):
    name: str
    memory_bytes: int
    uuid: str = ""
    free_bytes: int | None = None
    """Before any rank started."""
    driver: str | None = None
    pcie_generation: int | None = None
    pcie_width: int | None = None
    numa_node: int | None = None


class Host(Struct, kw_only=True):
    name: str
    system: str
    cpu: str
    cpus: float
    memory_bytes: int
    gpus: list[Gpu] = []
    gpu_problem: str | None = None
    """Why its GPUs cannot be used."""


class Environment(Struct, kw_only=True):
    launcher: str = "local"
    versions: dict[str, str] = {}
    hosts: list[Host] = []
