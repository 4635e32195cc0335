"""Turn the files that a job writes through `open` into saves. The observer does this."""

from __future__ import annotations

import os
import time
from typing import Callable, Iterator

from .call import WRITING, Notes, Role
from .spoolfile import Event
from .stacks.plain import OWN_FILES

_DELAY_S = 1.0
"""The event of a rename may arrive so long after the file has lost its name."""


class OwnFiles:
    def __init__(self, pid: int, renamed: Callable[[str, float], str]) -> None:
        """`renamed` gives the name that a path has now, from the one that it had at some time."""
        self._pid, self._renamed = pid, renamed
        self._open: dict[str, Event] = {}
        self._closed: list[Event] = []
        self._step, self._step_bytes = -1, 0

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    def opened(self, event: Event) -> None:
        self._open[event["path"]] = event

    def forget(self, call: Event) -> None:
        """The job may open a file itself, and hand it to a call that is known."""
        for path in call["files"]:
            self._open.pop(path, None)

    def saves(self) -> Iterator[Event]:
        """Yield a call for the files that were closed, once their step has written enough."""
        for path, opened in list(self._open.items()):
            if self._is_closed(opened):
                try:
                    self._add(opened, os.stat(self._renamed(path, opened["start"])))
                except OSError:
                    if time.monotonic() < opened.setdefault("missed", time.monotonic()) + _DELAY_S:
                        continue
                del self._open[path]
        if self._closed and self._step_bytes >= self._closed[0]["least_bytes"]:
            closed, self._closed = self._closed, []
            yield _call_of(closed)

    def _is_closed(self, opened: Event) -> bool:
        try:
            status = os.stat(f"/proc/{self._pid}/fd/{opened['descriptor']}")
        except OSError:
            return True
        return bool(status.st_ino != opened["inode"])

    def _add(self, opened: Event, status: os.stat_result) -> None:
        if opened["step"] != self._step:
            self._step, self._step_bytes, self._closed = opened["step"], 0, []
        now = time.monotonic()
        written_at = status.st_mtime - time.time() + now
        end = min(max(written_at, opened["start"]), now)
        self._step_bytes += status.st_size
        self._closed.append({**opened, "end": end, "size_bytes": status.st_size})


def _call_of(files: list[Event]) -> Event:
    first, end = files[0], max(each["end"] for each in files)
    notes = Notes(first["number"])
    notes.place, notes.data_end = first["path"], end
    notes.files = {each["path"]: each["size_bytes"] for each in files}
    notes.phases, notes.stacks = {WRITING: end - first["start"]}, {OWN_FILES.name}
    told = ("number", "step", "step_end", "in_background", "start")
    return {
        **{name: first[name] for name in told},
        **notes.facts(),
        "kind": "call",
        "name": "open",
        "stack": OWN_FILES.name,
        "role": Role.SAVE.value,
        "end": end,
        "cpu_s": 0.0,
        "has_failed": False,
        "overwrites": any(each["overwrites"] for each in files),
        "lists_folder": False,
    }
