"""Wrap `open`, to see a save by any route that goes through it, and a checkpoint's marker file."""

from __future__ import annotations

import builtins
import functools
import os
import stat
import threading
import time
from pathlib import Path
from typing import Any, Iterator

from . import compiling, process
from .call import Call, Frame, Given, Role
from .filecalls import BuiltinWrapper
from .places import is_marker, path_of_descriptor, place_of
from .tracker import Tracker

_MOST_FILES_IN_A_STEP = 10_000


def marker_calls(tracker: Tracker) -> Iterator[Call]:
    yield _marking(tracker, "pathlib", "Path.touch", 0, "self")
    yield _marking(tracker, "os", "symlink", 1, "dst")


def wrap_open(tracker: Tracker) -> None:
    """`io.open` stays as it is, since pickle looks for the built-in function under that name."""
    own: Any = _Open(tracker, builtins.open, _marking(tracker, "builtins", "open", 0, "file"))
    of_a_path = _Open(tracker, Path.open, _marking(tracker, "pathlib", "Path.open", 0, "self"))

    @functools.wraps(Path.open)
    def open_path(*args: Any, **kwargs: Any) -> Any:
        return of_a_path(*args, **kwargs)

    builtins.open = own
    Path.open = open_path  # type: ignore[method-assign]


def _marking(tracker: Tracker, module: str, attribute: str, index: int, name: str) -> Call:
    def place(given: Given) -> str | None:
        target = given.get(index, name)
        if not (isinstance(target, (str, os.PathLike)) and is_marker(os.fsdecode(target))):
            return None
        path = place_of(target)
        return path if path and tracker.is_near_a_save(path) else None

    def marked(frame: Frame, _result: Any) -> None:
        frame.notes.markers.append((frame.start, frame.place or ""))

    return Call(module, attribute, Role.BESIDE, place=place, needs_place=True, after=marked)


class _Open(BuiltinWrapper):
    _step = _files_in_step = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mode = args[1] if len(args) > 1 else kwargs.get("mode")
        if type(mode) is not str or "r" in mode or compiling.is_tracing():
            return self._original(*args, **kwargs)
        start = time.monotonic()
        file = super().__call__(*args, **kwargs)
        steps = self._tracker.steps
        # A job whose saves are known gains nothing from this.
        if "b" in mode and steps.count and not steps.save_count and not self._tracker.is_inside:
            self._tracker.guarded("files that the job opens", self._tell, file, start)
        return file

    def _tell(self, file: Any, start: float) -> None:
        tracker, steps = self._tracker, self._tracker.steps
        self._files_in_step = self._files_in_step + 1 if self._step == steps.count else 1
        self._step = steps.count
        if self._files_in_step > _MOST_FILES_IN_A_STEP or steps.saves_in_progress:
            return
        status, path = os.fstat(file.fileno()), path_of_descriptor(file.fileno())
        if (
            not (path and stat.S_ISREG(status.st_mode))
            or status.st_size
            or process.is_data_worker()
        ):
            return
        steps.flush()
        tracker.put(
            {
                "kind": "opened",
                "number": tracker.next_number(),
                "path": path,
                "descriptor": file.fileno(),
                "inode": status.st_ino,
                "start": start,
                "step": steps.count,
                "step_end": steps.last_end,
                "in_background": threading.get_ident() != steps.thread,
                "overwrites": path in tracker.opened,
                "least_bytes": steps.least_save_bytes,
            }
        )
        tracker.opened.add(path)
