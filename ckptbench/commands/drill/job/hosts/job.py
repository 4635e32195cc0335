"""One start of the user's job on all of its hosts. Each call goes to the `Start` of each."""

import socket
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Self

from ckptbench.commands.drill.job.hosts.peers import PID_BITS, Peer
from ckptbench.commands.drill.job.hosts.start import Start, Status
from ckptbench.commands.drill.job.messages import Limit, Waiting
from ckptbench.errors import RankError


class Job:
    def __init__(self, own: Start) -> None:
        self._own, self.began_s = own, own.began_s
        self._peers: list[Peer] = []
        self._with_the_command: list[Peer] = []
        self._failed: list[int] = []
        """The number of the `Start` of each process that has ended with an error."""
        self._settings = {"set_training": False, "hold_file_calls": False}
        self.lost_hosts: Callable[[str], bool] = lambda _: True
        """Tells which hosts lose their local disks when this start ends."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.freeze()  # No process must see another one die, and react.
        loses = [bool(kind) or self.lost_hosts(host) for host in self._hosts]
        replies = [p.ask("close", lost) for p, lost in zip(self._peers, loses[1:], strict=True)]
        have_ended = [reply() is not False for reply in replies]
        have_ended.append(self._own.close(loses[0]))
        for peer in set(self._peers) - set(self._with_the_command):
            peer.channel.close()
        if not (kind or all(have_ended)):
            raise RankError("a killed process of the job does not end, or still holds its GPU")

    def add(self, peer: Peer, beginning: tuple[object, ...], *, runs_the_command: bool) -> None:
        self._peers.append(peer)
        self._with_the_command += [peer] * runs_the_command
        peer.number, peer.deliver, peer.status = len(self._peers), self._own.deliver, Status()
        peer.tell("begin", *beginning)
        for name, value in self._settings.items():
            peer.tell(name, value)
        self.watch(peer.channel, partial(self._receive, peer))

    def watch(self, source: Any, on_readable: Callable[[], None]) -> None:
        self._own.watch(source, on_readable)

    def next(self, timeout_s: float) -> Waiting | None:
        waiting = self._own.next(timeout_s)
        if waiting and waiting.message.kind == "exit" and waiting.message.error:
            self._failed.append(waiting.message.pid >> PID_BITS)
        return waiting

    @property
    def exit_code(self) -> int | None:
        """It is set once the command has failed on any host, or has ended on all."""
        codes = [self._own.status.exit_code, *(p.status.exit_code for p in self._with_the_command)]
        return next(filter(None, codes), None if None in codes else 0)

    @property
    def error(self) -> str | None:
        """Give that of the host which failed first, since the others then lose their peer."""
        in_order = [*(self._statuses[number] for number in self._failed), *self._statuses]
        with_one = [each for each in in_order if each.error]
        return min(with_one, key=lambda each: not each.is_error_at_work).error if with_one else None

    @property
    def output(self) -> str:
        failed = (each.output for each in self._statuses if each.exit_code and each.output)
        return next(failed, self._own.output)

    @property
    def live_pids(self) -> set[int]:
        alive = (peer for peer in self._peers if not peer.is_gone)
        remote = {peer.global_pid(pid) for peer in alive for pid in peer.status.live_pids}
        return {*self._own.status.live_pids, *remote}

    @property
    def is_guarded(self) -> bool:
        return all(each.is_guarded for each in self._statuses)

    @property
    def victim(self) -> str | None:
        return next(filter(None, (each.victim for each in self._statuses)), None)

    def host_of(self, pid: int) -> str:
        return self._hosts[pid >> PID_BITS]

    def set_training(self, is_training: bool) -> None:
        self._set("set_training", is_training)

    def hold_file_calls(self, holds: bool) -> None:
        self._set("hold_file_calls", holds)

    def files_being_written(self) -> set[str]:
        return {path for paths in self._on_each("files_being_written") for path in paths or ()}

    def written_elsewhere(self, weight_bytes: int) -> str | None:
        return next(filter(None, self._on_each("written_elsewhere", weight_bytes)), None)

    def is_writing_outside(self) -> bool:
        return any(self._on_each("is_writing_outside"))

    def process_count(self) -> int:
        return sum(filter(None, self._on_each("process_count")))

    def freeze(self) -> None:
        self._on_each("freeze")

    def limit(self, pid: int, limit: Limit | None) -> None:
        self._with_pids("limit", [pid], limit)

    def kill(self, pids: Collection[int]) -> None:
        self._with_pids("kill", pids)

    def kill_host(self, host: str) -> None:
        self._on_each("kill_all", hosts=[host])

    def give_notice(self, ranks: Collection[int], *, to_all_processes: bool) -> None:
        self._with_pids("give_notice", ranks, to_all_processes)

    def any_is_busy(self, pids: Collection[int]) -> bool:
        return any(self._with_pids("any_is_busy", pids))

    def any_handles_sigterm(self, pids: Collection[int]) -> bool:
        return any(self._with_pids("any_handles_sigterm", pids))

    @property
    def _hosts(self) -> list[str]:
        return [socket.gethostname(), *(peer.host for peer in self._peers)]

    @property
    def _statuses(self) -> list[Status]:
        return [self._own.status, *(peer.status for peer in self._peers)]

    def _receive(self, peer: Peer) -> None:
        peer.receive()
        if peer.is_gone:
            self._own.unwatch(peer.channel)
            if peer in self._with_the_command:
                peer.require_alive()

    def _set(self, name: str, value: bool) -> None:
        if self._settings[name] != value:
            self._settings[name] = value
            self._on_each(name, value)

    def _on_each(self, name: str, *arguments: object, hosts: Collection[str] = ()) -> list[Any]:
        """A launcher such as srun is no part of any host, and must see its tasks die."""
        replies = [p.ask(name, *arguments) for p in self._peers if not hosts or p.host in hosts]
        is_a_launcher = len(self._peers) > len(self._with_the_command)
        is_meant = not hosts or (self._hosts[0] in hosts and not is_a_launcher)
        own = [getattr(self._own, name)(*arguments)] if is_meant else []
        return [*own, *(reply() for reply in replies)]

    def _with_pids(self, name: str, pids: Collection[int], *arguments: object) -> list[Any]:
        """Call the `Start`s that have any of these processes, each with its own."""
        by_start: dict[int, list[int]] = {}
        for pid in pids:
            number, own_pid = divmod(pid, 1 << PID_BITS)
            by_start.setdefault(number, []).append(own_pid)
        own = by_start.pop(0, None)
        replies = [self._peers[n - 1].ask(name, each, *arguments) for n, each in by_start.items()]
        local = [getattr(self._own, name)(own, *arguments)] if own else []
        return [*local, *(reply() for reply in replies)]
