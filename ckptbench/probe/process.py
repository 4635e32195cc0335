"""Facts about the job's process and its host, from the kernel and from what it has imported."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import re
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple

from .handlers import reraise_if_from_a_handler

RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


class Io(NamedTuple):
    """This process's counts of bytes: through system calls, and to and from storage."""

    read: int = 0
    written: int = 0
    fetched: int = 0
    stored: int = 0


def read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError as error:
        reraise_if_from_a_handler(error)
        return ""


def _field(text: str, name: str) -> int:
    match = re.search(rf"^{name}:\s+(\d+)", text, re.M)
    return int(match[1]) if match else 0


def io_counts() -> Io:
    text = read("/proc/self/io")
    return Io(*(_field(text, name) for name in ("rchar", "wchar", "read_bytes", "write_bytes")))


def resident_bytes(pid: int | str = "self") -> int:
    fields = read(f"/proc/{pid}/statm").split()
    return int(fields[1]) * mmap.PAGESIZE if fields else 0


class _HeapCounts(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("others", ctypes.c_size_t * 8),
        ("fordblks", ctypes.c_size_t),
        ("keepcost", ctypes.c_size_t),
    )


@functools.lru_cache(maxsize=None)
def _mallinfo2() -> Any:
    function = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if function:
        function.restype = _HeapCounts
    return function


def freed_heap_bytes() -> int:
    """Measure what this process has freed and `malloc` still holds. It is 0 before glibc 2.33."""
    mallinfo2 = _mallinfo2()
    return int(mallinfo2().fordblks) if mallinfo2 else 0


def peak_resident_bytes(pid: int | str = "self") -> int:
    return _field(read(f"/proc/{pid}/status"), "VmHWM") * 1024


def stat_fields(pid: int) -> list[str]:
    """Read the fields of `/proc/PID/stat` that follow the command's name."""
    return read(f"/proc/{pid}/stat").rpartition(") ")[2].split()


def start_ticks(pid: int) -> str | None:
    """Read when a process started, which tells it from a later one. `None` if it has ended."""
    fields = stat_fields(pid)
    return fields[19] if fields and fields[0] != "Z" else None


def started_at() -> float | None:
    """Give this process's start on the monotonic clock, to within a tick of the kernel's."""
    ticks = int(start_ticks(os.getpid()) or 0)  # gVisor shows none.
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.monotonic() - age_s if ticks and age_s >= 0 else None


def gpu_bytes() -> tuple[int, int] | None:
    """Give what tensors hold of this process's GPU, and its size. It waits for no GPU."""
    cuda: Any = sys.modules.get("torch.cuda")
    if not (cuda and cuda.is_initialized() and (used := cuda.memory_allocated())):
        return None
    return used, cuda.get_device_properties(cuda.current_device()).total_memory


def group_timeout_s(module: Any) -> float | None:
    """torch has no public call for it."""
    with suppress(AttributeError, RuntimeError, ValueError):
        group = module.group.WORLD
        backends = map(group._get_backend, group._device_types)
        return float(min(each.options._timeout for each in backends).total_seconds())
    return None


def is_in_backward() -> bool:
    torch: Any = sys.modules["torch"]
    return bool(torch._C._current_graph_task_id() != -1)


def distributed() -> Any:
    """Give `torch.distributed`, if this process has joined a group."""
    module: Any = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def launched_rank() -> int | None:
    values = (os.environ.get(name, "") for name in RANK_VARIABLES)
    return next((int(value) for value in values if value.isdigit()), None)


def is_data_worker() -> bool:
    workers = sys.modules.get("torch.utils.data._utils.worker")
    return getattr(workers, "_worker_info", None) is not None


def version_of(package: str) -> str | None:
    version = getattr(sys.modules.get(package), "__version__", None)
    return str(version) if version else None


def described() -> dict[str, Any]:
    return {
        "kind": "process",
        "pid": os.getpid(),
        "parent": os.getppid(),
        "cpus": len(os.sched_getaffinity(0)),
        "python": ".".join(map(str, sys.version_info[:3])),
    }


def host_described() -> dict[str, Any]:
    """Describe this host. Processes with the same `clock` share their monotonic time."""
    system = os.uname()
    model = re.search(r"^model name\s*:\s*(.+)$", read("/proc/cpuinfo"), re.M)
    offsets = read("/proc/self/timens_offsets").split()
    return {
        "clock": " ".join([system.nodename, read("/proc/sys/kernel/random/boot_id"), *offsets]),
        "wall_offset": time.time() - time.monotonic(),
        "host": system.nodename,
        "system": f"{system.sysname} {system.release}",
        "cpu": model[1] if model else system.machine,
        "memory_bytes": _field(read("/proc/meminfo"), "MemTotal") * 1024,
    }
