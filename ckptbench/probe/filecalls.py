"""Wrap the calls of `os` that sync, rename and delete the job's checkpoints.

An audit hook would see more, but it also runs for every `id()`, and so slows each step.
"""

from __future__ import annotations

import functools
import os
import stat
import sys
import time
from typing import Any, Callable

from . import compiling
from .call import DELETING, OTHER, SYNCING, Call, Frame, Given, Role
from .places import is_marker, path_of_descriptor, place_of
from .tracker import Tracker


def wrap_file_calls(tracker: Tracker) -> None:
    def synced(frame: Frame, _result: Any) -> None:
        status = os.fstat(_descriptor(frame.given))
        if stat.S_ISREG(status.st_mode):
            frame.notes.synced_bytes += status.st_size
            frame.notes.data_end = time.monotonic()
            version = status.st_dev, status.st_ino, status.st_size
            frame.notes.synced.append((frame.start, *version))

    def renamed(frame: Frame, _result: Any) -> None:
        new_path = _path(frame.given, 1, "dst", "dst_dir_fd")
        if frame.place and new_path:
            frame.notes.changes.append((frame.start, frame.place, new_path))
            tracker.saved.add(new_path)
            if is_marker(new_path):
                frame.notes.markers.append((frame.start, new_path))

    def deleted(frame: Frame, _result: Any) -> None:
        if frame.place:
            frame.notes.changes.append((frame.start, frame.place, None))

    def of_a_checkpoint(find: Callable[[Given], str | None]) -> Callable[[Given], str | None]:
        def place(given: Given) -> str | None:
            path = find(given) if tracker.saved or tracker.opened or tracker.is_inside else None
            return path if path and (tracker.is_inside or tracker.is_near_a_save(path)) else None

        return place

    open_file = of_a_checkpoint(lambda given: path_of_descriptor(_descriptor(given)))
    source = of_a_checkpoint(lambda given: _path(given, 0, "src", "src_dir_fd"))
    victim = of_a_checkpoint(lambda given: _path(given, 0, "path", "dir_fd"))
    for names, phase, place, after in (
        (("fsync", "fdatasync"), SYNCING, open_file, synced),
        (("rename", "replace"), OTHER, source, renamed),
        (("remove", "unlink"), DELETING, victim, deleted),
    ):
        for name in names:
            wrap_builtin(tracker, Call("os", name, Role.BESIDE, phase, place, True, after))
    wrap_builtin(tracker, Call("os", "sync", Role.BESIDE, SYNCING, after=_synced_all))


def _synced_all(frame: Frame, _result: Any) -> None:
    frame.notes.synced_bytes = sys.maxsize
    frame.notes.data_end = time.monotonic()


def _descriptor(given: Given) -> int:
    file = given.get(0, "fd")
    return int(file.fileno() if hasattr(file, "fileno") else file)


def _path(given: Given, index: int, name: str, folder_name: str) -> str | None:
    path, folder = given.get(index, name), given.get(None, folder_name)
    if folder is None:
        return place_of(path)
    return os.path.join(path_of_descriptor(folder) or "", os.fsdecode(path))


def wrap_builtin(tracker: Tracker, call: Call) -> None:
    original = getattr(os, call.attribute)
    wrapper = BuiltinWrapper(tracker, original, call)
    setattr(os, call.attribute, wrapper)
    script = vars(sys.modules["__main__"])
    if script.get(call.attribute) is original:  # It has `from os import fsync` above torch.
        script[call.attribute] = wrapper
    if original in os.supports_dir_fd:
        os.supports_dir_fd.add(wrapper)


class BuiltinWrapper:
    """Like a built-in function, it is pickled by its name, and does not bind as a method."""

    def __init__(self, tracker: Tracker, original: Callable[..., Any], call: Call) -> None:
        self._tracker, self._original, self._call = tracker, original, call
        functools.update_wrapper(self, original)
        self.__module__ = call.module

    def __reduce__(self) -> str:
        return self._call.attribute

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        frame = None
        if not compiling.is_tracing():
            frame = self._tracker.enter(self._call, Given(args, kwargs))
        if frame is None:
            return self._original(*args, **kwargs)
        try:
            result = self._original(*args, **kwargs)
        except BaseException:
            self._tracker.leave(frame, None, has_failed=True)
            raise
        self._tracker.leave(frame, result)
        return result
