"""A real FUSE mount with the documented rules of Mountpoint for S3, which counts what it is asked.

Writes must be in order, and none may follow an fsync. A file appears whole, at its fsync or close.
There is no rename and no overwrite. With the rules of gcsfuse it takes all that, and only counts.
"""

import errno
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.command import ROOT, wait_until
from tests.support.needs import program, root


def refuse(number):
    raise OSError(number, os.strerror(number))


def serve(below, mount, log, *rules):
    import mfusepy

    strict, uploads = "gcsfuse" not in rules, {}

    def note(event, path):
        with open(log, "a") as file:
            file.write(f"{event} {path}\n")

    def finish(path, fd):
        if upload := uploads.get(fd):
            os.replace(upload["staged"], below + path)
            uploads[fd] = None

    class Bucket(mfusepy.Operations):
        use_ns = True

        def getattr(self, path, fh=None):
            staged = [u["staged"] for u in list(uploads.values()) if u and u["path"] == path]
            status = os.lstat(staged[0] if staged else below + path)
            return {name: getattr(status, name) for name in ("st_mode", "st_size", "st_nlink")}

        def readdir(self, path, fh):
            return [".", "..", *os.listdir(below + path)]

        def mkdir(self, path, mode):
            os.mkdir(below + path)

        def rmdir(self, path):
            os.rmdir(below + path)

        def unlink(self, path):
            refuse(errno.EPERM) if "no-delete" in rules else os.unlink(below + path)

        def rename(self, old, new):
            if strict or os.path.isdir(below + old):
                refuse(errno.ENOSYS if strict else errno.EMFILE)
            os.rename(below + old, below + new)

        def create(self, path, mode, flags=0):
            fd, staged = tempfile.mkstemp(dir=os.path.dirname(log))
            uploads[fd] = {"path": path, "staged": staged, "size": 0}
            return fd

        def open(self, path, flags):
            if flags & (os.O_WRONLY | os.O_RDWR):
                return refuse(errno.EPERM) if strict else self.create(path, 0)
            note("open", path)
            return os.open(below + path, os.O_RDONLY)

        def truncate(self, path, length, fh=None):
            refuse(errno.EPERM) if strict else os.truncate(below + path, length)

        def read(self, path, size, offset, fh):
            return os.pread(fh, size, offset)

        def write(self, path, data, offset, fh):
            if not (upload := uploads[fh]) or offset != upload["size"]:
                note("out-of-order", path)
                if strict or not upload:
                    refuse(errno.EINVAL)
            upload["size"] = offset + len(data)
            return os.pwrite(fh, data, offset)

        def fsync(self, path, datasync, fh):
            finish(path, fh)

        def flush(self, path, fh):
            if (uploads.get(fh) or {}).get("size"):
                finish(path, fh)

        def release(self, path, fh):
            finish(path, fh)
            uploads.pop(fh, None)
            os.close(fh)

    mfusepy.FUSE(Bucket(), mount, foreground=True, hard_remove=True, fsname="mountpoint-s3")


class Mounted:
    def __init__(self, folder, server):
        self.path, self.below, self.server = folder / "mount", folder / "below", server
        self._log = folder / "log"

    def seen(self, event):
        """The path of each such event: `open` for reading, or a write `out-of-order`."""
        lines = (line.partition(" ") for line in self._log.read_text().splitlines())
        return [path for name, _, path in lines if name == event]


@contextmanager
def bucket_mount(folder, *rules):
    root()
    program("fusermount3")
    places = [Path(folder, name) for name in ("below", "mount", "log")]
    for place in places:
        place.touch() if place.name == "log" else place.mkdir(parents=True)
    server = subprocess.Popen([sys.executable, "-m", __name__, *places, *rules], cwd=ROOT)
    try:
        wait_until(lambda: os.path.ismount(places[1]) or server.poll() is not None)
        assert server.poll() is None
        yield Mounted(Path(folder), server)
    finally:
        server.kill()
        server.wait()
        subprocess.run(["umount", "--lazy", places[1]], check=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
