"""A FUSE mount that takes one write at a time, at 40 MB/s: for each file, or for all files."""

import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import contextmanager

from tests.support.command import ROOT, wait_until
from tests.support.needs import program, root

_BYTES_PER_S = 40e6


def serve(below, mount, limit):
    import mfusepy

    locks = defaultdict(threading.Lock)

    class Slow(mfusepy.Operations):
        use_ns = True

        def getattr(self, path, fh=None):
            status = os.lstat(below + path)
            return {name: getattr(status, name) for name in ("st_mode", "st_size", "st_nlink")}

        def readdir(self, path, fh):
            return [".", "..", *os.listdir(below + path)]

        def mkdir(self, path, mode):
            os.mkdir(below + path)

        def rmdir(self, path):
            os.rmdir(below + path)

        def unlink(self, path):
            os.unlink(below + path)

        def rename(self, old, new):
            os.rename(below + old, below + new)

        def truncate(self, path, length, fh=None):
            os.truncate(below + path, length)

        def create(self, path, mode, flags=0):
            return os.open(below + path, os.O_RDWR | os.O_CREAT)

        def open(self, path, flags):
            return os.open(below + path, os.O_RDWR)

        def read(self, path, size, offset, fh):
            return os.pread(fh, size, offset)

        def write(self, path, data, offset, fh):
            with locks[path if limit == "each file" else None]:
                time.sleep(len(data) / _BYTES_PER_S)
            return os.pwrite(fh, data, offset)

        def release(self, path, fh):
            os.close(fh)

    mfusepy.FUSE(Slow(), mount, foreground=True, hard_remove=True, big_writes=True)


@contextmanager
def slow_mount(folder, limit):
    root()
    program("fusermount3")
    below, mount = folder / "below", folder / "mount"
    for place in (below, mount):
        place.mkdir(parents=True)
    server = subprocess.Popen([sys.executable, "-m", __name__, below, mount, limit], cwd=ROOT)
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
