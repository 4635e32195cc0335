"""The time that is left to clean up, once a signal has asked the command to stop."""

import math
import time

_end_s = math.inf


def allow(seconds: float) -> None:
    """From now on, every wait that asks `is_overdue` ends within that time."""
    global _end_s
    _end_s = min(_end_s, time.monotonic() + seconds)


def is_overdue(reserve_s: float = 0) -> bool:
    """Tell whether the time is up, but for what is kept in reserve for later steps."""
    return time.monotonic() > _end_s - reserve_s
