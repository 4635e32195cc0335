"""One process for each host: it forks ranks, relays their messages, and ends them.

It has one thread and never starts CUDA or a storage client, so that forking it is safe.
"""

import gc
import importlib
import os
import pkgutil
import select
import shutil
import signal
import socket
import time
from contextlib import suppress
from typing import NoReturn

import msgspec

from ckptbench import host
from ckptbench.launch.link import Link
from ckptbench.launch.survey import survey
from ckptbench.launch.wire import Channel, Exited, Order, Ready, Seat, Start

_POLL_S = 0.05
# A rank that is stuck in the kernel, on a dead mount, cannot be waited for.
_REAP_TIMEOUT_S = 10


class Agent:
    def __init__(self, leader: Channel, address: str) -> None:
        self._leader, self._address = leader, address
        self._ranks: dict[int, tuple[Seat, Channel]] = {}
        self._listener = socket.socket()
        self._scratch = ""

    def serve(self) -> None:
        try:
            with suppress(ConnectionError):
                self._leader.send(survey())
                self._stand_by()
                while self._turn():
                    pass
        finally:
            self._kill_ranks()

    def _turn(self) -> bool:
        channels = [channel for _, channel in self._ranks.values()]
        readable = _readable([self._leader, *channels], _POLL_S if channels else None)
        for pid, (seat, channel) in list(self._ranks.items()):
            if channel in readable:
                self._relay(channel)
            # Not reaped yet, so that its id still names its group and no stranger's.
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                os.killpg(pid, signal.SIGKILL)
                while _readable([channel], 0) and self._relay(channel):
                    pass
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                self._ranks.pop(pid)[1].close()
                self._leader.send(Exited(seat.rank, status))
        if self._leader not in readable:
            return True
        lines = self._leader.receive()
        for line in lines or ():
            order = msgspec.json.decode(line, type=Order)
            if isinstance(order, Start):
                self._start(order)
            else:
                self._kill_ranks()
                self._stand_by()
        return lines is not None

    def _relay(self, channel: Channel) -> bool:
        lines = channel.receive()
        for line in lines or ():
            self._leader.send_line(line)
        return lines is not None

    def _stand_by(self) -> None:
        self._listener.close()
        self._listener = socket.create_server((self._address, 0), backlog=4096)
        self._leader.send(Ready(self._listener.getsockname()[1]))

    def _start(self, order: Start) -> None:
        for module in order.preload:
            with suppress(Exception):  # The rank meets the same error, and reports it.
                importlib.import_module(module)
        self._scratch = order.scratch
        host.outlive_parent()  # From here on it sees the leader go, and cleans up.
        gc.freeze()  # Or each rank's collections would walk, and so copy, all of torch's objects.
        parent = os.getpid()
        for seat in order.seats:
            ours, theirs = socket.socketpair()
            if (pid := os.fork()) == 0:
                try:
                    ours.close()
                    self._become_rank(order, seat, Channel(theirs), parent)
                finally:
                    os._exit(1)
            with suppress(OSError):
                os.setpgid(pid, pid)
            theirs.close()
            self._ranks[pid] = seat, Channel(ours)

    def _become_rank(self, order: Start, seat: Seat, channel: Channel, parent: int) -> NoReturn:
        os.setpgid(0, 0)
        host.die_with_parent(parent)
        host.set_process_name(f"ckpt-rank-{seat.rank}")
        for other in (self._leader, *(sibling for _, sibling in self._ranks.values())):
            other.close()
        os.environ.update(
            {name.upper(): str(getattr(seat, name)) for name in seat.__struct_fields__}
        )
        os.environ.update(MASTER_ADDR=order.master_address, MASTER_PORT=str(order.master_port))
        link = Link(channel, seat, self._listener.detach() if seat.rank == 0 else None)
        self._listener.close()
        link.start_heartbeat(order.heartbeat_s)
        try:
            pkgutil.resolve_name(order.entry)(link, bytes(order.payload))
        except BaseException as error:
            link.fail(error)
        os._exit(0)

    def _kill_ranks(self) -> None:
        for pid in self._ranks:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        deadline = time.monotonic() + _REAP_TIMEOUT_S
        for pid, (_, channel) in self._ranks.items():
            while os.waitpid(pid, os.WNOHANG)[0] == 0 and time.monotonic() < deadline:
                time.sleep(0.005)
            channel.close()
        self._ranks.clear()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)


def _readable(channels: list[Channel], timeout_s: float | None) -> list[Channel]:
    poller = select.poll()
    for channel in channels:
        poller.register(channel, select.POLLIN)
    ready = dict(poller.poll(None if timeout_s is None else timeout_s * 1000))
    return [channel for channel in channels if channel.fileno() in ready]


def serve_parent(fd: int, parent_pid: int) -> NoReturn:
    """The agent of a run on one host, whose parent is the leader."""
    host.die_with_parent(parent_pid)
    host.raise_open_file_limit()
    Agent(Channel(socket.socket(fileno=fd)), "127.0.0.1").serve()
    os._exit(0)
