"""Keep a drilled job and the drill's faults away from the files outside the trial's folder."""

import os
import resource
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptbench.commands.drill.job.hosts.outside import Outside, size_of
from ckptbench.commands.drill.job.hosts.syscalls import Listener, Syscall
from ckptbench.commands.drill.job.messages import Limit

_POLL_S = 0.01
_OPENING_S = 0.05
"""A file that we have let a process open may take this long to show as open."""
_IDLE_S, _LOG_GROWTH_BYTES = 3.0, 2**12
"""A file that stays open for this long, and grows by no more than this, is a log."""
_LONGEST_WAIT_S = 600.0


class Guard:
    """Answers the job's system calls on a thread of its own, so that none waits for the drill."""

    def __init__(
        self, listener: Listener, outside: Outside, being_written: Callable[[], set[str]]
    ) -> None:
        self._listener, self.outside, self._being_written = listener, outside, being_written
        self.victim: str | None = None
        """The user's file that the job was about to harm. That call waits until the job ends."""
        self.failure: Exception | None = None
        self.is_held: Callable[[Syscall], bool] = lambda _: False
        """It is asked on the guard's thread. A call that it takes waits for `release`."""
        self._lock = threading.RLock()
        self._limits: dict[int, Limit] = {}
        self._used_offsets: set[int] = set()
        self._logs: set[str] = set()
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._thread.join()
        os.close(self._listener.descriptor)

    @contextmanager
    def between_writes(self) -> Iterator[None]:
        """Wait until no file outside is half written, and let the job begin no other meanwhile."""
        with self._lock:
            while self.is_writing_outside():
                time.sleep(_POLL_S)
            yield

    def is_writing_outside(self) -> bool:
        writes = {
            path: each
            for path, each in self.outside.writes.copy().items()
            if path not in self._logs
        }
        now_s = time.monotonic()
        if any(now_s - each.began_s < _OPENING_S for each in writes.values()):
            return True
        for path in writes.keys() & (self._being_written() if writes else ()):
            write, size_bytes = writes[path], size_of(path)
            if size_bytes > write.size_bytes + _LOG_GROWTH_BYTES:
                write.size_bytes, write.changed_s = size_bytes, now_s
            if now_s - write.changed_s < _IDLE_S and now_s - write.began_s < _LONGEST_WAIT_S:
                return True
            self._logs.add(path)
        return False

    def limit(self, pid: int, limit: Limit | None) -> None:
        """Have the kernel end a process when it writes past an offset, with `RLIMIT_FSIZE`.

        That cuts a write in C++ or Rust at an exact byte. But it holds for all of a process's files
        and passes to its children, so it is lifted whenever the job opens a file outside.
        """
        with self._lock:
            if limit == self._limits.get(pid):
                return
            self._lift(pid)
            self._limits.pop(pid, None)
            if limit:
                self._limits[pid] = limit
                if not limit.from_next_open:
                    self._impose(pid)

    def release(self, call: Syscall) -> None:
        self._listener.let_through(call)

    def _serve(self) -> None:
        waiting = select.poll()
        waiting.register(self._listener.descriptor, select.POLLIN)
        try:
            while not self._is_closed:
                for _, events in waiting.poll(1000 * _POLL_S):
                    if not events & select.POLLIN:  # The filter has no process left.
                        return
                    if call := self._listener.receive():
                        with self._lock:
                            self._judge(call)
        except Exception as error:
            self.failure = error

    def _judge(self, call: Syscall) -> None:
        if call.kind:
            if victim := self.outside.victim_of(call):
                self.victim = self.victim or victim
                return
            self.outside.note(call)
        if call.kind == "open" and (self._limits or self._used_offsets):
            self._adjust_limits(call)
        if not self.is_held(call):
            self._listener.let_through(call)

    def _adjust_limits(self, call: Syscall) -> None:
        pid, path = process_of(call.thread), os.path.realpath(call.paths[0])
        if not self.outside.is_the_drills(path):
            for each in (pid, *self._limits):
                self._lift(each)
        elif pid in self._limits:
            self._impose(pid)
        else:
            self._lift(pid)

    def _impose(self, pid: int) -> None:
        offset_bytes = self._limits[pid].offset_bytes
        self._used_offsets.add(offset_bytes)
        with self.between_writes(), suppress(OSError, ValueError):
            _, hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (offset_bytes, hard))

    def _lift(self, pid: int) -> None:
        with suppress(OSError):
            soft, hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)
            if soft in self._used_offsets:
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (hard, hard))


def process_of(thread: int) -> int:
    with suppress(OSError):
        return int(Path(f"/proc/{thread}/status").read_bytes().partition(b"Tgid:")[2].split()[0])
    return thread
