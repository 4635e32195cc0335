"""The error hierarchy. Each class carries the exit code that it ends a command with."""

import difflib
import errno
import os
import re
import signal
from collections.abc import Callable, Iterable

Notice = Callable[[str], None]
"""Tells the user of something that is no error."""

GATE_EXIT_CODE = 1
BUG_EXIT_CODE = 5

_NO_THREADS = (
    "the host allows no more processes or threads; raise `ulimit -u` or the container's limit"
)
_NO_FILES = "the host allows no more open files; raise `ulimit -n`"
_SHORTAGES = {
    errno.EMFILE: _NO_FILES,
    errno.ENFILE: _NO_FILES,
    errno.EAGAIN: _NO_THREADS,
    errno.ENOMEM: "the host ran out of memory",
    errno.ENOSPC: "/dev/shm or the temporary folder is full",
}
# gloo names its own source file, or itself at the start. A user's folder may be called gloo too.
_GLOO_ERROR = re.compile(r"^Gloo |/gloo/[\w/]+\.(cc|h):\d+|ProcessGroupGloo")
_CUDA_ERROR = re.compile(r"CUDA (error|out of memory|driver)|cudaError|NCCL error|NVIDIA driver")


class CkptbenchError(Exception):
    """Base of every error that ckptbench raises on purpose."""

    exit_code = BUG_EXIT_CODE


class UsageError(CkptbenchError):
    """Bad input, or a run that was refused before its start."""

    exit_code = 2


class StorageError(CkptbenchError):
    """The storage failed a request."""

    exit_code = 3
    reason = ""
    """The cause alone, without the request that met it."""
    status = 0
    """The status of the HTTP answer, if there was one."""


class TransientError(StorageError):
    """A failed request that is worth another attempt."""


class ThrottledError(TransientError):
    """The store answered that it is too busy, as a fresh bucket does for minutes."""


class UnavailableError(ThrottledError):
    """A 503 that does not ask to slow down. A balancer with no server behind it answers so too."""


class UnreachableError(TransientError):
    """The store gave no answer."""


class RejectedError(StorageError):
    """The storage answered no: credentials, permissions, a missing bucket or a lack of space."""


class MissingError(StorageError):
    """A file is absent, or ends before the bytes that were asked for."""


class CommandError(CkptbenchError):
    """A command of the user's failed. Its output may hold tokens, and is shown but not stored."""

    exit_code = 3

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


class RankError(CkptbenchError):
    """A rank died or hung."""

    exit_code = 3


class PeerLostError(RankError):
    """A collective failed, most likely because another rank has ended or failed."""


class DataError(CkptbenchError):
    """Data came back wrong, missing or unreadable."""

    exit_code = 4


class EngineError(CkptbenchError):
    """A user's own engine raised. The exit code is that of the error that it most likely means."""

    def __init__(self, message: str, exit_code: int = StorageError.exit_code) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Interrupted(KeyboardInterrupt):
    """A signal asked us to stop. Not an `Exception`, so that no library swallows it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("interrupted" if signal_number == 2 else "terminated")
        self.exit_code = 128 + signal_number


def exit_code_of(error: BaseException) -> int:
    error = host_failure(error) or error
    if isinstance(error, CkptbenchError | Interrupted):
        return error.exit_code
    return 130 if isinstance(error, KeyboardInterrupt) else BUG_EXIT_CODE


def message_of(error: BaseException) -> str:
    error = host_failure(error) or error
    if isinstance(error, CkptbenchError | KeyboardInterrupt):
        return str(error) or "interrupted"
    return f"a bug in ckptbench: {type(error).__name__}: {error}"


def host_failure(error: BaseException) -> RankError | None:
    """Translate a host's lack of something into one of ours. Any other error gives `None`."""
    if isinstance(error, MemoryError):
        return RankError("it ran out of memory")
    number = _error_number(error)
    if number not in _SHORTAGES:
        return None
    cause = _SHORTAGES[number]
    if number == errno.ENOSPC and "</torch_" in str(error):
        cause = "/dev/shm is full; enlarge it, or free some of it"
    return RankError(f"{cause} ({first_line(error)})")


def _error_number(error: BaseException) -> int | None:
    """Find a system call's error. torch and gloo give it only in words, after any path."""
    if isinstance(error, OSError):
        return error.errno
    if not isinstance(error, RuntimeError):
        return None
    text = first_line(error)
    if text == "can't start new thread":
        return errno.EAGAIN
    if text.startswith("unable to allocate shared memory"):  # torch ends it with a stale error.
        return errno.ENOSPC
    for number in _SHORTAGES:
        if re.search(rf"(^|[ (]){os.strerror(number)}( \({number}\)|\))?\.?$", text):
            return number
    return None


def is_caused_by(error: BaseException | None, kind: type[BaseException]) -> bool:
    """Tell whether an error of this kind lies behind another, however libraries have wrapped it."""
    while error is not None and not isinstance(error, kind):
        error = error.__cause__ or error.__context__
    return error is not None


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> UsageError:
    """Make the error for a name that is not among `valid`, with the nearest one that is."""
    names = list(valid)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(names)}"
    return UsageError(f"unknown {kind} '{name}'; {hint}")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def lost_peer(error: RuntimeError) -> PeerLostError | None:
    """Translate a gloo error into one of ours. Any other error gives `None`."""
    if not _GLOO_ERROR.search(first_line(error)) or host_failure(error):
        return None
    return as_lost_peer(error)


def as_lost_peer(error: BaseException) -> PeerLostError:
    """Make the error of a rank whose collective has failed with `error`."""
    return PeerLostError(f"it lost the other ranks: {first_line(error)}")


def gpu_failure(error: BaseException | None) -> CkptbenchError | None:
    """Translate a CUDA error into one of ours, so that it is blamed on no file and on no bug."""
    if not isinstance(error, RuntimeError):
        return None
    first = first_line(error)
    if not _CUDA_ERROR.search(first):
        return None
    if "out of memory" not in first and "ALLOC_FAILED" not in first:
        return RankError(f"its GPU failed: {first}")
    three_sentences = " ".join(re.split(r"(?<=[.]) ", first)[:3])
    return UsageError(
        "its GPU ran out of memory; lower --scale or --size-per-rank, put fewer ranks on a GPU, or "
        f"end what else uses it. {three_sentences}"
    )


def cause_of_death(status: int) -> str:
    """Say how a process ended. A negative status is the number of a signal."""
    if status >= 0:
        return f"it exited with code {status}"
    names = {number.value: number.name for number in signal.Signals}
    name = names.get(-status, f"signal {-status}")
    hint = {
        "SIGKILL": " (by a person, a scheduler or a lack of memory)",
        "SIGBUS": " (/dev/shm may be full, or a mapped file has shrunk)",
    }.get(name, "")
    return f"it was killed by {name}{hint}"
