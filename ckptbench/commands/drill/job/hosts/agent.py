"""A drill's agent on another host. It runs that host's part of the job, as the coordinator orders.

Its job's processes end when it does, and it ends when its line to the coordinator does.
"""

import itertools
import json
import os
import signal
import socket
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ckptbench.commands.drill.job.folder import FolderView
from ckptbench.commands.drill.job.hosts.peers import (
    Heard,
    Hello,
    Order,
    Reply,
    StatusNews,
    decoded,
    send,
)
from ckptbench.commands.drill.job.hosts.scratch import Scratch
from ckptbench.commands.drill.job.hosts.start import ORDERS, Start, Status
from ckptbench.commands.drill.job.messages import Waiting
from ckptbench.errors import CkptbenchError, RankError
from ckptbench.launch import network
from ckptbench.launch.wire import Channel

_TICK_S, _CONNECT_S = 0.05, 5.0
CommandFor = Callable[[str, str, bool], Sequence[str]]
"""Gives the words to run, for a folder, a local folder, and whether this is a restart."""


class Agent:
    def __init__(
        self, channel: Channel, spool: Path, command_for: CommandFor, *, is_a_task: bool
    ) -> None:
        """A task's agent stands in for a process that a launcher started, and ends with that."""
        self._channel, self._command_for = channel, command_for
        self._is_a_task = is_a_task
        self._orders: deque[Order] = deque()
        self._is_cut = False
        self._scratch, self._is_restart = Scratch(spool), False
        self.start: Start | None = None
        self._waiting: dict[int, Waiting] = {}
        self._numbers = itertools.count()
        self._told = Status()

    def serve(self) -> int:
        """Returns the exit code of its task, or of the coordinator."""
        try:
            while not self._is_cut:
                if (code := self._turn()) is not None:
                    return code
            return RankError.exit_code
        finally:
            if self.start:
                self.start.close(self._is_cut or self._is_restart)

    def forward(self, signal_number: int, _: object) -> None:
        if self.start:
            self.start.forward(signal_number)

    def _turn(self) -> int | None:
        if not self.start:
            self._receive()
        elif (code := self._relay(self.start)) is not None and self._is_a_task:
            return code if code >= 0 else 128 - code
        while self._orders:
            order = self._orders.popleft()
            if order.name == "finish":
                return int(order.arguments[0])
            value = self._carry_out(order.name, order.arguments)
            if order.wants_reply:
                send(self._channel, Reply(value))
            if order.name == "close" and self._is_a_task:
                return 128 + signal.SIGKILL
        return None

    def _relay(self, start: Start) -> int | None:
        """Pass the job's messages on. Returns its exit code, once all is told."""
        waiting = start.next(_TICK_S)
        if waiting:
            self._waiting[number := next(self._numbers)] = waiting
            send(self._channel, Heard(number, waiting.message))
        status = start.status
        if waiting and status.exit_code is not None:  # Its last messages must come first.
            return None
        if status != self._told:
            send(self._channel, StatusNews(status))
            self._told = status
        return status.exit_code

    def _carry_out(self, name: str, arguments: list[Any]) -> Any:
        if name == "begin":
            return self._begin(*arguments)
        if name == "answer":
            number, is_limited, raises = arguments
            if waiting := self._waiting.pop(number, None):
                waiting.answer(is_limited=is_limited, raises=raises)
            return None
        if not (self.start and name in ORDERS):
            return None
        method = getattr(self.start, name)
        kinds = [kind for key, kind in method.__annotations__.items() if key != "return"]
        value = method(*map(msgspec.convert, arguments, kinds))
        if name == "close":
            self.start = None
            self._waiting.clear()
        return value

    def _begin(self, place: str, is_bucket: bool, is_restart: bool, local: str) -> None:
        scratch, self._is_restart = self._scratch, is_restart
        # A task's is absolute, as its command has it already.
        scratch.local = scratch.spool / local
        command = self._command_for(place, str(scratch.local), is_restart)
        self.start = Start(
            command, scratch, FolderView(place, is_bucket), is_a_task=self._is_a_task
        )
        self.start.watch(self._channel, self._receive)
        self._told = Status()

    def _receive(self) -> None:
        lines = self._channel.receive()
        self._is_cut = lines is None
        self._orders += (decoded(line, Order) for line in lines or ())


def connect(addresses: Iterable[str], port: int, token: str, timeout_s: float) -> Channel:
    deadline_s, cause = time.monotonic() + timeout_s, ""
    for address in itertools.cycle(list(addresses)):
        try:
            connection = socket.create_connection((address, port), _CONNECT_S)
        except OSError as error:
            cause = f"{address}: {error.strerror or error}"
            if time.monotonic() > deadline_s:
                break
            time.sleep(0.2)
            continue
        connection.settimeout(None)
        network.keep_alive(connection)
        send(channel := Channel(connection), Hello(token, socket.gethostname()))
        return channel
    raise RankError(f"{socket.gethostname()} cannot reach the drill on port {port} of {cause}")


def stand_in_for_a_task() -> None:
    """The probe replaces its process with this one, which runs that process's command again."""
    invitation, *command = sys.argv[1:]
    own = json.loads(Path(invitation).read_text())
    try:
        channel = connect(own["addresses"], own["port"], own["token"], 6 * _CONNECT_S)
    except CkptbenchError as error:
        sys.exit(f"ckptbench: {error}")
    os.makedirs(own["scratch"], mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=own["scratch"]) as spool:
        agent = Agent(channel, Path(spool), lambda *_: command, is_a_task=True)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(number, agent.forward)
        code = agent.serve()
    with suppress(OSError):
        os.rmdir(own["scratch"])
    sys.exit(code)
