"""Facts about this machine and this process, from the kernel."""

import ctypes
import functools
import glob
import os
import re
import resource
import shutil
import signal
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ckptbench.probe.process import stat_fields

ASK_WITHOUT_CUDA = "PYTORCH_NVML_BASED_CUDA_CHECK"
"""With this variable set, `torch.cuda.is_available()` does not start the driver."""

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_PF_EXITING = 4
_NVIDIA, _PCI_DISPLAY = "0x10de", "0x03"

UNREADABLE = (OSError, psutil.Error, AttributeError, LookupError, ValueError, RuntimeError)
"""What psutil raises where a kernel such as gVisor lacks a fact, or words it otherwise."""


class Mount(NamedTuple):
    point: str
    filesystem: str
    options: str
    source: str = ""


def mount_of(path: Path) -> Mount:
    """Find the mount that holds `path`: the last of those with the longest matching point."""
    real = Path(os.path.realpath(path))
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)
    ]
    best = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if best is None:
        return Mount("", "unknown", "")
    return Mount(best.mountpoint, best.fstype, best.opts, best.device)


def available_memory_bytes(root: Path = Path("/")) -> int:
    """Measure the memory that new processes may use, under a container's limit too."""
    available = psutil.virtual_memory().available
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
            stat = _read(folder / "memory.stat")
            prefix = "total_" if "total_active_file" in stat else ""
            cache = _field(stat, f"{prefix}active_file") + _field(stat, f"{prefix}inactive_file")
            available = min(available, int(limit) - int(used or 0) + cache)
    return max(available, 0)


@functools.cache
def dirty_limit_bytes(mount_point: str) -> int | None:
    """Read how much this host lets a file system hold unwritten, before its writers must wait."""
    limits = [_field(_read("/proc/vmstat"), "nr_dirty_threshold") * resource.getpagesize()]
    with suppress(OSError):
        device = os.stat(mount_point).st_dev
        settings = Path(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}")
        if _read(settings / "strict_limit") == "1":
            limits.append(int(_read(settings / "max_bytes") or 0))
    return min(filter(None, limits), default=None)


def usable_cpus(root: Path = Path("/")) -> float:
    """Count the cores that this process may run on, or fewer under a container's quota."""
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


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    """Read this process's own peak. `getrusage` would count its parent's, before the fork."""
    return _field(_read("/proc/self/status"), "VmHWM") * 1024


def private_bytes(pid: int) -> int:
    """Measure the memory that a process has written and shares with no other."""
    return _field(_read(f"/proc/{pid}/smaps_rollup"), "Private_Dirty") * 1024


def cpu_s(pid: int) -> float:
    """Read the CPU time of a process, and of the children that it has waited for. 0 if it is gone.

    Its own comes from its CPU clock, since psutil's ticks of 10 ms are longer than a small save.
    """
    try:
        times = psutil.Process(pid).cpu_times()
        own_s = time.clock_gettime(~pid << 3 | 2)  # As `clock_getcpuclockid` makes it.
    except UNREADABLE:
        return 0.0
    return own_s + times.children_user + times.children_system


def device_read_bytes() -> int | None:
    """Count the bytes that the kernel has fetched from block devices for this process."""
    with suppress(*UNREADABLE):
        return psutil.Process().io_counters().read_bytes
    return None


def shared_memory_bytes() -> int:
    """Measure the free space in `/dev/shm`."""
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0


def likely_gpus() -> int:
    """Count the GPUs that the driver shows, for a command that cannot afford to load torch."""
    count = len(list(Path("/dev").glob("nvidia[0-9]*")))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        count = min(count, sum(name not in ("", "-1") for name in visible.split(",")))
    return count


def has_nvidia_card(root: Path = Path("/")) -> bool:
    """Tell whether a GPU is there, with a driver or not, and has not been hidden on purpose."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    cards = (
        _read(device / "vendor") == _NVIDIA and _read(device / "class").startswith(_PCI_DISPLAY)
        for device in root.glob("sys/bus/pci/devices/*")
    )
    return any(root.glob("dev/nvidia[0-9]*")) or any(cards)


def numa_node_of(pci_device: Path) -> int | None:
    node = _read(pci_device / "numa_node")
    return int(node) if node.isdigit() else None


def numa_nodes(root: Path = Path("/")) -> list[int]:
    """List the NUMA nodes of the cores that this process may run on."""
    cpus = (root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in os.sched_getaffinity(0))
    return sorted({int(node.name[4:]) for cpu in cpus for node in cpu.glob("node[0-9]*")})


def pid_space() -> str:
    namespace = os.stat("/proc/self/ns/pid").st_ino if os.path.exists("/proc/self/ns/pid") else 0
    return f"{boot_id()}/{namespace}"


def boot_id() -> str:
    """Make an id that is equal for two processes only if they share a monotonic clock."""
    return f"{os.uname().nodename}/{_read('/proc/sys/kernel/random/boot_id')}"


def start_ticks(pid: int) -> int | None:
    """Read when a process started, as markers store it. -1 for a zombie; `None` if none is seen."""
    if not (fields := stat_fields(pid)):
        return None
    return -1 if fields[0] == "Z" else int(fields[19])


def is_ending(pid: int) -> bool:
    """Tell whether a process is gone, or is closing its files on the way out."""
    fields = stat_fields(pid)
    flags = int(fields[6]) if fields else 0
    return not flags or bool(flags & _PF_EXITING)  # gVisor shows no flags.


def catches(pid: int, number: int) -> bool:
    """Tell whether a process has a handler for a signal."""
    found = re.search(r"^SigCgt:\s*(\w+)", _read(f"/proc/{pid}/status"), re.M)
    return bool(found and int(found[1], 16) >> (number - 1) & 1)


def is_busy(pid: int) -> bool:
    """Tell whether any of a process's threads runs, or waits for a disk."""
    threads = (int(os.path.basename(path)) for path in glob.iglob(f"/proc/{pid}/task/*"))
    return any(stat_fields(thread)[:1] in (["R"], ["D"]) for thread in threads)


def files_being_written(pid: int) -> Iterator[str]:
    """List what a process has open to write, but not to append. psutil fails at this on gVisor."""
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            found = re.search(r"^flags:\s*(\d+)", _read(f"/proc/{pid}/fdinfo/{number}"), re.M)
            flags = int(found[1], 8) if found else 0
            if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND:
                path = os.path.realpath(f"/proc/{pid}/fd/{number}")
                if os.path.isfile(path):
                    yield path


def files_open_for_writing(places: Sequence[str]) -> list[str]:
    """List the files at or below some paths that any process which we may inspect is writing."""
    below = tuple(f"{os.path.realpath(place)}/" for place in places)
    found = []
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            path = os.readlink(link)
            # The mode of such a link shows how its file is open.
            if f"{path}/".startswith(below) and os.lstat(link).st_mode & stat.S_IWUSR:
                found.append(path)
    return found


def die_with_parent(parent_pid: int) -> None:
    """Have the kernel kill this process, even a stopped one, when its parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


def outlive_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, 0)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def memory_file(name: str) -> int:
    """Open a file that lies in no file system. Conda's Python lacks `os.memfd_create`."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def set_process_name(name: str) -> None:
    """Set the name that `top` and `ps -o comm` show."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def open_file_limit() -> int:
    """Read the most open files that this process may allow itself."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def raise_open_file_limit() -> None:
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_file_limit(),) * 2)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's control group and its ancestors, in both versions of cgroups."""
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
