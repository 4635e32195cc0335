"""Facts about this machine and this process, from the kernel."""

import ctypes
import os
import re
import resource
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_MFD_CLOEXEC = 1


class Mount(NamedTuple):
    point: str
    filesystem: str
    options: str


def mount_of(path: Path) -> Mount:
    """The mount that holds `path`: the last of those with the longest matching point."""
    real = path.resolve()
    best = Mount("", "unknown", "")
    for line in _read("/proc/self/mountinfo").splitlines():
        head, _, tail = line.partition(" - ")
        fields, source = head.split(), tail.split()
        point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), fields[4])
        if real.is_relative_to(point) and len(point) >= len(best.point):
            options = dict.fromkeys(f"{fields[5]},{source[-1]}".split(","))
            best = Mount(point, source[0], ",".join(options))
    return best


def available_memory_bytes(root: Path = Path("/")) -> int:
    """What new processes may use: the machine's free memory, or less under a container's limit."""
    available = _field(_read(root / "proc/meminfo"), "MemAvailable") * 1024
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
            stat = _read(folder / "memory.stat")
            prefix = "total_" if "total_active_file" in stat else ""
            cache = _field(stat, f"{prefix}active_file") + _field(stat, f"{prefix}inactive_file")
            available = min(available, int(limit) - int(used or 0) + cache)
    return max(available, 0)


def usable_cpus(root: Path = Path("/")) -> float:
    """The cores that this process may run on, or fewer under a container's quota."""
    cpus = float(len(os.sched_getaffinity(0)))
    for folder in _cgroups(root, "cpu"):
        quota = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if quota[0].isdigit():
            cpus = min(cpus, int(quota[0]) / int(quota[1]))
    return cpus


def cpu_model() -> str:
    match = re.search(r"^model name\s*:\s*(.+)$", _read("/proc/cpuinfo"), re.M)
    return match[1] if match else os.uname().machine


def memory_bytes(field: str) -> int:
    """A size from this process's status, such as `VmRSS` or `VmHWM`."""
    return _field(_read("/proc/self/status"), field) * 1024


def private_bytes(pid: int) -> int:
    """The memory that a process shares with no other."""
    return _field(_read(f"/proc/{pid}/smaps_rollup"), "Private_Dirty") * 1024


def cpu_s(pid: int) -> float:
    """Of a process, and of the children that it has waited for. 0 once it has gone."""
    fields = _read(f"/proc/{pid}/stat").rpartition(") ")[2].split()
    try:
        own_s = time.clock_gettime(~pid << 3 | 2)  # As `clock_getcpuclockid` makes it.
        return own_s + (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
    except (OSError, IndexError):
        return 0.0


def device_read_bytes() -> int:
    """Bytes that the kernel has fetched from block devices for this process."""
    return _field(_read("/proc/self/io"), "read_bytes")


def shared_memory_bytes() -> int:
    """The free space in `/dev/shm`."""
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0


def likely_gpus() -> int:
    """What the driver shows, for a command that cannot afford to load torch and ask it."""
    count = len(list(Path("/dev").glob("nvidia[0-9]*")))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        count = min(count, sum(name not in ("", "-1") for name in visible.split(",")))
    return count


def pid_space() -> str:
    namespace = os.stat("/proc/self/ns/pid").st_ino if os.path.exists("/proc/self/ns/pid") else 0
    return f"{boot_id()}/{namespace}"


def boot_id() -> str:
    """Equal for two processes only if they share a monotonic clock."""
    return f"{os.uname().nodename}/{_read('/proc/sys/kernel/random/boot_id')}"


def start_ticks(pid: int) -> int | None:
    """Tells a process from a later one with its pid. -1 for a zombie; `None` if none is seen."""
    fields = _read(f"/proc/{pid}/stat").rpartition(") ")[2].split()
    if not fields:
        return None
    return -1 if fields[0] == "Z" else int(fields[19])


def process_exists(pid: int) -> bool:
    """Also where `/proc` hides other users' processes."""
    try:
        os.getsid(pid)
    except (ProcessLookupError, OverflowError):
        return False
    return True


def die_with_parent(parent_pid: int) -> None:
    """Have the kernel kill this process, even a stopped one, when its parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


def outlive_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, 0)


def memory_file(name: str) -> int:
    """A file that lies in no file system. Conda's Python lacks `os.memfd_create`."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def set_process_name(name: str) -> None:
    """As `top` and `ps -o comm` show it."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def open_file_limit() -> int:
    """The most that a process may raise its own to."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def raise_open_file_limit() -> None:
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_file_limit(),) * 2)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, in both versions of the hierarchy."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            base = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (base / folder for folder in (relative, *relative.parents))


def _read(path: Path | str) -> str:
    try:
        return Path(path).read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _field(text: str, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)", text, re.M)
    return int(match[1]) if match else 0
