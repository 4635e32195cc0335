"""System calls for direct I/O and for the page cache."""

import ctypes
import errno
import fcntl
import mmap
import os
import threading
from collections.abc import Callable, Iterable

from ckptbench.units import GIB, KIB
from ckptbench.workloads.image import round_up

CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
_BOUNCE_BYTES = 512 * KIB
_SYNC_FILE_RANGE_WRITE = 2
_SYS_CACHESTAT = 451  # The same on x86 and Arm.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
_libc.sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
_per_thread = threading.local()


def aligned_bytes(view: memoryview, offset: int) -> int:
    """Count the bytes of a buffer that direct I/O can move at this offset in a file."""
    if view.readonly or len(view) < mmap.PAGESIZE or offset % mmap.PAGESIZE:
        return 0
    if ctypes.addressof(ctypes.c_char.from_buffer(view)) % mmap.PAGESIZE:
        return 0
    return len(view) - len(view) % mmap.PAGESIZE


def bounce_buffer() -> memoryview:
    """Give this thread's aligned memory, for what direct I/O cannot move in place."""
    if not hasattr(_per_thread, "bounce"):
        flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
        _per_thread.bounce = memoryview(mmap.mmap(-1, _BOUNCE_BYTES, flags))
    view: memoryview = _per_thread.bounce
    return view


def write_all(fd: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


def read_buffered(fd: int, into: memoryview, offset: int) -> int:
    done = 0
    while done < len(into) and (count := os.preadv(fd, [into[done:]], offset + done)):
        done += count
    return done


def read_direct(fd: int, into: memoryview, offset: int) -> int:
    """Read with direct I/O. Returns fewer bytes than asked for only at the end of the file."""
    done = 0
    while done < len(into):
        rest, position = into[done:], offset + done
        # A small read is one request through the bounce buffer, where in place it might be two.
        if len(rest) > _BOUNCE_BYTES // 8 and (wanted := min(aligned_bytes(rest, position), GIB)):
            count = os.preadv(fd, [rest[:wanted]], position)
        else:
            skip = position % mmap.PAGESIZE
            bounce = bounce_buffer()[: round_up(skip + len(rest), mmap.PAGESIZE)]
            count = min(os.preadv(fd, [bounce], position - skip) - skip, len(rest))
            if count > 0:
                rest[:count] = bounce[skip : skip + count]
        if count <= 0:
            break
        done += count
    return done


def preallocate(fd: int, size_bytes: int) -> None:
    """Lets parallel direct writes proceed without extending the file one at a time.

    `posix_fallocate` would write to every block where the file system lacks the call.
    """
    if _libc.fallocate(fd, 0, 0, size_bytes):
        number = ctypes.get_errno()
        if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(number, os.strerror(number))


def start_writeback(fds: Iterable[int], on_each: Callable[[], None]) -> None:
    """Start writing files out, without waiting. It promises nothing: an fsync must follow."""
    start = _libc.sync_file_range
    for fd in fds:
        start(fd, 0, 0, _SYNC_FILE_RANGE_WRITE)
        on_each()


def sync_folder(path: str) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder, as their server orders names.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(fd)


def sync_file_system(path: str) -> None:
    """Send out all that this host holds unwritten for the file system with this folder."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if _libc.syncfs(fd):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(fd)


def unsynced_bytes(fd: int) -> int | None:
    """Count a file's bytes that are only in the page cache. `None` before Linux 6.5."""
    whole_file, pages = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)()
    if _libc.syscall(ctypes.c_long(_SYS_CACHESTAT), fd, whole_file, pages, 0):
        return None
    _, dirty, being_written, *_ = pages
    return min(int(dirty + being_written) * mmap.PAGESIZE, os.fstat(fd).st_size)


def evict(fd: int) -> int:
    """Drop a file from the page cache, and return the bytes that stayed."""
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(fd):
        os.fsync(fd)  # Only clean pages are dropped.
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return cached_bytes(fd)
    return 0


def cached_bytes(fd: int) -> int:
    """Count a file's bytes in the page cache. Of another user's file the kernel does not tell."""
    size = os.fstat(fd).st_size
    cached = _resident_pages(fd, 0, size)
    if cached and hides_its_pages(fd):
        return 0
    return min(size, cached * mmap.PAGESIZE)


def is_mostly_cached(fd: int, offset: int, size_bytes: int) -> bool:
    """Tell whether the page cache holds most of a range, which must begin at a page."""
    cached_bytes = _resident_pages(fd, offset, size_bytes) * mmap.PAGESIZE
    return 2 * cached_bytes >= size_bytes and not hides_its_pages(fd)


def hides_its_pages(fd: int) -> bool:
    """The kernel calls every page of another user's file resident, even one far past the end."""
    return bool(_resident_pages(fd, round_up(os.fstat(fd).st_size, GIB) + GIB, 1))


def _resident_pages(fd: int, offset: int, size: int) -> int:
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, offset)
    if address == ctypes.c_void_p(-1).value:
        return 0  # What cannot be mapped has no pages in the cache.
    pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    _libc.mincore(address, size, pages)
    _libc.munmap(address, size)
    return len(pages) - pages.raw.count(0)


def is_direct(fd: int) -> bool:
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)


def reopen_buffered(fd: int) -> None:
    """Turn direct I/O off for a descriptor, also where the flag counts only at `open`."""
    buffered = os.open(f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE)
    os.dup2(buffered, fd, inheritable=False)
    os.close(buffered)
