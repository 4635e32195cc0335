"""Tell the probe's own errors from those that the job's signal handlers raise.

Python runs a handler in whatever code the main thread is in, so its exception can appear in ours.
"""

from __future__ import annotations

import inspect
import signal
import traceback
from types import FrameType


def reraise_if_from_a_handler(error: BaseException) -> None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(_is_handler(callee, caller) for caller, callee in zip(frames, frames[1:])):
        raise error


def _is_handler(callee: FrameType, caller: FrameType) -> bool:
    """A handler is still installed, or still has the frame that it interrupted as an argument."""
    handlers = map(signal.getsignal, signal.valid_signals())
    if any(getattr(handler, "__code__", None) is callee.f_code for handler in handlers):
        return True
    names, rest, _, values = inspect.getargvalues(callee)
    arguments = [*map(values.get, names), *values.get(rest or "", ())]
    return any(argument is caller for argument in arguments)
