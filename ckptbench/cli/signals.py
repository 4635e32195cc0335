"""End a command that a signal stops: say so at once, clean up, and be gone before a SIGKILL."""

import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType

from ckptbench import stopping
from ckptbench.errors import Interrupted

# A scheduler's SIGKILL may follow its SIGTERM after 10 s. Saving and printing take the rest.
_CLEAN_UP_S, _LAST_WORDS_S = 6.0, 3.0
# `timeout` and wrappers deliver one signal twice.
_REPEAT_S = 1.0


class _Handler:
    first_s: float | None = None

    def __call__(self, number: int, _: FrameType | None) -> None:
        if self.first_s is None:
            self.first_s = time.monotonic()
            if number == signal.SIGINT:
                _say("stopping and cleaning up; another Ctrl-C skips that")
            else:
                _end_within(_CLEAN_UP_S, number)
            raise Interrupted(number)
        if time.monotonic() - self.first_s > _REPEAT_S:
            _end_within(0 if number == signal.SIGINT else _CLEAN_UP_S, number)


def handle_signals() -> None:
    # A caller that ignores SIGCHLD passes that on, and the kernel then throws exit codes away.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    handler = _Handler()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _end_within(seconds: float, number: int) -> None:
    def give_up() -> None:
        _say("stopped before the clean-up ended; `ckptbench clean TARGET` removes what is left")
        os._exit(128 + number)

    stopping.allow(seconds)
    timer = threading.Timer(seconds + _LAST_WORDS_S, give_up)
    timer.daemon = True
    timer.start()


def _say(message: str) -> None:
    """Write past Python's buffers, which the interrupted code may be using."""
    with suppress(OSError):
        os.write(2, f"note: {message}\n".encode())
