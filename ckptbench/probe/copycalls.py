"""Wrap the calls that start a command which copies a checkpoint, and those that wait for it."""

from __future__ import annotations

import time
from functools import partial
from typing import Any, Iterator

from .call import WRITING, Call, Frame, Given, Role
from .copiers import Copy, copy_in
from .tracker import Tracker


class CopyCalls:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._found: dict[int, Copy] = {}
        """What each call in progress is about to copy, by the identity of its arguments."""
        self._running: dict[int, int] = {}
        """The number of each copy, by its process."""

    def of_subprocess(self) -> Iterator[Call]:
        def beside(name: str, **how: Any) -> Call:
            return Call("subprocess", f"Popen.{name}", Role.BESIDE, WRITING, **how)

        yield beside("__init__", when=partial(self._copies, 1), after=self._started)
        yield beside("wait", when=self._is_running)
        yield beside("communicate", when=self._is_running)
        yield beside("_handle_exitstatus", when=self._is_running, after=self._reaped)

    def of_system(self) -> Call:
        def ended(frame: Frame, status: int) -> None:
            self._end(self._note(frame, 0), status >> 8 or -(status & 0x7F))

        copies = partial(self._copies, 0)
        return Call("os", "system", Role.BESIDE, WRITING, when=copies, after=ended)

    def _copies(self, index: int, given: Given) -> bool:
        """It must look before the command starts, which changes what is there."""
        saved, opened = self._tracker.saved, self._tracker.opened
        if not (saved or opened):
            return False
        command = given.get(index, "args" if index else "command")
        copy = copy_in(
            command, given.get(None, "cwd"), lambda path: path in saved or path in opened
        )
        if copy:
            self._found[id(given)] = copy
        return bool(copy)

    def _is_running(self, given: Given) -> bool:
        return getattr(given.args[0], "pid", None) in self._running

    def _note(self, frame: Frame, pid: int) -> int:
        number, copy = self._tracker.next_number(), self._found.pop(id(frame.given))
        frame.notes.commands.append(
            {**copy._asdict(), "number": number, "pid": pid, "start": frame.start}
        )
        return number

    def _started(self, frame: Frame, _result: Any) -> None:
        pid = frame.given.args[0].pid
        self._running[pid] = self._note(frame, pid)

    def _reaped(self, frame: Frame, _result: Any) -> None:
        child = frame.given.args[0]
        self._end(self._running.pop(child.pid), child.returncode)

    def _end(self, number: int, exit_code: int) -> None:
        at = time.monotonic()
        self._tracker.put({"kind": "reaped", "number": number, "at": at, "exit_code": exit_code})
