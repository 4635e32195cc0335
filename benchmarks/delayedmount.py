"""A real FUSE mount of a folder, on which every request waits as for a round trip."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.command import ROOT, wait_until


def serve(below, mount, delay_s, read_ahead_bytes):
    import mfusepy

    def delayed(call):
        def answer(_, path, *arguments, **options):
            time.sleep(float(delay_s))
            return call(below + path, *arguments)

        return answer

    def getattr_(path, fh=None):
        status = os.lstat(path)
        return {name: getattr(status, name) for name in ("st_mode", "st_size", "st_nlink")}

    calls = {
        "getattr": getattr_,
        "readdir": lambda path, fh: [".", "..", *os.listdir(path)],
        "mkdir": os.mkdir,
        "rmdir": os.rmdir,
        "unlink": os.unlink,
        "rename": lambda path, new: os.rename(path, below + new),
        "create": lambda path, mode, flags=0: os.open(path, os.O_RDWR | os.O_CREAT, mode),
        "open": lambda path, flags: os.open(path, os.O_RDWR),
        "truncate": lambda path, length, fh=None: os.truncate(path, length),
        "read": lambda path, size, offset, fh: os.pread(fh, size, offset),
        "write": lambda path, data, offset, fh: os.pwrite(fh, data, offset),
        "fsync": lambda path, datasync, fh: os.fsync(fh),
        "release": lambda path, fh: os.close(fh),
    }
    methods = {name: delayed(call) for name, call in calls.items()} | {"use_ns": True}
    # It takes writes in any order, as the file system whose name it bears does.
    operations = type("Delayed", (mfusepy.Operations,), methods)()
    mfusepy.FUSE(
        operations,
        mount,
        foreground=True,
        hard_remove=True,
        subtype="ceph-fuse",
        entry_timeout=60,  # As NFS does, it remembers names and sizes for a while.
        attr_timeout=60,
        **({"max_readahead": read_ahead_bytes, "kernel_cache": True} if read_ahead_bytes else {}),
    )


@contextmanager
def delayed_mount(folder, delay_s, read_ahead_bytes=""):
    """With a read-ahead, it also keeps a file's pages when that is opened again, as NFS does."""
    below, mount = Path(folder, "below"), Path(folder, "mount")
    below.mkdir()
    mount.mkdir()
    server = subprocess.Popen(
        [sys.executable, "-m", __name__, below, mount, str(delay_s), str(read_ahead_bytes)],
        cwd=ROOT,
    )
    try:
        wait_until(lambda: os.path.ismount(mount) or server.poll() is not None)
        assert server.poll() is None
        yield mount
    finally:
        server.kill()
        server.wait()
        subprocess.run(["umount", "--lazy", mount], check=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
