"""Pause each system call by which a job changes or syncs a file, with seccomp's user notifications.

The filter holds for every process of the job, in any language. It needs libseccomp and Linux 5.5.
"""

import ctypes
import fcntl
import os
import re
import struct
from contextlib import suppress
from typing import Literal, NamedTuple

_ALLOW, _NOTIFY, _MASKED_EQUAL, _NO_NEW_PRIVILEGES = 0x7FFF0000, 0x7FC00000, 7, 3
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION, _RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_LEAST_KERNEL = (5, 5)
_AT_FDCWD, _PATH_MAX = -100, 4096

Kind = Literal["open", "rename", "link", "unlink", "mkdir", "symlink", "sync"]


class _Signature(NamedTuple):
    kind: Kind
    paths: tuple[tuple[int | None, int | None], ...]
    """For each path, the positions of its folder's descriptor and of its name."""
    flags: int | None = None
    """The position of an `open`'s flags. With none, the call truncates."""


_PLAIN, _AT = ((None, 0),), ((0, 1),)
_TWO_PLAIN, _TWO_AT = ((None, 0), (None, 1)), ((0, 1), (2, 3))
_SIGNATURES = {
    "open": _Signature("open", _PLAIN, 1),
    "openat": _Signature("open", _AT, 2),
    "openat2": _Signature("open", _AT, 2),
    "creat": _Signature("open", _PLAIN),
    "truncate": _Signature("open", _PLAIN),
    "rename": _Signature("rename", _TWO_PLAIN),
    "renameat": _Signature("rename", _TWO_AT),
    "renameat2": _Signature("rename", _TWO_AT),
    "link": _Signature("link", _TWO_PLAIN),
    "linkat": _Signature("link", _TWO_AT),
    "unlink": _Signature("unlink", _PLAIN),
    "unlinkat": _Signature("unlink", _AT),
    "rmdir": _Signature("unlink", _PLAIN),
    "mkdir": _Signature("mkdir", _PLAIN),
    "mkdirat": _Signature("mkdir", _AT),
    "symlink": _Signature("symlink", ((None, 1),)),
    "symlinkat": _Signature("symlink", ((1, 2),)),
    "fsync": _Signature("sync", ((0, None),)),
    "fdatasync": _Signature("sync", ((0, None),)),
    "syncfs": _Signature("sync", ()),
    "sync": _Signature("sync", ()),
}


class Syscall(NamedTuple):
    """A call that waits. `kind` is `None` if it changes nothing, or its caller has gone."""

    token: int
    thread: int
    kind: Kind | None = None
    paths: tuple[str, ...] = ()
    """They are absolute, and every link in them is resolved but the last."""
    flags: int = 0


def install_filter() -> int | None:
    """Filter this process and its future children. Returns the descriptor for a `Listener`."""
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    try:
        library = _library()
    except OSError:
        return None
    if release < _LEAST_KERNEL or not hasattr(library, "seccomp_notify_fd"):
        return None
    rules = ctypes.c_void_p(library.seccomp_init(_ALLOW))
    for name, signature in _SIGNATURES.items():
        number = library.seccomp_syscall_resolve_name(name.encode())
        if signature.flags is None or name == "openat2":
            library.seccomp_rule_add_array(rules, _NOTIFY, number, 0, None)
            continue
        for mode in (os.O_WRONLY, os.O_RDWR):  # Reads are not slowed.
            condition = struct.pack("=IIQQ", signature.flags, _MASKED_EQUAL, mode, mode)
            library.seccomp_rule_add_array(rules, _NOTIFY, number, 1, condition)
    for no_new_privileges in (0, 1):  # Only root can do without that promise.
        library.seccomp_attr_set(rules, _NO_NEW_PRIVILEGES, no_new_privileges)
        if library.seccomp_load(rules) == 0:
            return int(library.seccomp_notify_fd(rules))
    return None


class Listener:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        resolve = _library().seccomp_syscall_resolve_name
        self._names = {resolve(name.encode()): name for name in _SIGNATURES}

    def receive(self) -> Syscall | None:
        data = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.descriptor, _RECEIVE, data)
        except OSError:  # A signal has ended the call.
            return None
        token, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(data)
        with suppress(OSError, OverflowError):
            return _decoded(Syscall(token, thread), self._names[number], arguments)
        return Syscall(token, thread)

    def let_through(self, call: Syscall) -> None:
        with suppress(OSError):
            fcntl.ioctl(self.descriptor, _SEND, _RESPONSE.pack(call.token, 0, 0, _CONTINUE))


def _decoded(call: Syscall, name: str, arguments: list[int]) -> Syscall:
    signature = _SIGNATURES[name]
    flags = os.O_WRONLY | os.O_TRUNC if signature.flags is None else arguments[signature.flags]
    paths = []
    with open(f"/proc/{call.thread}/mem", "rb", buffering=0) as memory:
        if name == "openat2":  # Its flags lie in a struct.
            [flags] = struct.unpack("=Q", os.pread(memory.fileno(), 8, flags))
        for folder, position in signature.paths:
            if position is None:
                paths.append(os.path.realpath(f"/proc/{call.thread}/fd/{arguments[0]}"))
                continue
            text = os.pread(memory.fileno(), _PATH_MAX, arguments[position]).partition(b"\0")[0]
            descriptor = _AT_FDCWD if folder is None else ctypes.c_int(arguments[folder]).value
            paths.append(_absolute(call.thread, descriptor, os.fsdecode(text)))
    if not flags & (os.O_WRONLY | os.O_RDWR):
        return call
    return call._replace(kind=signature.kind, paths=tuple(paths), flags=flags)


def _absolute(thread: int, descriptor: int, path: str) -> str:
    start = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
    path = re.sub(r"^/proc/self/|^/dev/(?=fd/)", f"/proc/{thread}/", path)
    folder, name = os.path.split(os.path.join(f"/proc/{thread}/{start}", path).rstrip("/"))
    return os.path.join(os.path.realpath(folder), name)


def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    return library
