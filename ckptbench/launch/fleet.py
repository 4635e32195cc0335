"""The coordinator's side: seat ranks on agents, pass on their reports, and stop at a fault."""

import itertools
import math
import selectors
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec import Raw, structs

from ckptbench import stopping
from ckptbench.analysis.schema import Environment, Host
from ckptbench.errors import CkptbenchError, DataError, RankError, UsageError, cause_of_death
from ckptbench.launch import wire
from ckptbench.launch.watch import Watch
from ckptbench.launch.wire import Channel, RankPlacement
from ckptbench.planning.secrets import Secrets

_POLL_S = 0.1
_HEARTBEAT_S, _MOST_BEATS_A_SECOND = 0.5, 4000
_START_TIMEOUT_S = 600
_STOP_TIMEOUT_S = 15
# After a signal, this much of the time that is left goes to the storage, and not to stuck ranks.
_CLEAN_UP_S = 4
# How long a rank's "I lost my peer" waits for the real cause to arrive.
_CAUSE_TIMEOUT_S = 2


class RankFailure(RankError):
    """What a rank raised, with the exit code and traceback that it had there."""

    def __init__(self, failed: wire.Failed, name: str) -> None:
        super().__init__(f"rank {name}: {failed.message}")
        self.exit_code, self.output = failed.exit_code, failed.output
        self.add_note(f"\nOn rank {failed.rank}:\n{failed.traceback}")


@dataclass(eq=False)
class Node:
    """The coordinator's view of one agent."""

    channel: Channel
    address: str
    machine: str = ""
    """A name that is equal for the agents of one host."""
    slots: int | None = None
    """The most ranks that it takes."""
    log: Callable[[], str] = str
    """The end of what the agent has printed."""
    hello: wire.Hello | None = None
    port: int | None = None
    """Set while the agent is ready for ranks."""
    lost: str | None = None
    """Why it can take no more ranks."""


class Fleet:
    def __init__(self, launcher: str, nodes: list[Node], secrets: Secrets) -> None:
        self._launcher, self.nodes, self.secrets = launcher, nodes, secrets
        self._selector = selectors.DefaultSelector()
        self._decoder = msgspec.json.Decoder(wire.Event)
        self.is_local, self.size = launcher == "local", len(nodes)
        self.coordinator_name = socket.gethostname()
        self._names: list[str] = []
        self._signalled = False
        for node in nodes:
            node.channel.connection.settimeout(_STOP_TIMEOUT_S)
            self._selector.register(node.channel, selectors.EVENT_READ, node)

    def environment(self) -> Environment:
        self._await_ready(_START_TIMEOUT_S)
        first, *others = (node.hello for node in self.nodes if node.hello)
        for hello, name in itertools.product(others, ("ckptbench", "python", "torch")):
            if hello.versions.get(name) != first.versions.get(name):
                found = (
                    f"{each.versions.get(name)} on {each.host.name}" for each in (first, hello)
                )
                raise UsageError(f"the hosts differ: {name} is {' and '.join(found)}")
        hosts: dict[str, Host] = {}
        for seen in (hello.host for hello in (first, *others)):
            known = hosts.get(seen.name, seen)  # Each agent may see only its own rank's GPU.
            gpus = {gpu.uuid: gpu for gpu in (*known.gpus, *seen.gpus)}
            problem = known.gpu_problem or seen.gpu_problem
            hosts[seen.name] = structs.replace(known, gpus=[*gpus.values()], gpu_problem=problem)
        return Environment(
            launcher=self._launcher, versions=first.versions, hosts=[*hosts.values()]
        )

    def hosts_of(self, ranks: int) -> list[int]:
        """List the index of each rank's host."""
        indexes: dict[str, int] = {}
        names = self._host_names(ranks)
        return [indexes.setdefault(name, len(indexes)) for name in names]

    def seated(self, ranks: int) -> list[tuple[wire.Hello, RankPlacement]]:
        """List each rank's place, with what its agent said of its host."""
        pairs = zip(self.nodes, _seat(ranks, self.nodes), strict=True)
        return [(node.hello, seat) for node, seats in pairs for seat in seats if node.hello]

    def run(
        self,
        entry: str,
        payload: bytes,
        *,
        ranks: int,
        preload: list[str],
        hang_timeout_s: float,
        on_report: Callable[[bytes], None],
        on_beat: Callable[[wire.Heartbeat], None] = lambda _: None,
        scratch: str = "",
        data: Mapping[int, str] = {},
    ) -> None:
        """Call `entry` in fresh ranks. However this ends, none of them is left.

        `data` names a folder on each host, which is removed afterwards unless it is evidence.
        """
        self._await_ready(_START_TIMEOUT_S)
        master = self.nodes[0]
        assert master.port is not None
        master_port = master.port
        heartbeat_s = min(max(_HEARTBEAT_S, ranks / _MOST_BEATS_A_SECOND), hang_timeout_s / 10)
        hosts, evidence = self.hosts_of(ranks), False
        names = self._host_names(ranks)
        self._names = [
            str(rank) if self.is_local else f"{rank} on {name}" for rank, name in enumerate(names)
        ]
        try:
            for node, seats in zip(self.nodes, _seat(ranks, self.nodes), strict=True):
                node.port = None
                start = wire.Start(
                    entry=entry,
                    preload=preload,
                    payload=Raw(payload if seats else b"null"),
                    seats=seats,
                    master_address=master.address,
                    master_port=master_port,
                    heartbeat_s=heartbeat_s,
                    scratch=scratch if seats else "",
                    data=data.get(hosts[seats[0].rank], "") if seats else "",
                    address=node.address,
                )
                with suppress(OSError):  # Its closed channel tells of the loss.
                    node.channel.send(start)
            self._supervise(ranks, hang_timeout_s, on_report, on_beat)
        except CkptbenchError as error:
            evidence = error.exit_code == DataError.exit_code
            raise
        finally:
            self._stop(evidence)

    def preempt(self, grace_s: float) -> None:
        """Give the running ranks notice, as a scheduler does."""
        for node in self.nodes:
            with suppress(OSError):
                node.channel.send(wire.Preempt(grace_s))

    def _host_names(self, ranks: int) -> list[str]:
        return [hello.host.name for hello, _ in self.seated(ranks)]

    def _supervise(
        self,
        ranks: int,
        timeout_s: float,
        on_report: Callable[[bytes], None],
        on_beat: Callable[[wire.Heartbeat], None],
    ) -> None:
        watch, running = Watch(self._names, timeout_s), ranks
        secondary: wire.Failed | None = None
        cause_deadline_s = math.inf
        last_s = begun_s = time.monotonic()
        started = False
        while running:
            for _, event in self._events():
                started = True
                if isinstance(event, wire.Heartbeat):
                    watch.hear(event)
                    on_beat(event)
                elif isinstance(event, wire.Report):
                    on_report(bytes(event.body))
                elif isinstance(event, wire.Failed):
                    if not event.secondary:
                        raise RankFailure(event, self._names[event.rank])
                    if secondary is None:
                        secondary, cause_deadline_s = event, time.monotonic() + _CAUSE_TIMEOUT_S
                elif isinstance(event, wire.Exited):
                    if event.status:
                        raise _with_log(_death(event, self._names[event.rank]), event.log)
                    watch.forget(event.rank)
                    running -= 1
            now_s = time.monotonic()
            if secondary and now_s > cause_deadline_s:
                raise RankFailure(secondary, self._names[secondary.rank])
            if now_s - last_s < _POLL_S / 2:  # A look at all ranks after each message would be N².
                continue
            # Agents may be importing an engine before the first rank exists.
            is_watching = started or now_s - begun_s > _START_TIMEOUT_S
            if is_watching and (message := watch.hang(min(now_s - last_s, 5 * _POLL_S))):
                raise RankError(message)
            last_s = now_s

    def _stop(self, keep_data: bool) -> None:
        for node in self.nodes:
            with suppress(OSError):
                node.channel.send(wire.Stop(keep_data))
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while any(node.port is None and not node.lost for node in self.nodes):
            if time.monotonic() > deadline or stopping.is_overdue(_CLEAN_UP_S):
                break
            with suppress(RankError):
                self._listen()
        for node in self.nodes:
            if node.port is None:
                node.lost = node.lost or f"{_agent_of(node, self)} does not answer"

    def _await_ready(self, timeout_s: float) -> None:
        deadline, waited = time.monotonic() + timeout_s, self.nodes
        while waited := [node for node in waited if node.port is None]:
            if cause := next((node.lost for node in waited if node.lost), None):
                raise RankError(cause)
            if time.monotonic() > deadline:
                raise RankError(f"{_agent_of(waited[0], self)} was silent for {timeout_s} s")
            self._listen()

    def _listen(self) -> None:
        for node, event in self._events():
            if isinstance(event, wire.Hello):
                node.hello = event
            elif isinstance(event, wire.Ready):
                node.port = event.port

    def _events(self) -> Iterator[tuple[Node, wire.Event]]:
        for key, _ in self._selector.select(_POLL_S):
            node: Node = key.data
            lines = node.channel.receive()
            if lines is None:
                self._selector.unregister(node.channel)
                last_words = "".join(node.log().splitlines()[-1:]) if not node.hello else ""
                node.port = None
                node.lost = f"{_agent_of(node, self)} has ended: {last_words}".rstrip(": ")
                raise _with_log(node.lost, node.log())
            for event in map(self._decoder.decode, lines):
                if not isinstance(event, wire.Signalled):
                    yield node, event
                elif not self._signalled and event.number in signal.valid_signals():
                    self._signalled = True  # A scheduler signals every process of a job.
                    signal.raise_signal(event.number)


def _seat(ranks: int, nodes: list[Node]) -> list[list[RankPlacement]]:
    """Place the ranks on the agents, which fill up in order."""
    owners = [index for index, node in enumerate(nodes) for _ in range(node.slots or ranks)][:ranks]
    sizes = Counter(nodes[index].machine for index in owners)
    numbers = {machine: number for number, machine in enumerate(sizes)}
    taken: Counter[str] = Counter()
    seats: list[list[RankPlacement]] = [[] for _ in nodes]
    for rank, index in enumerate(owners):
        machine = nodes[index].machine
        seats[index].append(
            RankPlacement(rank, taken[machine], numbers[machine], ranks, sizes[machine])
        )
        taken[machine] += 1
    return seats


def _agent_of(node: Node, fleet: Fleet) -> str:
    if fleet.is_local:
        return "the process that starts the ranks"
    where = node.hello.host.name if node.hello else node.address
    return f"the process of rank {fleet.nodes.index(node)} on {where}"


def _death(event: wire.Exited, rank: str) -> str:
    return f"rank {rank} died: {cause_of_death(event.status)}"


def _with_log(message: str, log: str) -> RankError:
    error = RankError(message)
    if log:
        error.add_note(f"\nIt printed:\n{log}")
    return error
