"""A disk of a known rate: an ext4 image on a loop device, which a control group throttles."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Lacking, output_of

_CGROUPS = Path("/sys/fs/cgroup")


class SlowDisk(NamedTuple):
    path: Path
    device: str

    def read_bytes(self) -> int:
        """Count what the device has delivered so far."""
        return 512 * int(Path("/sys/dev/block", self.device, "stat").read_text().split()[2])

    def limit_dirty_pages(self, size_bytes: int) -> None:
        """Let this device alone hold only so much in the page cache."""
        settings = Path("/sys/class/bdi", self.device)
        (settings / "strict_limit").write_text("1")
        (settings / "max_bytes").write_text(str(size_bytes))


@contextmanager
def slow_disk(folder: Path, mb_s: int) -> Iterator[SlowDisk]:
    if os.geteuid() or not (_CGROUPS / "blkio").is_dir():
        raise Lacking("root, and the blkio controller of cgroups 1")
    image, mount = folder / "slow.img", folder / "slow"
    mount.mkdir()
    output_of("truncate", "--size=8G", image)
    output_of("mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", image)
    with ExitStack() as stack:
        loop = output_of("losetup", "--find", "--show", "--direct-io=on", image).strip()
        stack.callback(output_of, "losetup", "--detach", loop)
        output_of("mount", loop, mount)
        stack.callback(subprocess.run, ["umount", mount], check=True)
        number = os.stat(loop).st_rdev
        device = f"{os.major(number)}:{os.minor(number)}"
        # The kernel's own writers belong to the root group, so the device is throttled there.
        for way in ("read", "write"):
            limit = _CGROUPS / f"blkio/blkio.throttle.{way}_bps_device"
            limit.write_text(f"{device} {mb_s * 10**6}")
            stack.callback(limit.write_text, f"{device} 0")
        for name in ("strict_limit", "max_ratio"):
            setting = Path("/sys/class/bdi", device, name)
            stack.callback(setting.write_text, setting.read_text())
        yield SlowDisk(mount, device)
