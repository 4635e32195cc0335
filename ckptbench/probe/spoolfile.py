"""The file in the spool that holds one process's events, one JSON object on each line."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any, Dict, Iterable

Event = Dict[str, Any]

EVENTS_ENDING, CUT_ENDING = ".jsonl", ".cut"
_rename = os.rename  # As it is before the probe wraps it.


def encoded(events: Iterable[Event]) -> bytes:
    lines = (json.dumps(event, separators=(",", ":"), default=str) + "\n" for event in events)
    return "".join(lines).encode()


def append(stem: str, events: Iterable[Event]) -> None:
    """Close the file after each write, since NFS shows it to other hosts only then."""
    data = encoded(events)
    if data:
        with open(stem + EVENTS_ENDING, "ab") as file:
            file.write(data)


def mark_as_cut(stem: str) -> None:
    """Say that the rest of a process's events is lost. A new name needs no space."""
    with suppress(OSError):
        os.close(os.open(stem + EVENTS_ENDING, os.O_WRONLY | os.O_CREAT, 0o666))
        _rename(stem + EVENTS_ENDING, stem + CUT_ENDING)
