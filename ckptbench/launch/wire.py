"""What the coordinator, its agents and their ranks say to each other: one line of JSON a message.

The coordinator is the command that the user started. It never loads torch. An agent loads torch
once for its host, and forks fresh ranks for each case.
"""

import os
import socket
import threading
from typing import Any

import msgspec
from msgspec import Raw, Struct

from ckptbench.analysis.schema import Host
from ckptbench.backends.meter import Moved
from ckptbench.launch.allocation import AllocationMember

_LOG_TAIL_BYTES = 4000


class Message(Struct, tag=True):
    pass


class RankPlacement(Struct, frozen=True):
    rank: int
    local_rank: int
    node_rank: int
    world_size: int
    local_world_size: int


class Start(Message):
    entry: str
    """`module:function`, called in each rank with its `Link` and the payload."""
    preload: list[str]
    payload: Raw
    seats: list[RankPlacement]
    master_address: str
    master_port: int
    heartbeat_s: float
    scratch: str
    """A folder that the ranks may make, and that the agent removes after them."""
    data: str
    """Another folder that the agent removes, unless `Stop` says that it is evidence."""
    address: str
    """This host's address, on the network that the ranks share."""


class Stop(Message):
    keep_data: bool = False


class Preempt(Message):
    """Send the ranks SIGTERM now, and SIGKILL when the time is up."""

    grace_s: float


class Finish(Message):
    """The command is over, and each of its processes ends alike."""

    exit_code: int
    error: str | None


class Join(Message):
    """The first line from a process of an allocation. An empty line welcomes it."""

    place: AllocationMember
    options: dict[str, str]
    """A digest of each option, from which its secrets are left out."""
    uses_torch: bool = True


class Signalled(Message):
    number: int


class Hello(Message):
    host: Host
    versions: dict[str, str]
    available_bytes: int
    shared_bytes: int


class Ready(Message):
    """The agent has no ranks, and listens on this port for the next rank 0."""

    port: int


class Heartbeat(Message):
    rank: int
    ticks: int
    doing: str
    """What the rank is working on. Empty while it only waits for other ranks, or rests."""
    request: str
    resting: bool
    moved: Moved = Moved()
    """What the rank has moved since it started."""
    done_bytes: int = 0
    due_bytes: int = 0
    """`done_bytes` and `due_bytes` are those of the rank's latest save or load."""
    failing_s: float = 0.0
    """How long the store has been failing a request that failed since the last heartbeat."""


class Report(Message):
    rank: int
    body: Raw


class Failed(Message):
    rank: int
    message: str
    exit_code: int
    traceback: str
    secondary: bool
    """It only lost a peer, so the cause lies elsewhere."""
    output: str = ""
    """What a failed command of the user's has printed."""


class Exited(Message):
    rank: int
    status: int
    """The exit code, or minus the signal's number."""
    log: str = ""


Order = Start | Stop | Preempt | Finish
Event = Hello | Ready | Heartbeat | Report | Failed | Exited | Signalled


class Channel:
    """Lines over a socket. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._pending = bytearray()
        self._lock = threading.Lock()

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: Message) -> None:
        self.send_line(encode(message))

    def send_line(self, line: bytes) -> None:
        with self._lock:
            self.connection.sendall(line + b"\n")

    def receive(self) -> list[bytes] | None:
        """Read once. Returns the lines that this completes, or `None` if the peer has gone."""
        try:
            data = self.connection.recv(1 << 20)
        except OSError:
            return None
        if not data:
            return None
        self._pending += data
        if b"\n" not in data:
            return []
        *lines, self._pending = self._pending.split(b"\n")
        return [bytes(line) for line in lines]

    def close(self) -> None:
        self.connection.close()


def encode(value: Any) -> bytes:
    return msgspec.json.encode(value)


def tail_of(fd: int) -> str:
    start = max(os.fstat(fd).st_size - _LOG_TAIL_BYTES, 0)
    return os.pread(fd, _LOG_TAIL_BYTES, start).decode(errors="replace").strip()
