"""Run the user's command as if nothing stood between it and its caller."""

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from ckptbench.errors import CkptbenchError

_FORWARDED = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1),
    *(signal.SIGUSR2, signal.SIGALRM, signal.SIGABRT, signal.SIGXCPU, signal.SIGURG),
)
# A scheduler signals a job's processes one after another.
_SPREAD_S = 0.05


class NotStartedError(CkptbenchError):
    """It has the exit code that a shell would give."""

    def __init__(self, program: str, error: OSError) -> None:
        is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        cause = "the command was not found" if is_missing else error.strerror
        super().__init__(f"cannot run {program}: {cause}")
        self.exit_code = 127 if is_missing else 126


class JobProcess:
    """It shares this process's group, terminal and descriptors, and gets each signal once."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._signals: SimpleQueue[int] = SimpleQueue()
        # While SIGCHLD is ignored, the kernel throws exit codes away. Only the job inherits that.
        ignored = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN
        inherit = partial(signal.signal, signal.SIGCHLD, signal.SIG_IGN) if ignored else None
        self._witness = _Witness()
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup: the job inherits that.
                signal.signal(number, lambda got, _: self._signals.put(got))
        try:
            self._process = subprocess.Popen(
                command, env=environment, close_fds=False, preexec_fn=inherit
            )
        except OSError as error:
            self._witness.close()
            raise NotStartedError(command[0], error) from None
        self._forwarder = threading.Thread(target=self._forward, daemon=True)
        self._forwarder.start()

    def wait(self) -> int:
        """Give the job's exit code, or as a shell does 128 and the signal that ended it."""
        code = self._process.wait()
        self._signals.put(0)
        self._forwarder.join()
        self._witness.close()
        return code if code >= 0 else 128 - code

    def _forward(self) -> None:
        leave_signals_to_the_main_thread()
        while number := self._signals.get():
            with suppress(ProcessLookupError):
                is_in_our_group = os.getpgid(self._process.pid) == os.getpgrp()
                if not (self._witness.has_got(number) and is_in_our_group):
                    self._process.send_signal(number)


def leave_signals_to_the_main_thread() -> None:
    """Python runs handlers there, and its wait for the job ends only for a signal of its own."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)


class _Witness:
    """A process beside the job that blocks signals, and so shows which were sent to all of them.

    Ctrl-C, `timeout` and Slurm signal the job themselves. A second signal might cut its last save.
    """

    def __init__(self) -> None:
        self._pid: int | None = None
        self._seen: set[int] = set()
        self._start()

    def _start(self) -> None:
        reading, self._writing = os.pipe()
        actions = [
            (os.POSIX_SPAWN_DUP2, reading, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        with suppress(OSError):  # With no witness, every signal is passed on.
            self._pid = os.posix_spawnp(
                "cat", ["cat"], {}, file_actions=actions, setsigmask=_FORWARDED
            )
        os.close(reading)

    def has_got(self, number: int) -> bool:
        if number not in self._seen:
            time.sleep(_SPREAD_S)
            if pending := self._pending():
                self._seen |= pending
                self.close()  # A signal stays pending, so the next one needs a new witness.
                self._start()
        has_got = number in self._seen
        self._seen.discard(number)
        return has_got

    def _pending(self) -> set[int]:
        try:
            status = Path(f"/proc/{self._pid}/status").read_text()
        except OSError:
            return set()
        found = re.search(r"^ShdPnd:\s*(\w+)", status, re.M)
        mask = int(found[1], 16) if found else 0
        return {number for number in _FORWARDED if mask & (1 << (number - 1))}

    def close(self) -> None:
        pid, self._pid = self._pid, None
        if pid:
            os.close(self._writing)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
