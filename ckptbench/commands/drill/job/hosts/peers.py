"""The line between the coordinating drill and an agent, which runs a `Start` on another host."""

import json
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct, structs

from ckptbench.commands.drill.job.hosts.start import Status
from ckptbench.commands.drill.job.messages import Message, Waiting
from ckptbench.errors import RankError
from ckptbench.jobs.events import Description
from ckptbench.launch import network
from ckptbench.launch.wire import Channel

PID_BITS = 32
"""Above these bits, a process's id has the number of its `Start`."""


class Hello(Struct, tag=True):
    token: str
    host: str


class Order(Struct, tag=True):
    """It names a method of the agent's `Start`, or `begin`, `answer` or `finish`."""

    name: str
    arguments: list[Any]
    wants_reply: bool = False


class Reply(Struct, tag=True):
    value: Any


class Heard(Struct, tag=True):
    number: int
    message: Message


class StatusNews(Struct, tag=True):
    status: Status


def send(channel: Channel, line: Struct) -> None:
    """A loss may be NaN, which only the standard library's JSON keeps."""
    with suppress(OSError):  # Its closed channel tells of the loss.
        channel.send_line(json.dumps(msgspec.to_builtins(line)).encode())


def decoded(line: bytes, kind: Any) -> Any:
    return msgspec.convert(json.loads(line), kind)


class Peer:
    """The coordinator's end."""

    def __init__(self, channel: Channel, host: str, timeout_s: float) -> None:
        self.channel, self.host, self._timeout_s = channel, host, timeout_s
        self.status, self.is_gone = Status(), False
        self.number = 0
        self.deliver: Callable[[Waiting], None] = lambda _: None
        self._replies: list[Any] = []

    @classmethod
    def accept(cls, listener: socket.socket, token: str, timeout_s: float) -> "Peer | None":
        """Whatever lacks the token is dropped, and gets nothing."""
        channel, lines = Channel(listener.accept()[0]), list[bytes]()
        channel.connection.settimeout(5)
        with suppress(ValueError, msgspec.ValidationError):
            while not lines and (received := channel.receive()) is not None:
                lines = received
            if lines and (hello := decoded(lines[0], Hello)).token == token:
                network.keep_alive(channel.connection)
                channel.connection.settimeout(timeout_s)
                return cls(channel, hello.host, timeout_s)
        channel.close()
        return None

    def tell(self, name: str, *arguments: Any) -> None:
        send(self.channel, Order(name, list(arguments)))

    def ask(self, name: str, *arguments: Any) -> Callable[[], Any]:
        """Returns a call that waits for the reply, which is `None` if the agent has ended."""
        send(self.channel, Order(name, list(arguments), wants_reply=True))

        def reply() -> Any:
            while not (self._replies or self.is_gone):
                self.receive()
            return self._replies.pop() if self._replies else None

        return reply

    def receive(self) -> None:
        lines = None if self.is_gone else self.channel.receive()
        self.is_gone = lines is None
        for line in lines or ():
            match decoded(line, Reply | Heard | StatusNews):
                case Reply(value):
                    self._replies.append(value)
                case StatusNews(status):
                    self.status = status
                case Heard(number, message):
                    self.deliver(Waiting(self._renumbered(message), partial(self._answer, number)))

    def require_alive(self) -> None:
        if self.is_gone:
            raise RankError(f"the drill on {self.host} has ended, or does not answer")

    def global_pid(self, pid: int) -> int:
        return self.number << PID_BITS | pid

    def _answer(self, number: int, is_limited: bool, raises: bool) -> None:
        self.tell("answer", number, is_limited, raises)

    def _renumbered(self, message: Message) -> Message:
        events = [
            structs.replace(e, pid=self.global_pid(e.pid), parent=self.global_pid(e.parent))
            if isinstance(e, Description)
            else e
            for e in message.events
        ]
        pid, at_s = self.global_pid(message.pid), time.monotonic()
        return structs.replace(message, pid=pid, events=events, at_s=at_s)
