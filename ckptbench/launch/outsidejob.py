"""Find this process's place in a job that torchrun or Slurm has started."""

import os
import re
import socket
import zlib
from collections.abc import Mapping

from msgspec import Struct

from ckptbench import host
from ckptbench.errors import UsageError

_TORCHRUN = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# Slurm numbers its batch, external and interactive steps from here on.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class JobMember(Struct, frozen=True, kw_only=True):
    launcher: str
    rank: int
    size: int
    node: str
    """Equal for the processes that share a host's GPUs."""
    one_host: bool
    master: str
    port: int
    has_store: bool = False
    """Whether torchrun's own store holds that port. Otherwise the leader listens on it."""
    job: str = ""
    supervisor: str = ""
    """The same in every attempt that one torchrun starts."""
    restarts_left: int = 0
    restartable: bool = False


def find_membership(wanted: str, env: Mapping[str, str] = os.environ) -> JobMember | None:
    """Find this process's job. torchrun is looked for first, as it often runs inside Slurm."""
    try:
        if wanted in ("auto", "torchrun") and all(env.get(name) for name in _TORCHRUN):
            return _checked(_in_torchrun(env))
        if wanted in ("auto", "slurm") and _is_slurm_step(env):
            place = _checked(_in_slurm(env))
            return place if place.size > 1 or wanted == "slurm" else None
    except (KeyError, ValueError) as error:
        raise UsageError(
            f"the launcher's variables lack or garble {error}; try --launcher local"
        ) from None
    if wanted in ("torchrun", "slurm"):
        start = "torchrun -m ckptbench" if wanted == "torchrun" else "srun ckptbench"
        raise UsageError(
            f"--launcher {wanted} joins a job, and found none; start it as `{start} ...`"
        )
    return None


def first_host(hosts: str) -> str:
    """Take the first name from a Slurm list such as `gpu[07-09,12],login`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", hosts).partition(",")[0]


def _checked(place: JobMember) -> JobMember:
    if not 0 <= place.rank < place.size or not 0 < place.port < 2**16:
        raise ValueError(f"rank {place.rank} of {place.size}, or port {place.port}")
    return place


def _in_torchrun(env: Mapping[str, str]) -> JobMember:
    size, most = int(env["WORLD_SIZE"]), int(env.get("TORCHELASTIC_MAX_RESTARTS", 0))
    logs = env.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")[0]
    return JobMember(
        launcher="torchrun",
        rank=int(env["RANK"]),
        size=size,
        node=f"{socket.gethostname()}/{env.get('GROUP_RANK', '')}",
        one_host=int(env.get("LOCAL_WORLD_SIZE", 1)) == size
        or env["MASTER_ADDR"] in ("localhost", "127.0.0.1"),
        master=env["MASTER_ADDR"],
        port=int(env["MASTER_PORT"]),
        has_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        job=env.get("TORCHELASTIC_RUN_ID", ""),
        supervisor=f"{host.pid_space()}/{logs or (os.getppid(), host.start_ticks(os.getppid()))}",
        restarts_left=most - int(env.get("TORCHELASTIC_RESTART_COUNT", 0)),
        restartable=most > 0,
    )


def _is_slurm_step(env: Mapping[str, str]) -> bool:
    """Tell a task of `srun` from a batch script or a shell, which have similar variables."""
    in_step = any(name.startswith("SLURM_STEP") for name in env) and "SLURM_PROCID" in env
    special = not 0 <= int(env.get("SLURM_STEP_ID", 0)) < _FIRST_SPECIAL_STEP
    return in_step and not special and "SLURM_PTY_PORT" not in env


def _in_slurm(env: Mapping[str, str]) -> JobMember:
    hosts = env.get("SLURM_STEP_NODELIST") or env["SLURM_JOB_NODELIST"]
    job = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    return JobMember(
        launcher="slurm",
        rank=int(env["SLURM_PROCID"]),
        size=int(env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"]),
        node=f"{socket.gethostname()}/{env.get('SLURM_NODEID', '')}",
        one_host=first_host(hosts) == hosts,
        master=env.get("MASTER_ADDR") or first_host(hosts),
        port=int(env.get("MASTER_PORT") or 20_000 + zlib.crc32(job.encode()) % 10_000),
        job=job,
    )
