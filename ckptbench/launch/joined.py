"""The launcher inside an allocation of torchrun, Slurm or MPI. Rank 0's process coordinates."""

import os
import pkgutil
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Self

import msgspec

from ckptbench import host
from ckptbench.errors import CkptbenchError, Notice, RankError, UsageError, host_failure
from ckptbench.launch import network
from ckptbench.launch.fleet import Fleet, Node
from ckptbench.launch.launcher import Launcher
from ckptbench.launch.local import ONE_THREAD, AgentProcess
from ckptbench.launch.wire import Channel, Finish, Join
from ckptbench.planning.secrets import Secrets
from ckptbench.units import format_duration, listed

_FOLLOWER = "ckptbench.rank.follower"


def follow(join: Join, secrets: Secrets, timeout_s: float) -> Finish:
    """Serve the coordinator until it is done. This process becomes an agent, and loads torch."""
    os.environ.update(ONE_THREAD)
    finish: Finish = pkgutil.resolve_name(f"{_FOLLOWER}:follow")(join, secrets, timeout_s)
    return finish


class JoinedLauncher(Launcher):
    def __init__(self, join: Join, secrets: Secrets, timeout_s: float, notice: Notice) -> None:
        super().__init__(secrets)
        self._notice = notice
        self._dropped: list[str] = []
        """Why each process was turned away that asked to join."""
        self._own, self._place, self._timeout_s = join, join.place, timeout_s
        self.size = self._place.size
        self.restarts_left, self.restarted = self._place.restarts_left, self._place.restartable
        self._joined: dict[int, tuple[Join, Channel]] = {}
        self._gathered: Future[None] = Future()
        self._fleet: Fleet | None = None

    def __enter__(self) -> Self:
        host.raise_open_file_limit()
        port = 0 if self._place.has_store else self._place.port
        try:
            listener = network.listen(port, shared=not self._place.one_host)
        except OSError as error:
            raise UsageError(
                f"cannot listen on port {port}: {error.strerror}; set MASTER_PORT"
            ) from None
        argument = msgspec.json.encode((self._own, self._timeout_s, listener.getsockname()[1]))
        self._agent = AgentProcess(f"{_FOLLOWER}:follow_parent", argument.decode(), self.secrets)
        threading.Thread(target=self._gather, args=(listener,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._agent.close()

    @contextmanager
    def fleet(self, ranks: int | None) -> Iterator[Fleet]:
        self._gathered.result()
        if self._fleet is None:
            self._check_options()
            self._fleet = Fleet(self._place.launcher, self._nodes(), self.secrets)
        yield self._fleet

    def job_names(self) -> set[str]:
        self._gathered.result()
        return {join.place.supervisor for join, _ in self._joined.values()}

    def finish(self, exit_code: int, error: str | None) -> None:
        """End the other processes. It waits for them to join, or they would wait for it."""
        if exit_code < 128:
            with suppress(CkptbenchError):
                self._gathered.result()
        for _, channel in list(self._joined.values()):
            with suppress(OSError):
                channel.send(Finish(exit_code, error))
        # Closing with lines unread would reset a connection, and lose its last order.
        deadline = time.monotonic() + (1 if exit_code >= 128 else 5)
        for _, channel in list(self._joined.values()):
            channel.connection.settimeout(max(deadline - time.monotonic(), 0.001))
            while channel.receive() is not None:
                pass

    def _gather(self, listener: socket.socket) -> None:
        try:
            self._accept_all(listener)
        except Exception as error:
            ours = isinstance(error, RankError)
            cause = f"rank 0 cannot take the other ranks in: {host_failure(error) or error}"
            self._gathered.set_exception(error if ours else RankError(cause))
        else:
            self._gathered.set_result(None)

    def _accept_all(self, listener: socket.socket) -> None:
        deadline = time.monotonic() + self._timeout_s
        with listener, selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            while len(self._joined) < self._place.size:
                if problem := self._problem(deadline):
                    raise RankError(problem)
                for key, _ in selector.select(0.1):
                    if key.data is None:
                        with suppress(ConnectionAbortedError):
                            channel = Channel(listener.accept()[0])
                            selector.register(channel, selectors.EVENT_READ, channel)
                    elif (lines := key.data.receive()) != []:  # It has spoken, or gone.
                        selector.unregister(key.data)
                        self._admit(key.data, lines)

    def _problem(self, deadline: float) -> str | None:
        if self._agent.process.poll() is not None:
            last_line = self._agent.log().rpartition("\n")[2]
            return f"rank 0 could not start: {last_line}"
        if time.monotonic() > deadline:
            missing = [rank for rank in range(self._place.size) if rank not in self._joined]
            span = format_duration(self._timeout_s)
            dropped = f"; turned away: {listed(self._dropped, 3, '; ')}" if self._dropped else ""
            return (
                f"these ranks did not join in {span} (--launch-timeout): {listed(missing)}{dropped}"
            )
        return None

    def _admit(self, channel: Channel, lines: list[bytes] | None) -> None:
        """Welcome a process of this allocation. Drop any other, and send it nothing."""
        with suppress(msgspec.DecodeError, OSError):
            join = msgspec.json.decode((lines or [b""])[0], type=Join)
            objection = self._objection(join)
            if objection is None:
                network.keep_alive(channel.connection)
                channel.send_line(b"")
                self._joined[join.place.rank] = join, channel
                return
            if objection not in self._dropped:  # It asks again and again.
                self._dropped.append(objection)
                self._notice(f"a process was turned away, and the wait goes on: {objection}")
        channel.close()

    def _objection(self, join: Join) -> str | None:
        """Say what shows that a process belongs to another allocation, if anything does."""
        theirs, ours = join.place, self._place
        who = f"rank {theirs.rank} on {theirs.host_name}"
        if (theirs.allocation_id, theirs.size) != (
            ours.allocation_id,
            ours.size,
        ) or not 0 <= theirs.rank < ours.size:
            return f"{who} belongs to another job"
        # Where allocations have no id, only their options tell two of them apart.
        if not ours.is_identified and (difference := self._difference(join)):
            return difference
        return f"{who} is not the first of that rank" if theirs.rank in self._joined else None

    def _check_options(self) -> None:
        for _, (join, _) in sorted(self._joined.items()):
            if difference := self._difference(join):
                raise UsageError(difference)

    def _difference(self, join: Join) -> str | None:
        ours, theirs = self._own.options, join.options
        names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        if not names:
            return None
        return (
            f"rank {join.place.rank} on {join.place.host_name} has other options than rank 0 on "
            f"{self._place.host_name}: {listed(names)}"
        )

    def _nodes(self) -> list[Node]:
        """Describe the agents, each by the address that its traffic with the coordinator takes."""
        joined = [self._joined[rank] for rank in range(self._place.size)]
        connections = [channel.connection for _, channel in joined]
        ends = [
            (network.plain(each.getpeername()[0]), network.plain(each.getsockname()[0]))
            for each in connections
        ]
        far = [(peer, own) for peer, own in ends if peer != own and not network.is_loopback(peer)]
        here = far[0][1] if far else network.LOOPBACK
        return [
            Node(channel, end[0] if end in far else here, machine=join.place.node, slots=1)
            for (join, channel), end in zip(joined, ends, strict=True)
        ]
