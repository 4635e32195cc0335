"""Follow the commands that copy a job's checkpoints to their ends. The observer does this."""

from __future__ import annotations

import time
from typing import Iterator

from . import process
from .places import files_below, is_url
from .spoolfile import Event

_EXIT_STATUS_FIELD = 49
_CLOCK_TICK_S, _DELAY_S = 0.02, 30.0


class Commands:
    def __init__(self) -> None:
        self._running: dict[int, Event] = {}
        self._reaped: dict[int, Event] = {}

    @property
    def is_busy(self) -> bool:
        return any("end" not in each for each in self._running.values())

    def started(self, call: Event) -> None:
        for command in call["commands"]:
            self._running[command["number"]] = {**command, "step": call["step"]}

    def reaped(self, event: Event) -> None:
        self._reaped[event["number"]] = event

    def ended(self, *, is_closing: bool) -> Iterator[tuple[Event, Event]]:
        """Yield the end of each command, and a call that stands for the files that it wrote.

        A job that never waits for a command leaves a zombie, whose status is in `/proc`.
        """
        for number, command in list(self._running.items()):
            fields = process.stat_fields(command["pid"])
            if reaped := self._reaped.pop(number, None):
                end, exit_code = command.get("end", reaped["at"]), reaped["exit_code"]
            elif fields and fields[0] != "Z":
                continue
            elif len(fields) > _EXIT_STATUS_FIELD:
                status = int(fields[_EXIT_STATUS_FIELD])
                end, exit_code = time.monotonic(), status >> 8 or -(status & 0x7F)
            else:  # The job has reaped it. Unless asyncio did that, its exit code will follow.
                end, exit_code = command.setdefault("end", time.monotonic()), None
                if not is_closing and time.monotonic() < end + _DELAY_S:
                    continue
            del self._running[number]
            files = _files_written_by(command) if exit_code == 0 else {}
            yield (
                {"kind": "command-end", "number": number, "at": end, "exit_code": exit_code},
                {**command, "end": end, "files": files, "place": None},
            )


def _files_written_by(command: Event) -> dict[str, int]:
    if is_url(command["destination"]):
        return {}
    since = command["start"] + time.time() - time.monotonic() - _CLOCK_TICK_S
    files = files_below(command["destination"])
    is_renamed = command["program"] == "mv"  # That leaves the times of a folder's files alone.
    return {path: each.st_size for path, each in files if is_renamed or each.st_ctime >= since}
