"""A Linux guest in QEMU, for what the host's kernel may lack. It sees the host's files, read-only.

QEMU emulates the processor, so the guest boots on any host. It has no network but its loopback.
"""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.command import ROOT
from tests.support.needs import absent, program

KERNEL = ROOT / ".tools/kernel"
_BOOTED = "the guest has booted"
_INIT = """\
#!/busybox sh
for module in {modules}; do /busybox insmod /$module; done
/busybox mount -t 9p -o ro,trans=virtio,msize=512000,cache=loose host /host
/busybox mount -t proc proc /host/proc
/busybox mount -t sysfs sys /host/sys
/busybox mount -t devtmpfs dev /host/dev
/busybox mount -t tmpfs run /host/run
/busybox cp /script /host/run/script
/busybox chroot /host /bin/sh -c 'echo {booted}; . /run/script'
/busybox poweroff -f
"""


def run_in_guest(script, folder, timeout_s):
    """Run a shell script as the guest's root, and return all that the guest printed."""
    image = next(KERNEL.glob("boot/vmlinuz-*"), None)
    if image is None:
        absent("needs a kernel for the guest, which `make guest` fetches")
    initrd = _initrd(script, folder, image.name.removeprefix("vmlinuz-"))
    shared = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
    command = [program("qemu-system-x86_64"), "-accel", "tcg", "-m", "1G", "-nodefaults"]
    command += ["-display", "none", "-serial", "stdio", "-no-reboot", "-virtfs", shared]
    command += ["-kernel", image, "-initrd", initrd]
    command += ["-append", "console=ttyS0 quiet panic=-1 mitigations=off"]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout_s
    )
    if _BOOTED not in done.stdout:
        pytest.skip(f"no guest boots on this machine: {(done.stdout + done.stderr)[-500:]}")
    return done.stdout


def _initrd(script, folder, version):
    """Pack the first program of the guest, with the modules that reach the host's files."""
    tree = folder / "initrd"
    (tree / "host").mkdir(parents=True)
    shutil.copy(program("busybox"), tree / "busybox")
    ask = [program("modprobe"), "--show-depends", "-d", KERNEL, "-S", version, "-a"]
    answer = subprocess.check_output([*ask, "virtio_pci", "9pnet_virtio", "9p"], text=True)
    modules = dict.fromkeys(Path(line.split()[1]) for line in answer.splitlines())
    for module in modules:
        shutil.copy(module, tree)
    names = " ".join(module.name for module in modules)
    (tree / "init").write_text(_INIT.format(modules=names, booted=_BOOTED))
    (tree / "init").chmod(0o755)
    (tree / "script").write_text(script)
    pack = "find . | ./busybox cpio -o -H newc > ../initrd.cpio"
    subprocess.run(pack, shell=True, cwd=tree, check=True, capture_output=True)
    return folder / "initrd.cpio"
