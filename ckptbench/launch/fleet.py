"""The leader's side: seat ranks on agents, pass on their reports, and stop at the first fault."""

import selectors
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from msgspec import Raw

from ckptbench.analysis.schema import Environment
from ckptbench.errors import RankError
from ckptbench.launch import wire
from ckptbench.launch.watch import Watch
from ckptbench.launch.wire import Channel, Seat

_POLL_S = 0.1
_START_TIMEOUT_S = 600
_STOP_TIMEOUT_S = 15
# How long a rank's "I lost my peer" waits for the real cause to arrive.
_CAUSE_TIMEOUT_S = 2


class RankFailure(RankError):
    """What a rank raised, with the exit code and traceback that it had there."""

    def __init__(self, failed: wire.Failed) -> None:
        super().__init__(f"rank {failed.rank}: {failed.message}")
        self.exit_code = failed.exit_code
        self.add_note(f"\nOn rank {failed.rank}:\n{failed.traceback}")


@dataclass(eq=False)
class Node:
    """The leader's view of one agent."""

    channel: Channel
    address: str
    log: Callable[[], str] = str
    """The end of what the agent and its ranks have printed."""
    hello: wire.Hello | None = None
    port: int | None = None
    """Set while the agent is ready for ranks."""
    seats: list[Seat] = field(default_factory=list)
    lost: bool = False


class Fleet:
    def __init__(self, launcher: str, nodes: list[Node]) -> None:
        self._launcher, self.nodes = launcher, nodes
        self._selector = selectors.DefaultSelector()
        self._decoder = msgspec.json.Decoder(wire.Event)
        for node in nodes:
            self._selector.register(node.channel, selectors.EVENT_READ, node)

    def environment(self) -> Environment:
        self._await_ready(_START_TIMEOUT_S)
        hellos = [node.hello for node in self.nodes if node.hello]
        hosts = [hello.host for hello in hellos]
        return Environment(launcher=self._launcher, versions=hellos[0].versions, hosts=hosts)

    def run(
        self,
        entry: str,
        payload: bytes,
        *,
        ranks: int,
        preload: list[str],
        hang_timeout_s: float,
        on_report: Callable[[bytes], None],
        scratch: str = "",
    ) -> None:
        """Call `entry` in fresh ranks. However this ends, none of them is left."""
        self._await_ready(_START_TIMEOUT_S)
        master = self.nodes[0]
        assert master.port is not None
        rendezvous, heartbeat_s = (master.address, master.port), min(1.0, hang_timeout_s / 10)
        try:
            for node, seats in zip(self.nodes, _seat(ranks, len(self.nodes)), strict=True):
                node.port, node.seats = None, seats
                order = wire.Start(
                    entry, preload, Raw(payload), seats, *rendezvous, heartbeat_s, scratch
                )
                with suppress(OSError):  # Its closed channel tells of the loss.
                    node.channel.send(order)
            self._supervise(ranks, hang_timeout_s, on_report)
        finally:
            self._stop()

    def _supervise(self, ranks: int, timeout_s: float, on_report: Callable[[bytes], None]) -> None:
        watch, running = Watch(ranks, timeout_s), ranks
        effect: tuple[wire.Failed, float] | None = None
        last_s = begun_s = time.monotonic()
        started = False
        while running:
            for node, event in self._events():
                started = True
                if isinstance(event, wire.Heartbeat):
                    watch.hear(event)
                elif isinstance(event, wire.Report):
                    on_report(bytes(event.body))
                elif isinstance(event, wire.Failed):
                    if not event.secondary:
                        raise RankFailure(event)
                    effect = effect or (event, time.monotonic() + _CAUSE_TIMEOUT_S)
                elif isinstance(event, wire.Exited):
                    if event.status:
                        raise _with_log(_death(event), node)
                    watch.forget(event.rank)
                    running -= 1
            now_s = time.monotonic()
            if effect and now_s > effect[1]:
                raise RankFailure(effect[0])
            # Agents may be importing an engine before the first rank exists.
            counts = started or now_s - begun_s > _START_TIMEOUT_S
            if counts and (message := watch.hang(min(now_s - last_s, 5 * _POLL_S))):
                raise RankError(message)
            last_s = now_s

    def _stop(self) -> None:
        for node in self.nodes:
            with suppress(OSError):
                node.channel.send(wire.Stop())
        with suppress(RankError):
            self._await_ready(_STOP_TIMEOUT_S)

    def _await_ready(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while any(node.port is None for node in self.nodes):
            if any(node.lost for node in self.nodes):
                raise RankError("the process that starts the ranks has ended")
            if time.monotonic() > deadline:
                raise RankError(f"the process that starts the ranks was silent for {timeout_s} s")
            for node, event in self._events():
                if isinstance(event, wire.Hello):
                    node.hello = event
                elif isinstance(event, wire.Ready):
                    node.port, node.seats = event.port, []

    def _events(self) -> Iterator[tuple[Node, wire.Event]]:
        for key, _ in self._selector.select(_POLL_S):
            node: Node = key.data
            lines = node.channel.receive()
            if lines is None:
                self._selector.unregister(node.channel)
                node.lost, node.port = True, None
                last_words = "".join(node.log().splitlines()[-1:]) if not node.hello else ""
                message = f"the process that starts the ranks has ended: {last_words}"
                raise _with_log(message.rstrip(": "), node)
            for line in lines:
                yield node, self._decoder.decode(line)


def _seat(ranks: int, nodes: int) -> list[list[Seat]]:
    each = -(-ranks // nodes)
    spans = [range(node * each, min((node + 1) * each, ranks)) for node in range(nodes)]
    return [
        [Seat(rank, rank - span.start, node, ranks, len(span)) for rank in span]
        for node, span in enumerate(spans)
    ]


def _death(event: wire.Exited) -> str:
    if event.status > 0:
        return f"rank {event.rank} died: it exited with code {event.status}"
    names = {number.value: number.name for number in signal.Signals}
    name = names.get(-event.status, f"signal {-event.status}")
    hint = " (by a person, a scheduler or a lack of memory)" if name == "SIGKILL" else ""
    return f"rank {event.rank} died: it was killed by {name}{hint}"


def _with_log(message: str, node: Node) -> RankError:
    error = RankError(message)
    if log := node.log():
        error.add_note(f"\nThe ranks printed:\n{log}")
    return error
