"""The launcher for a Ray cluster: an actor for each rank, in one placement group."""

import logging
import math
import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import msgspec
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ckptbench import host
from ckptbench.errors import RankError, UsageError
from ckptbench.launch.fleet import Fleet, Node
from ckptbench.launch.launcher import Launcher
from ckptbench.launch.local import start_agent
from ckptbench.launch.network import LOOPBACK
from ckptbench.launch.sealing import Seal
from ckptbench.launch.wire import Channel
from ckptbench.planning.request import Request
from ckptbench.planning.secrets import Secrets
from ckptbench.units import format_duration

_CHUNK_BYTES = 1 << 20
_POLL_S = 0.02
_QUIET_WAIT_S = 5


class AgentActor:
    """Runs a rank's agent, and carries its lines, so that no host need reach the coordinator."""

    def where(self) -> tuple[str, str]:
        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()

    def public_key(self) -> bytes:
        self._seal = Seal()
        return self._seal.public_key

    def start(self, shared: bool, coordinators_key: bytes, sealed_secrets: bytes) -> None:
        """Start the agent. No node has seen the command, so its secrets come encrypted."""
        plain = self._seal.shared_with(coordinators_key).decrypt(sealed_secrets)
        secrets = msgspec.json.decode(plain, type=Secrets)
        self._agent, self._connection = start_agent(secrets, shared=shared)

    def send(self, data: bytes) -> None:
        self._connection.sendall(data)

    def receive(self) -> bytes:
        if data := self._connection.recv(_CHUNK_BYTES):
            return data
        raise EOFError(self._agent.log())


class RayLauncher(Launcher):
    def __init__(self, request: Request, secrets: Secrets, notice: Callable[[str], None]) -> None:
        super().__init__(secrets)
        self._given, self._notice = request.invocation, notice
        self._on_cpu = request.settings.get("device") == "cpu"
        self._group: Any = None
        self._bundles: list[int] = []
        """The bundle of each rank."""

    def __enter__(self) -> Self:
        host.raise_open_file_limit()
        address = self._given.ray_address or os.environ.get("RAY_ADDRESS") or "auto"
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        own = {"include_dashboard": False} if address == "local" else {}
        self._connects = not ray.is_initialized()
        try:
            if self._connects:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **own)
        except (ConnectionError, ValueError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(
                f"no Ray cluster answers at '{address}' (--ray-address): {cause}"
            ) from None
        finally:
            for number, handler in handlers.items():
                with suppress(ValueError):  # Only the main thread has signals.
                    signal.signal(number, handler)
        self._gpus = self._gpus_per_rank()
        return self

    def __exit__(self, *_: object) -> None:
        if self._group:
            ray.util.remove_placement_group(self._group)
        if self._connects:
            ray.shutdown()

    @contextmanager
    def fleet(self, ranks: int | None) -> Iterator[Fleet]:
        if self._group is None:
            self._reserve(ranks or self._default_ranks())
        self.size = len(self._bundles)
        make = ray.remote(
            num_cpus=self._given.cpus_per_rank, num_gpus=self._gpus, max_concurrency=2
        )
        actors = [
            make(AgentActor)
            .options(scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle))
            .remote()
            for bundle in self._bundles
        ]
        relay = _Relay()
        try:
            yield Fleet("ray", self._start(actors, relay), self.secrets)
        finally:
            relay.close()
            for actor in actors:
                ray.kill(actor)

    def _gpus_per_rank(self) -> float:
        if self._given.gpus_per_rank is not None:
            return self._given.gpus_per_rank
        uses_gpus = not self._on_cpu and ray.cluster_resources().get("GPU")
        return 1 if uses_gpus else 0

    def _default_ranks(self) -> int:
        if self._given.ranks_per_node:
            kind = "GPU" if self._gpus else "CPU"
            nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(kind)]
            return self._given.ranks_per_node * max(len(nodes), 1)
        if not self._gpus:
            return 2
        return int(ray.cluster_resources().get("GPU", 0) / self._gpus) or 2

    def _reserve(self, ranks: int) -> None:
        each = self._given.ranks_per_node or 1
        self._bundles = [rank // each for rank in range(ranks)]
        counts = [min(each, ranks - first) for first in range(0, ranks, each)]
        bundles = [
            {"CPU": count * self._given.cpus_per_rank, "GPU": count * self._gpus}
            for count in counts
        ]
        for bundle in bundles:  # Ray takes a fraction only below one.
            bundle |= {name: math.ceil(amount) for name, amount in bundle.items() if amount > 1}
        strategy = "STRICT_SPREAD" if self._given.ranks_per_node else "SPREAD"
        self._group = ray.util.placement_group(bundles, strategy=strategy)
        timeout_s = self._given.launch_timeout_s
        if self._group.wait(min(_QUIET_WAIT_S, timeout_s)):
            return
        free = {kind: ray.available_resources().get(kind, 0) for kind in ("CPU", "GPU")}
        where = " on a node each" if self._given.ranks_per_node else ""
        lack = (
            f"for {len(bundles)} × {bundles[0]}{where}; "
            f"{free} are free. See --ranks-per-node, --cpus-per-rank and --gpus-per-rank"
        )
        if timeout_s > _QUIET_WAIT_S:
            self._notice(f"waiting up to {format_duration(timeout_s)} for Ray to find room {lack}")
            if self._group.wait(timeout_s - _QUIET_WAIT_S):
                return
        raise UsageError(f"Ray found no room in {format_duration(timeout_s)} {lack}")

    def _start(self, actors: list[Any], relay: "_Relay") -> list[Node]:
        timeout_s = self._given.launch_timeout_s
        try:
            places = ray.get([actor.where.remote() for actor in actors], timeout=timeout_s)
            shared = len({address for _, address in places}) > 1
            keys = ray.get([actor.public_key.remote() for actor in actors], timeout=timeout_s)
            seal, plain = Seal(), msgspec.json.encode(self.secrets)
            starts = [
                actor.start.remote(shared, seal.public_key, seal.shared_with(key).encrypt(plain))
                for actor, key in zip(actors, keys, strict=True)
            ]
            ray.get(starts, timeout=timeout_s)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise RankError(
                f"Ray's actors did not start; is ckptbench on every node? {cause}"
            ) from error
        started = [
            (address, node_id, actor)
            for (node_id, address), actor in zip(places, actors, strict=True)
        ]
        nodes = [
            Node(relay.connect(actor), address if shared else LOOPBACK, machine=node_id, slots=1)
            for address, node_id, actor in sorted(started, key=lambda each: each[:2])
        ]
        relay.start()
        return nodes


class _Relay(threading.Thread):
    """Makes each actor look like a socket to the fleet."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._links: dict[int, tuple[socket.socket, Any]] = {}
        self._closing = False

    def connect(self, actor: Any) -> Channel:
        ours, theirs = socket.socketpair()
        self._links[ours.fileno()] = ours, actor
        return Channel(theirs)

    def close(self) -> None:
        self._closing = True

    def run(self) -> None:
        threading.Thread(target=self._to_actors, daemon=True).start()
        waiting = {actor.receive.remote(): (end, actor) for end, actor in self._links.values()}
        while waiting and not self._closing:
            ready, _ = ray.wait(list(waiting), timeout=_POLL_S)
            if ready:
                ready, _ = ray.wait(list(waiting), num_returns=len(waiting), timeout=0)
            for answer in ready:
                end, actor = waiting.pop(answer)
                try:
                    end.sendall(ray.get(answer))
                    waiting[actor.receive.remote()] = end, actor
                except (ray.exceptions.RayError, OSError):
                    with suppress(OSError):
                        end.shutdown(socket.SHUT_RDWR)

    def _to_actors(self) -> None:
        poller = select.poll()
        for fd in self._links:
            poller.register(fd, select.POLLIN)
        while not self._closing:
            calls = []
            for fd, _ in poller.poll(100):
                end, actor = self._links[fd]
                with suppress(OSError):
                    if data := end.recv(_CHUNK_BYTES):
                        calls.append(actor.send.remote(data))
                        continue
                poller.unregister(fd)
            if calls:  # An actor with threads keeps no order among its calls.
                ray.wait(calls, num_returns=len(calls), timeout=10)
