"""A process of an allocation: it finds the coordinator, and is the agent of its own rank."""

import itertools
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import msgspec

from ckptbench.errors import RankError
from ckptbench.launch.allocation import AllocationMember
from ckptbench.launch.local import inherited_secrets
from ckptbench.launch.network import LOOPBACK, keep_alive
from ckptbench.launch.wire import Channel, Finish, Join, Signalled
from ckptbench.planning.secrets import Secrets
from ckptbench.rank.agent import Agent
from ckptbench.units import format_duration

_KEY = "ckptbench/coordinator"
_RETRY_S = 0.2
_WELCOME_S = 30


def follow(
    join: Join, secrets: Secrets, timeout_s: float, coordinator_port: int | None = None
) -> Finish:
    """Join the coordinator and serve it. Rank 0's agent publishes its port through torchrun."""
    channel = _connect(join, timeout_s, coordinator_port)
    is_first = join.place.rank == 0
    agent = Agent(
        channel,
        secrets,
        shared=is_first and not join.place.one_host,
        has_console=not is_first,
        uses_torch=join.uses_torch,
    )
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: agent.post(Signalled(number)))
    return agent.serve() or Finish(
        RankError.exit_code, "rank 0, which coordinates the job, has gone"
    )


def follow_parent(argument: str) -> None:
    join, timeout_s, port = msgspec.json.decode(argument, type=tuple[Join, float, int])
    follow(join, inherited_secrets(), timeout_s, port)
    os._exit(0)


def _connect(join: Join, timeout_s: float, coordinator_port: int | None) -> Channel:
    """Reach the coordinator. Each try asks for its port again, as the store may name a dead one."""
    place, deadline = join.place, time.monotonic() + timeout_s
    hosts = [LOOPBACK] if place.one_host or coordinator_port else [place.master, *place.addresses]
    cause: object = "no answer"
    try:
        port_of = _port_finder(place, timeout_s, coordinator_port)
        for host in itertools.cycle(hosts):
            if time.monotonic() > deadline:
                break
            try:
                connection = socket.create_connection((host, port_of()), _WELCOME_S / len(hosts))
                connection.settimeout(_WELCOME_S)
                return _greet(connection, join)
            except OSError as error:
                cause = error
                time.sleep(_RETRY_S)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
    span = format_duration(timeout_s)
    raise RankError(f"rank {place.rank} did not reach rank 0 at {hosts[0]} in {span}: {cause}")


def _port_finder(
    place: AllocationMember, timeout_s: float, coordinator_port: int | None
) -> Callable[[], int]:
    if not place.has_store:
        return lambda: place.port
    from torch.distributed import TCPStore

    store: Any = TCPStore(place.master, place.port, timeout=timedelta(seconds=timeout_s))
    if coordinator_port:
        store.set(_KEY, str(coordinator_port))
    return lambda: int(store.get(_KEY))


def _greet(connection: socket.socket, join: Join) -> Channel:
    channel = Channel(connection)
    with suppress(OSError):
        channel.send(join)
        if connection.recv(1) == b"\n":
            connection.settimeout(None)
            keep_alive(connection)
            return channel
    connection.close()
    raise ConnectionError("what answers there is another job, or has other options")
