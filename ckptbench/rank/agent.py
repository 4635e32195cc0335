"""One process for each host: it forks ranks, relays their messages, and ends them.

It has one thread and never starts CUDA or a storage client, so that forking it is safe.
"""

import gc
import importlib
import math
import os
import pkgutil
import select
import shutil
import signal
import socket
import time
from contextlib import suppress
from traceback import format_exc
from typing import NoReturn

import msgspec

from ckptbench import host
from ckptbench.errors import RankError, host_failure
from ckptbench.launch import network
from ckptbench.launch.link import Link
from ckptbench.launch.local import inherited_secrets
from ckptbench.launch.wire import (
    Channel,
    Exited,
    Failed,
    Finish,
    Message,
    Order,
    Preempt,
    RankPlacement,
    Ready,
    Start,
    tail_of,
)
from ckptbench.planning.secrets import Secrets
from ckptbench.rank.host_cleanup import HostCleanup
from ckptbench.rank.survey import survey
from ckptbench.redaction import redact, remember

_POLL_S = 0.05
# A rank that is stuck in the kernel, on a dead mount, cannot be waited for.
_REAP_TIMEOUT_S = 10


class Agent:
    def __init__(
        self,
        coordinator: Channel,
        secrets: Secrets,
        *,
        shared: bool,
        has_console: bool,
        uses_torch: bool = True,
    ) -> None:
        """Set `has_console` if the user sees the agent's stderr, as under an outside launcher."""
        self._coordinator, self._secrets, self._shared = coordinator, secrets, shared
        self._uses_torch = uses_torch
        self._console_fd = os.dup(2) if has_console else None
        for secret in secrets.whole:
            remember(secret)
        self._ranks: dict[int, tuple[RankPlacement, Channel]] = {}
        self._listener = socket.socket()
        self._data = ""
        self._cleanup: HostCleanup | None = None
        self._posted: list[Message] = []
        self._finish: Finish | None = None
        self._deadline_s = math.inf
        self._log = host.memory_file("log")
        host.raise_open_file_limit()

    def post(self, message: Message) -> None:
        """Queue a message, for a signal handler, which must not send in the middle of a line."""
        self._posted.append(message)

    def serve(self) -> Finish | None:
        """Carry out the coordinator's orders. Returns its last one, or `None` if it vanished."""
        try:
            with suppress(ConnectionError, TimeoutError):
                self._coordinator.send(survey(with_torch=self._uses_torch))
                self._stand_by()
                while self._turn() and not self._finish:
                    while self._posted:
                        self._coordinator.send(self._posted.pop())
        finally:
            self._kill_ranks(keep_data=False)
            self._coordinator.close()
        return self._finish

    def _turn(self) -> bool:
        channels = [channel for _, channel in self._ranks.values()]
        wait_s = min(_POLL_S if channels else 10 * _POLL_S, self._deadline_s - time.monotonic())
        readable = _readable([self._coordinator, *channels], max(wait_s, 0))
        if time.monotonic() >= self._deadline_s:
            self._kill()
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
                log = redact(tail_of(self._log)) if status else ""
                self._coordinator.send(Exited(seat.rank, status, log))
        if self._coordinator not in readable:
            return True
        lines = self._coordinator.receive()
        for line in lines or ():
            order = msgspec.json.decode(line, type=Order)
            if isinstance(order, Start):
                self._try_to_start(order)
            elif isinstance(order, Preempt):
                self._deadline_s = time.monotonic() + order.grace_s
                for pid in self._ranks:
                    os.kill(pid, signal.SIGTERM)
            elif isinstance(order, Finish):
                self._finish = order
            else:
                self._kill_ranks(keep_data=order.keep_data)
                self._stand_by()
        return lines is not None

    def _relay(self, channel: Channel) -> bool:
        lines = channel.receive()
        for line in lines or ():
            self._coordinator.send_line(line)
        return lines is not None

    def _stand_by(self) -> None:
        self._listener.close()
        self._listener = network.listen(shared=self._shared)
        self._coordinator.send(Ready(self._listener.getsockname()[1]))

    def _try_to_start(self, order: Start) -> None:
        try:
            self._start(order)
        except OSError as error:
            rank = order.seats[min(len(self._ranks), len(order.seats) - 1)].rank
            message = f"it could not be started: {host_failure(error) or error}"
            self._coordinator.send(Failed(rank, message, RankError.exit_code, format_exc(), False))

    def _start(self, order: Start) -> None:
        if not order.seats:
            return
        preload(order.preload)
        self._cleanup, self._data = HostCleanup(order.scratch), order.data
        host.outlive_parent()  # From here on it sees the coordinator go, and cleans up.
        gc.freeze()  # Or each rank's collections would walk, and so copy, all of torch's objects.
        parent = os.getpid()
        for seat in order.seats:
            ours, theirs = socket.socketpair()
            if (pid := os.fork()) == 0:
                try:
                    ours.close()
                    self._cleanup.enter_rank()
                    self._become_rank(order, seat, Channel(theirs), parent)
                finally:
                    os._exit(1)
            with suppress(OSError):
                os.setpgid(pid, pid)
            theirs.close()
            self._cleanup.add_rank(pid)
            self._ranks[pid] = seat, Channel(ours)

    def _become_rank(
        self, order: Start, seat: RankPlacement, channel: Channel, parent: int
    ) -> NoReturn:
        os.setpgid(0, 0)
        host.die_with_parent(parent)
        host.set_process_name(f"ckpt-rank-{seat.rank}")
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        for stream in (1, 2):
            os.dup2(self._log, stream)
        # gloo would look its host's name up, which many hosts map to loopback.
        chosen = os.environ.get("GLOO_SOCKET_IFNAME", "lo") != "lo"
        if not chosen and network.is_gvisor():
            os.environ.pop("GLOO_SOCKET_IFNAME", None)  # By name, ranks would mix IPv4 and IPv6.
        elif not chosen and (interface := network.interface_of(order.address)):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        for other in (self._coordinator, *(sibling for _, sibling in self._ranks.values())):
            other.close()
        os.environ.update(
            {name.upper(): str(getattr(seat, name)) for name in seat.__struct_fields__}
        )
        os.environ.update(MASTER_ADDR=order.master_address, MASTER_PORT=str(order.master_port))
        listen_fd = self._listener.detach() if seat.rank == 0 else None
        link = Link(channel, seat, listen_fd, self._secrets, self._console_fd)
        self._listener.close()
        try:
            link.start_heartbeat(order.heartbeat_s)
            pkgutil.resolve_name(order.entry)(link, bytes(order.payload))
        except BaseException as error:
            link.fail(error)
        os._exit(0)

    def _kill(self) -> None:
        self._deadline_s = math.inf
        for pid in self._ranks:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)

    def _kill_ranks(self, *, keep_data: bool) -> None:
        self._kill()
        deadline = time.monotonic() + _REAP_TIMEOUT_S
        for pid, (_, channel) in self._ranks.items():
            while os.waitpid(pid, os.WNOHANG)[0] == 0 and time.monotonic() < deadline:
                time.sleep(0.005)
            channel.close()
        self._ranks.clear()
        if self._cleanup:
            self._cleanup.clean_up()
        if self._data and not keep_data:
            shutil.rmtree(self._data, ignore_errors=True)
        self._cleanup, self._data = None, ""


def preload(modules: list[str]) -> None:
    """Import modules once for all ranks. One that asks for GPUs must not start the driver."""
    os.environ[host.ASK_WITHOUT_CUDA] = "1"
    for module in modules:
        with suppress(Exception):  # The rank meets the same error, and reports it.
            importlib.import_module(module)


def _readable(channels: list[Channel], timeout_s: float | None) -> list[Channel]:
    poller = select.poll()
    for channel in channels:
        poller.register(channel, select.POLLIN)
    ready = dict(poller.poll(None if timeout_s is None else timeout_s * 1000))
    return [channel for channel in channels if channel.fileno() in ready]


def serve_host(fd: str, *, shared: bool = False) -> NoReturn:
    """Be the agent of this host, for the parent at the other end of a socket."""
    coordinator = Channel(socket.socket(fileno=int(fd)))
    Agent(coordinator, inherited_secrets(), shared=shared, has_console=False).serve()
    os._exit(0)


def serve_cluster(fd: str) -> NoReturn:
    serve_host(fd, shared=True)
