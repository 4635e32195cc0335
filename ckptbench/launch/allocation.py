"""Find this process's place in an allocation: the processes of one torchrun, mpirun or srun."""

import os
import re
import secrets
import socket
import zlib
from collections.abc import Mapping

from msgspec import Struct

from ckptbench import host
from ckptbench.errors import UsageError
from ckptbench.launch.mpi import from_first_rank
from ckptbench.launch.network import own_addresses

STARTED_AS = {
    "torchrun": "torchrun -m ckptbench",
    "mpi": "mpirun ckptbench",
    "slurm": "srun ckptbench",
}
"""The launchers whose allocations the command joins, and how each starts it."""

_TORCHRUN = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# The variables of a rank, of the allocation's size, and of the ranks on its host.
_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_MPICH = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
# Those of a rank and of the allocation's size, under launchers that tell no way to meet.
_UNJOINABLE = {
    "RANK": "WORLD_SIZE",
    "FLUX_TASK_RANK": "FLUX_JOB_SIZE",
    "JSM_NAMESPACE_RANK": "JSM_NAMESPACE_SIZE",
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",
    "PALS_RANKID": "",
    "ALPS_APP_PE": "",
    "PMIX_RANK": "",
    "PMI_RANK": "",
    "PMI_ID": "",
}
_MOST_ADDRESSES = 16
# Slurm numbers its batch, external and interactive steps from here on.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class AllocationMember(Struct, frozen=True, kw_only=True):
    launcher: str
    rank: int
    size: int
    node: str
    """A name that is equal for the processes that share a host's GPUs."""
    one_host: bool
    master: str
    addresses: tuple[str, ...] = ()
    """The addresses of `master`, in case the other hosts cannot resolve its name."""
    port: int
    has_store: bool = False
    """Whether torchrun's own store holds that port. Otherwise the coordinator listens on it."""
    allocation_id: str = ""
    supervisor: str = ""
    """A name that is the same in every attempt that one torchrun starts."""
    restarts_left: int = 0
    restartable: bool = False

    @property
    def host_name(self) -> str:
        return self.node.rpartition("/")[0]

    @property
    def is_identified(self) -> bool:
        """Whether it has an id, or a store of its own. "none" is torchrun's default id."""
        return self.has_store or self.allocation_id not in ("", "none")


def find_membership(
    wanted: str, env: Mapping[str, str] = os.environ, timeout_s: float = 300
) -> AllocationMember | None:
    """Find this process's allocation. The innermost launcher counts: torchrun, MPI, Slurm."""
    if wanted not in ("auto", *STARTED_AS):
        return None
    try:
        if wanted in ("auto", "torchrun") and all(env.get(name) for name in _TORCHRUN):
            return _checked(_in_torchrun(env))
        if wanted in ("auto", "mpi") and (names := _mpi_variables(env)):
            alone = int(env[names[1]]) == 1 and wanted == "auto"
            return None if alone else _checked(_in_mpi(env, names, timeout_s))
        if wanted in ("auto", "slurm") and _is_slurm_step(env):
            place = _checked(_in_slurm(env))
            return place if place.size > 1 or wanted == "slurm" else None
    except (KeyError, ValueError) as error:
        raise UsageError(
            f"the launcher's variables lack or garble {error}; try --launcher local"
        ) from None
    if wanted != "auto":
        raise UsageError(
            f"--launcher {wanted} joins a job, and found none; "
            f"start it as `{STARTED_AS[wanted]} ...`"
        )
    for rank, size in _UNJOINABLE.items():
        assumed_size = "1" if rank == "RANK" else ""
        if rank in env and env.get(size, assumed_size) != "1":
            raise UsageError(
                f"{rank} shows a launcher that ckptbench cannot join, so each process would "
                f"measure alone; set {', '.join(_TORCHRUN)} for each, or give --launcher local"
            )
    return None


def first_host(hosts: str) -> str:
    """Take the first name from a Slurm list such as `gpu[07-09,12],login`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", hosts).partition(",")[0]


def _checked(place: AllocationMember) -> AllocationMember:
    if not 0 <= place.rank < place.size or not 0 < place.port < 2**16:
        raise ValueError(f"rank {place.rank} of {place.size}, or port {place.port}")
    return place


def _in_torchrun(env: Mapping[str, str]) -> AllocationMember:
    size, most = int(env["WORLD_SIZE"]), int(env.get("TORCHELASTIC_MAX_RESTARTS", 0))
    logs = env.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")[0]
    return AllocationMember(
        launcher="torchrun",
        rank=int(env["RANK"]),
        size=size,
        node=f"{socket.gethostname()}/{env.get('GROUP_RANK', '')}",
        # A MASTER_ADDR of localhost proves nothing: Kubeflow gives that to rank 0 alone.
        one_host=int(env.get("LOCAL_WORLD_SIZE", 1)) == size,
        master=env["MASTER_ADDR"],
        port=int(env["MASTER_PORT"]),
        has_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        allocation_id=env.get("TORCHELASTIC_RUN_ID", ""),
        supervisor=f"{host.pid_space()}/{logs or (os.getppid(), host.start_ticks(os.getppid()))}",
        restarts_left=most - int(env.get("TORCHELASTIC_RESTART_COUNT", 0)),
        restartable=most > 0,
    )


def _mpi_variables(env: Mapping[str, str]) -> tuple[str, str, str] | None:
    """Name the variables of the MPI that started this process, if one did.

    srun sets MPICH's first two as well, and mpirun's ranks inherit those of a Slurm step.
    """
    if _OPEN_MPI[0] in env:
        return _OPEN_MPI
    by_mpich = _MPICH[2] in env or not _is_slurm_step(env)
    return _MPICH if by_mpich and all(name in env for name in _MPICH[:2]) else None


def _in_mpi(
    env: Mapping[str, str], names: tuple[str, str, str], timeout_s: float
) -> AllocationMember:
    rank, size, on_host = int(env[names[0]]), int(env[names[1]]), int(env.get(names[2], 1))
    allocation_id = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", "")
    master, addresses = env.get("MASTER_ADDR", ""), list[str]()
    if "PMI_FD" in env or not (master or on_host == size):
        own = (secrets.token_hex(8), socket.gethostname(), *own_addresses()[:_MOST_ADDRESSES])
        allocation_id, first, *addresses = from_first_rank(",".join(own), env, timeout_s).split(",")
        master = master or first
    return AllocationMember(
        launcher="mpi",
        rank=rank,
        size=size,
        node=f"{socket.gethostname()}/",
        one_host=on_host == size,
        master=master,
        addresses=tuple(addresses),
        port=_port_of(allocation_id, env),
        allocation_id=allocation_id,
    )


def _port_of(allocation_id: str, env: Mapping[str, str]) -> int:
    return int(env.get("MASTER_PORT") or 20_000 + zlib.crc32(allocation_id.encode()) % 10_000)


def _is_slurm_step(env: Mapping[str, str]) -> bool:
    """Tell a task of `srun` from a batch script or a shell, which have similar variables."""
    in_step = any(name.startswith("SLURM_STEP") for name in env) and "SLURM_PROCID" in env
    special = not 0 <= int(env.get("SLURM_STEP_ID", 0)) < _FIRST_SPECIAL_STEP
    return in_step and not special and "SLURM_PTY_PORT" not in env


def _in_slurm(env: Mapping[str, str]) -> AllocationMember:
    hosts = env.get("SLURM_STEP_NODELIST") or env["SLURM_JOB_NODELIST"]
    allocation_id = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    return AllocationMember(
        launcher="slurm",
        rank=int(env["SLURM_PROCID"]),
        size=int(env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"]),
        node=f"{socket.gethostname()}/{env.get('SLURM_NODEID', '')}",
        one_host=first_host(hosts) == hosts,
        master=env.get("MASTER_ADDR") or first_host(hosts),
        port=_port_of(allocation_id, env),
        allocation_id=allocation_id,
    )
