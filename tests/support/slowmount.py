"""A FUSE mount with a fixed rate for reads and writes: for each file, or for all files."""

import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import contextmanager

from tests.support.command import ROOT, wait_until
from tests.support.needs import program, root


def serve(below, mount, limit, bytes_per_s):
    import mfusepy

    locks = defaultdict(threading.Lock)

    def pace(path, data):
        with locks[path if limit == "each file" else None]:
            time.sleep(len(data) / float(bytes_per_s))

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
            data = os.pread(fh, size, offset)
            pace(path, data)
            return data

        def write(self, path, data, offset, fh):
            pace(path, data)
            return os.pwrite(fh, data, offset)

        def release(self, path, fh):
            os.close(fh)

    mfusepy.FUSE(Slow(), mount, foreground=True, hard_remove=True, big_writes=True)


@contextmanager
def slow_mount(folder, limit, bytes_per_s=40e6):
    root()
    program("fusermount3")
    below, mount = folder / "below", folder / "mount"
    for place in (below, mount):
        place.mkdir(parents=True)
    command = [sys.executable, "-m", __name__, below, mount, limit, str(bytes_per_s)]
    server = subprocess.Popen(command, cwd=ROOT)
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
