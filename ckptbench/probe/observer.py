"""The observer: a process beside the job that does all the work which need not be done inside it.

It writes the events of the job's processes to the spool, samples their memory during a save, and
asks the page cache about their files. It outlives a recorder that is killed, and ends with the job.
"""

from __future__ import annotations

import json
import os
import socket
import struct
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Iterator, Union

from . import process, spoolfile
from .call import Role
from .commands import Commands
from .files import Files
from .ownfiles import OwnFiles
from .sender import CHUNK_BYTES
from .spoolfile import Event

_IDLE_PAUSE_S, _SAMPLING_PAUSE_S, _FOLLOWING_PAUSE_S = 0.25, 0.02, 0.005
_MOST_UNWRITTEN = 20_000
_CREDENTIALS = struct.Struct("3i")

_Item = Union[bytes, threading.Event]
"""A piece of a process's events, or a request to say when all before it is in the spool."""


def main(archive: str, starter_pid: int) -> None:
    """Serve the socket that is the standard input."""
    os.setsid()
    os.chdir("/")
    for name in os.listdir("/proc/self/fd"):
        if int(name) > 2:
            with suppress(OSError):
                os.close(int(name))
    inbox = socket.socket(fileno=0)
    inbox.settimeout(_IDLE_PAUSE_S)
    followers: dict[str, _Follower] = {}
    starter_start = process.start_ticks(starter_pid)
    while True:
        try:
            _receive(inbox, os.path.dirname(archive), followers)
        except socket.timeout:
            followers = {name: each for name, each in followers.items() if each.is_alive()}
            is_starter_alive = starter_start and process.start_ticks(starter_pid) == starter_start
            if not (followers or is_starter_alive):
                return


def _receive(inbox: socket.socket, spool: str, followers: dict[str, _Follower]) -> None:
    room = socket.CMSG_SPACE(_CREDENTIALS.size)
    datagram, [(_, _, credentials)], _, sender = inbox.recvmsg(2 * CHUNK_BYTES, room)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    if user != os.getuid():
        return
    head, _, data = datagram.partition(b"\n")
    name = head.decode()
    if not data:
        asked = [each for own_name, each in followers.items() if name in ("", own_name)]
        threading.Thread(target=_confirm, args=(inbox, sender, asked), daemon=True).start()
        return
    if name not in followers:
        followers[name] = _Follower(os.path.join(spool, name), pid)
        followers[name].start()
    followers[name].put(data)


def _confirm(inbox: socket.socket, sender: bytes, followers: list[_Follower]) -> None:
    for follower in followers:
        written = threading.Event()
        follower.put(written)
        while follower.is_alive() and not written.wait(_SAMPLING_PAUSE_S):
            pass
    with suppress(OSError):
        inbox.sendto(b"\n", sender)


class _Follower(threading.Thread):
    """Follows one process of the job until it has ended."""

    def __init__(self, stem: str, pid: int) -> None:
        super().__init__(daemon=True)
        self._stem, self._pid, self._start_ticks = stem, pid, process.start_ticks(pid)
        self._queue: SimpleQueue[_Item] = SimpleQueue()
        self._partial_line = b""
        self._files, self._commands = Files(), Commands()
        self._own_files = OwnFiles(pid, self._files.renamed)
        self._peaks: dict[int, int] = {}
        """For each call in progress, the most memory that the process was seen to hold."""
        self._is_cut = False

    def put(self, item: _Item) -> None:
        if self._queue.qsize() > _MOST_UNWRITTEN:
            self._cut()
        else:
            self._queue.put(item)

    def run(self) -> None:
        ended_at = None
        # What a process has sent before its end may still be on its way.
        while ended_at is None or time.monotonic() < ended_at + _IDLE_PAUSE_S:
            items = self._take()
            try:
                if not self._is_cut:
                    self._turn(b"".join(item for item in items if isinstance(item, bytes)))
            except Exception:
                self._cut()
            for item in items:
                if isinstance(item, threading.Event):
                    item.set()
            if items or (self._start_ticks and process.start_ticks(self._pid) == self._start_ticks):
                ended_at = None
            elif ended_at is None:
                ended_at = time.monotonic()
                if self._peaks and not self._is_cut:
                    with suppress(OSError):
                        spoolfile.append(self._stem, [{"kind": "gone", "at": ended_at}])

    def _cut(self) -> None:
        if not self._is_cut:
            self._is_cut = True
            spoolfile.mark_as_cut(self._stem)

    def _take(self) -> list[_Item]:
        pause_s = _SAMPLING_PAUSE_S if self._peaks or self._commands.is_busy else _IDLE_PAUSE_S
        if self._own_files.is_busy:
            pause_s = _FOLLOWING_PAUSE_S
        if not self._is_cut:
            pause_s = max(min(pause_s, self._files.next_due - time.monotonic()), 0.001)
        items = []
        with suppress(Empty):
            items.append(self._queue.get(timeout=pause_s))
            while True:
                items.append(self._queue.get_nowait())
        return items

    def _turn(self, data: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        events = [json.loads(line) for line in lines]
        # The look comes before the write, which may be slow, since the page cache will not wait.
        completed = list(self._completed(events))
        completed += self._completed(list(self._own_files.saves()))
        is_closing = any(event["kind"] == "closing" for event in events)
        for command_end, as_a_call in self._commands.ended(is_closing=is_closing):
            self._files.watch(as_a_call, lists_folder=False)
            completed.append(command_end)
        kinds = {event["kind"] for event in completed}
        looks = list(self._files.looks(after_call=bool(kinds & {"call", "command-end", "closing"})))
        end = [{"kind": "end"}] if is_closing else []
        spoolfile.append(self._stem, [*completed, *looks, *end])
        if end:
            self._files, self._peaks = Files(), {}
        for number in self._peaks:
            self._sample_memory(number)

    def _completed(self, events: list[Event]) -> Iterator[Event]:
        """Add to each event what can be learnt from outside the job."""
        for event in events:
            kind = event["kind"]
            if kind == "process":
                event.update(process.host_described())
            elif kind in ("begin", "sample"):
                self._peaks[event["number"]] = 0
            elif kind == "call":
                self._complete_call(event)
            elif kind == "opened":
                self._own_files.opened(event)
            elif kind == "reaped":
                self._commands.reaped(event)
            if kind not in ("sample", "opened", "reaped"):
                yield event

    def _complete_call(self, event: Event) -> None:
        number = event["number"]
        if number in self._peaks:
            self._sample_memory(number)
            sampled, peak = self._peaks.pop(number), process.peak_resident_bytes(self._pid)
            # The kernel's mark is exact, but tells only of a peak above all earlier ones.
            event["peak_bytes"] = peak if peak > event["peak_bytes"] else sampled
        self._files.note_changes(event["changes"], event.pop("synced"))
        self._own_files.forget(event)
        self._commands.started(event)
        lists_folder = event.pop("lists_folder")
        if event["role"] != Role.LOAD and not event["has_failed"]:
            self._files.watch(event, lists_folder=lists_folder)

    def _sample_memory(self, number: int) -> None:
        self._peaks[number] = max(self._peaks[number], process.resident_bytes(self._pid))
