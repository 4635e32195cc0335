"""The rate against connections, with plain files of the size of the user's requests."""

import sys
from contextlib import suppress

from ckptbench.analysis.comparison.rounds import in_turn
from ckptbench.analysis.schema import CurvePoint, Evidence, Tunables
from ckptbench.commands.diagnose.experiments import Traffic
from ckptbench.commands.diagnose.lab import (
    PHASES,
    Lab,
    OutOfTime,
    Trial,
    TrialFailed,
    mean_rate,
    ratio_of,
)
from ckptbench.errors import CkptbenchError, UsageError
from ckptbench.units import KIB, MB, counted, format_speed

MOST_CONNECTIONS = 256
_STEP_DOWN = 8
_LEAST_REQUEST_BYTES = 128 * KIB
# A request costs a client some milliseconds of CPU, which must not become a probe's limit.
_MOST_REQUESTS_PER_S = 100
_MOST_FILES, _LEAST_SMALL_WAVES = 8192, 3
_STILL_GAINING, _AS_FAST = 1.3, 0.85
_TRACE_UNTIL = 0.4


# A probe that is this much slower than its like before it, twice running, shows another period.
FALL = 1.6


class RateFell(CkptbenchError):
    """The storage has become slower, so that the trials until now tell nothing of it."""


class _Probe(Trial):
    """It leaves out the commit, which connections cannot speed up."""

    def seconds(self, phase: str) -> float:
        [sample] = self.case.saves if phase == "save" else self.case.loads
        return max(rank.done_s for rank in sample.ranks)


class Curve:
    def __init__(self, lab: Lab, start: Tunables) -> None:
        self._lab, self._client = lab, lab.experiments.start.config.client
        self._request_bytes = self.traffic(start).request_bytes
        self.connections = self.in_flight(start)
        self._more = min(_step_up(self.connections), 1024)
        self._probes: dict[int, list[Trial]] = {}
        self._by_hosts: dict[bool, list[Trial]] = {True: [], False: []}
        """At the starting connections: with one host alone, and with all."""
        self._last_probe = -1

    def traffic(self, settings: Tunables) -> Traffic:
        part_bytes = settings.get("part_size_bytes", self._config("part_size_bytes"))
        return self._lab.experiments.traffic(sys.maxsize if self._lab.in_order else int(part_bytes))

    def in_flight(self, settings: Tunables) -> int:
        concurrency = int(settings.get("concurrency", self._config("concurrency")))
        return min(concurrency, self.traffic(settings).requests)

    def trace(self) -> None:
        """Measure the starting connections, then more until the curve bends, or else fewer."""
        lab, pace = self._lab, 0.0
        for _ in range(4):  # Each try sizes the next, and the first also warms the store up.
            probe = self._probe(self.connections, pace)
            if pace and (probe.longer_s > lab.phase_s / 2 or probe.pace < 1.3 * pace):
                break
            pace = probe.pace
        self._probes[self.connections] = [probe]
        self._add(self._more, 1.5 * probe.pace)
        top, below = self._more, self.connections
        with suppress(TrialFailed, UsageError):  # The store, or this host, takes no more.
            while top < MOST_CONNECTIONS and self._is_gaining(top, below):
                if not lab.has_time_for(1, _TRACE_UNTIL):
                    break
                top, below = min(_step_up(top), MOST_CONNECTIONS), top
                self._add(top, 1.5 * self._probes[below][-1].pace)
        least, above = self.connections, self._more
        while least > 1 and not self._is_gaining(above, least):
            least, above = max(least // _STEP_DOWN, 1), least
            self._add(least, self._probes[above][-1].pace / 2)
            if not lab.has_time_for(1, _TRACE_UNTIL):
                break

    def repeat(self) -> None:
        """Measure one more round of the two points that tell the limit. Raises `RateFell`.

        The one with more connections comes last, since a new cap on the total hits it first.
        """
        for connections in (self.connections, self._more):
            self._add_again(connections)

    def check_rate(self) -> None:
        """Raise `RateFell` unless the storage is still as fast as when the curve was measured."""
        self._add_again(self._more)
        self._probes[self._more].pop()

    @property
    def check_cost(self) -> float:
        """The share of the time limit that `check_rate` takes, if the rate has not fallen."""
        return self._lab.costs[self._last_probe]

    def _add_again(self, connections: int) -> None:
        earlier = self._probes[connections]
        probe = self._probe(connections, earlier[-1].pace)
        if fall := _fall(earlier, probe):
            with suppress(OutOfTime):  # One slow probe may be chance. With no time, it stands.
                probe = self._probe(connections, probe.pace)
                fall = _fall(earlier, probe)
        if fall:
            raise RateFell(f"With {counted(connections, 'request')} in flight, {fall}")
        earlier.append(probe)
        self._last_probe = len(self._lab.costs) - 1

    def compare_hosts(self) -> None:
        """Measure one round of a single host beside all, if the ranks allow that."""
        lab, pace = self._lab, self._probes[self.connections][-1].pace
        ranks = lab.hosts.count(0)
        if ranks < len(lab.hosts) and lab.is_on_one_host(ranks):
            for alone in in_turn([True, False], len(self._by_hosts[True])):
                with suppress(UsageError):  # --inject may name a rank of another host.
                    probe = self._probe(self.connections, pace, ranks if alone else None)
                    self._by_hosts[alone].append(probe)

    def pace_at(self, connections: int) -> float:
        """Estimate the slower phase's rate: in proportion from the point below, up to the next."""
        paces = {n: min(mean_rate(p, phase) for phase in PHASES) for n, p in self._probes.items()}
        below = max((n for n in paces if n <= connections), default=min(paces))
        above = min((n for n in paces if n >= connections), default=max(paces))
        return min(paces[below] * connections / below, max(paces[above], paces[below]))

    def needed(self, connections: int) -> int:
        """Find the fewest connections that are about as fast as any up to so many."""
        levels = sorted({connections, *(2**n for n in range(connections.bit_length()))})
        best = max(map(self.pace_at, levels))
        return next(n for n in levels if self.pace_at(n) >= _AS_FAST * best)

    def fastest(self) -> int:
        """Find the fewest connections at which neither phase could gain much from more."""
        knees = []
        for phase in PHASES:
            rates = {n: mean_rate(probes, phase) for n, probes in self._probes.items()}
            knees.append(min(n for n in rates if rates[n] >= _AS_FAST * max(rates.values())))
        return max(knees)

    def evidence(self, phase: str) -> Evidence:
        more, own = (self._probes.get(n, []) for n in (self._more, self.connections))
        return Evidence(
            request_bytes=self._request_bytes,
            connections=self.connections,
            more_connections=self._more,
            curve=[
                CurvePoint(connections=n, mb_s=mean_rate(probes, phase) / MB)
                for n, probes in sorted(self._probes.items())
            ],
            scaling=ratio_of(more, own, phase),
            hosts=len(set(self._lab.hosts)),
            path="disk" if self._lab.is_on_own_disk else "network",
            hosts_gain=ratio_of(self._by_hosts[False], self._by_hosts[True], phase),
        )

    def _config(self, field: str) -> int:
        return int(getattr(self._lab.experiments.start.config, field))

    def _is_gaining(self, more: int, fewer: int) -> bool:
        rates = ([mean_rate(self._probes[n], phase) for n in (more, fewer)] for phase in PHASES)
        return any(high > _STILL_GAINING * low for high, low in rates)

    def _add(self, connections: int, pace: float) -> None:
        probe = self._probe(connections, pace)
        self._probes.setdefault(connections, []).append(probe)

    def _probe(self, connections: int, pace: float, ranks: int | None = None) -> Trial:
        ranks = ranks or self._lab.experiments.ranks
        changes = {"concurrency": connections, "client": self._client, "ranks": ranks}
        files = self.files_for(connections, pace, ranks)
        plan = self._lab.experiments.equal_files("probe", changes, *files)
        return _Probe(self._lab.measure(plan).case)

    def files_for(self, connections: int, pace: float, ranks: int) -> tuple[int, int]:
        """Give the number and size of a rank's files that keep these connections busy.

        Every connection gets as many files, which shrink only where one each is too much.
        """
        lab = self._lab
        seconds = max(lab.phase_s, connections / _MOST_REQUESTS_PER_S)
        each_bytes = min(pace * seconds, lab.most_bytes) / ranks / connections
        size_bytes = min(max(int(each_bytes), _LEAST_REQUEST_BYTES), self._request_bytes)
        # The first wave also opens the connections, which costs as much as a small request.
        least = _LEAST_SMALL_WAVES if pace and size_bytes < _LEAST_REQUEST_BYTES else 1
        waves = max(min(round(each_bytes / size_bytes), _MOST_FILES // connections), least)
        return waves * connections, size_bytes


def _fall(earlier: list[Trial], probe: Trial) -> str | None:
    for phase in PHASES:
        before, now = mean_rate(earlier, phase), probe.rate(phase)
        if before > FALL * now:
            return f"{phase}s fell from {format_speed(before)} to {format_speed(now)}"
    return None


def _step_up(connections: int) -> int:
    """Many connections make a probe long, so the steps get smaller."""
    return min(4 * connections, max(2 * connections, 32))
