"""One process's file in the spool, and the thread that writes it, so that the job never waits."""

from __future__ import annotations

import json
import os
import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Callable, Dict, Iterable

Event = Dict[str, Any]

EVENTS_ENDING, CUT_ENDING = ".jsonl", ".cut"
_MOST_QUEUED = 20_000
_HANDOVER_S, _CLOSING_S = 0.002, 2.0
_rename = os.rename  # As it is before the probe wraps it.


class SpoolFile:
    def __init__(
        self,
        spool: str,
        chores: Callable[[list[Event]], Iterable[Event]],
        pause_s: Callable[[], float],
    ) -> None:
        """`chores` gets the events that were just written, and yields what follows from them."""
        self._path = os.path.join(spool, os.urandom(8).hex())
        self._chores, self._pause_s = chores, pause_s
        # Unlike a lock, this queue may be used by a signal handler that interrupts its use.
        self._queue: SimpleQueue[tuple[Event, Any]] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._descriptor: int | None = None
        self.failure: str | None = None

    def put(self, event: Event, *, wait_s: float = 0.0) -> None:
        if self.failure:
            return
        if not self._thread:
            self._start()
        if self._queue.qsize() > _MOST_QUEUED:
            self.failure = "it does not keep up"
        if not wait_s:
            self._queue.put((event, None))
            return
        written = threading.Lock()
        written.acquire()
        self._queue.put((event, written))
        written.acquire(timeout=wait_s)

    def hand_over(self, event: Event) -> None:
        """Give the thread a moment to write an event, which a kill might otherwise lose."""
        self.put(event, wait_s=_HANDOVER_S)

    def close(self) -> None:
        if self._thread:
            self.put({"kind": "closing"}, wait_s=_CLOSING_S)
            self.put({"kind": "end"}, wait_s=_CLOSING_S)
        if self.failure:
            message = f"ckptbench: the spool failed, and the recording is cut: {self.failure}\n"
            self.failure, self._thread = None, None
            with suppress(OSError):
                os.write(2, message.encode())

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._work, name="ckptbench", daemon=True)
        self._thread.start()
        # A process that `multiprocessing` has forked ends with no `atexit`.
        utilities: Any = sys.modules.get("multiprocessing.util")
        if utilities:
            utilities.Finalize(None, self.close, exitpriority=-100)

    def _work(self) -> None:
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            self._descriptor = os.open(self._path + EVENTS_ENDING, flags, 0o666)
            while not self.failure:
                self._turn()
        except Exception as error:
            self.failure = getattr(error, "strerror", None) or repr(error)
        with suppress(OSError):  # A new name takes no space.
            _rename(self._path + EVENTS_ENDING, self._path + CUT_ENDING)
        while not self._queue.empty():
            _, written = self._queue.get()
            if written:
                written.release()

    def _turn(self) -> None:
        items = []
        with suppress(Empty):
            items.append(self._queue.get(timeout=self._pause_s()))
            while True:
                items.append(self._queue.get_nowait())
        events = [event for event, _ in items if event]
        try:
            self._write(events)
        finally:
            for _, written in items:
                if written:
                    written.release()
        self._write(self._chores(events))

    def _write(self, events: Iterable[Event]) -> None:
        assert self._descriptor is not None
        lines = (
            json.dumps(event, separators=(",", ":"), default=_plain) + "\n" for event in events
        )
        data = memoryview("".join(lines).encode())
        while data:
            data = data[os.write(self._descriptor, data) :]


def _plain(value: Any) -> object:
    """An event may hold a function, for a figure that the job should not wait for."""
    return value() if callable(value) else str(value)
