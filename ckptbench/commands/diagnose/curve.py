"""Measure the rate against connections, with plain files of the size of the user's requests."""

import sys
from contextlib import suppress

from ckptbench.analysis.comparison.rounds import in_turn
from ckptbench.analysis.schema import CurvePoint, Evidence, Tunables
from ckptbench.commands.diagnose.experiments import Traffic
from ckptbench.commands.diagnose.lab import (
    Lab,
    OutOfTime,
    TrialFailed,
    TrialResult,
    mean_rate,
    ratio_of,
)
from ckptbench.errors import CkptbenchError, UsageError
from ckptbench.planning.adapting import MOST_CONNECTIONS
from ckptbench.planning.climbing import PHASES
from ckptbench.units import KIB, MB, counted, format_speed

_STEP_DOWN = 8
_LEAST_REQUEST_BYTES = 128 * KIB
# A request costs a client some milliseconds of CPU, which must not become a probe's limit.
_MOST_REQUESTS_PER_S = 100
_MOST_FILES, _LEAST_SMALL_WAVES = 8192, 3
# The curve is still rising where the next point is this many times as fast.
_STILL_GAINING = 1.3
# A point counts as being as fast as the best one if it has this share of its rate.
_AS_FAST = 0.85
# No further point is added once this share of the time limit is spent.
_TRACE_UNTIL = 0.4
_MOST_SIZING_PROBES = 4
FALL_FACTOR = 1.6
"""The storage has become slower if a repeated probe is this many times slower, twice running."""


class RateFell(CkptbenchError):
    """The storage has become slower, so that the trials until now tell nothing of it."""


class _Probe(TrialResult):
    """A trial for the curve. Its time leaves out the commit, which connections cannot speed up."""

    def seconds(self, phase: str) -> float:
        [sample] = self.case.saves if phase == "save" else self.case.loads
        return max(rank.done_s for rank in sample.ranks)


class Curve:
    """The rates of saves and loads at several numbers of connections for each rank."""

    def __init__(self, lab: Lab, start: Tunables) -> None:
        self._lab, self._client = lab, lab.experiments.start.config.client
        self._request_bytes = self.traffic(start).request_bytes
        self.connections = self.in_flight(start)
        self._more_connections = min(_step_up(self.connections), 1024)
        self._probes: dict[int, list[TrialResult]] = {}
        """The rounds of each point, by its connections."""
        self._one_host: list[TrialResult] = []
        self._all_hosts: list[TrialResult] = []
        self._last_probe_index = -1

    def traffic(self, settings: Tunables) -> Traffic:
        """Work out the requests of one rank's full-size save with these settings."""
        if self._lab.in_order:  # Such a store takes each file in one piece.
            return self._lab.experiments.traffic(sys.maxsize)
        return self._lab.experiments.traffic(self._setting("part_size_bytes", settings))

    def in_flight(self, settings: Tunables) -> int:
        """Count the connections that these settings have requests for."""
        return min(self._setting("concurrency", settings), self.traffic(settings).requests)

    def trace(self) -> None:
        """Measure the starting connections, then more until the curve bends, or else fewer."""
        first = self._first_probe()
        self._probes[self.connections] = [first]
        self._add(self._more_connections, 1.5 * first.payload_rate)
        with suppress(TrialFailed, UsageError):  # The store, or this host, takes no more.
            self._trace_upwards()
        self._trace_downwards()

    def repeat(self) -> None:
        """Measure one more round of the two points that tell the limit. Raises `RateFell`.

        The one with more connections comes last, since a new cap on the total hits it first.
        """
        for connections in (self.connections, self._more_connections):
            self._add_again(connections)

    def check_rate(self) -> None:
        """Raise `RateFell` unless the storage is still as fast as when the curve was measured."""
        self._add_again(self._more_connections)
        self._probes[self._more_connections].pop()

    @property
    def check_share(self) -> float:
        """The share of the time limit that `check_rate` takes, if the rate has not fallen."""
        return self._lab.trial_shares[self._last_probe_index]

    def compare_hosts(self) -> None:
        """Measure one round of a single host beside all, if the ranks allow that."""
        lab, expected_rate = self._lab, self._probes[self.connections][-1].payload_rate
        first_hosts_ranks = lab.hosts.count(0)
        if first_hosts_ranks == len(lab.hosts) or not lab.is_on_one_host(first_hosts_ranks):
            return
        sides = [(self._one_host, first_hosts_ranks), (self._all_hosts, lab.experiments.ranks)]
        for probes, ranks in in_turn(sides, len(self._one_host)):
            with suppress(UsageError):  # --inject may name a rank of another host.
                probes.append(self._probe(self.connections, expected_rate, ranks))

    def rate_at(self, connections: int) -> float:
        """Estimate the slower phase's rate at any number of connections.

        It grows in proportion from the measured point below, until it meets the point above.
        """
        measured = self._probes.keys()
        below = max((count for count in measured if count <= connections), default=min(measured))
        above = min((count for count in measured if count >= connections), default=max(measured))
        rate_below, rate_above = self._slower_rate(below), self._slower_rate(above)
        return min(rate_below * connections / below, max(rate_above, rate_below))

    def fewest_needed(self, connections: int) -> int:
        """Find the fewest connections that are about as fast as any up to so many."""
        powers_of_two = [2**exponent for exponent in range(connections.bit_length())]
        return _knee_of({count: self.rate_at(count) for count in {connections, *powers_of_two}})

    def knee(self) -> int:
        """Find the fewest connections at which neither phase could gain much from more."""
        return max(_knee_of(self._rates(phase)) for phase in PHASES)

    def evidence(self, phase: str) -> Evidence:
        """Begin a phase's evidence with all that the probes show."""
        more = self._probes.get(self._more_connections, [])
        own = self._probes.get(self.connections, [])
        return Evidence(
            request_bytes=self._request_bytes,
            connections=self.connections,
            more_connections=self._more_connections,
            curve=[
                CurvePoint(connections=count, mb_s=rate / MB)
                for count, rate in sorted(self._rates(phase).items())
            ],
            scaling=ratio_of(more, own, phase),
            hosts=len(set(self._lab.hosts)),
            path="disk" if self._lab.is_on_own_disk else "network",
            hosts_gain=ratio_of(self._all_hosts, self._one_host, phase),
        )

    def _setting(self, field: str, settings: Tunables) -> int:
        """Look a field up in the settings, or else in the user's case."""
        return int(settings.get(field, getattr(self._lab.experiments.start.config, field)))

    def _rates(self, phase: str) -> dict[int, float]:
        return {count: mean_rate(probes, phase) for count, probes in self._probes.items()}

    def _slower_rate(self, connections: int) -> float:
        return min(mean_rate(self._probes[connections], phase) for phase in PHASES)

    def _first_probe(self) -> TrialResult:
        """Probe the starting connections with more and more data, until the rate is reliable."""
        expected_rate = 0.0
        for _ in range(_MOST_SIZING_PROBES):  # The first one also warms the store up.
            probe = self._probe(self.connections, expected_rate)
            is_long_enough = probe.longer_s > self._lab.phase_s / 2
            is_as_expected = probe.payload_rate < 1.3 * expected_rate
            if expected_rate and (is_long_enough or is_as_expected):
                break
            expected_rate = probe.payload_rate
        return probe

    def _trace_upwards(self) -> None:
        """Add points with more connections while the curve is rising."""
        most, below = self._more_connections, self.connections
        while most < MOST_CONNECTIONS and self._is_gaining(most, below):
            if not self._lab.has_time_for(1, _TRACE_UNTIL):
                break
            most, below = min(_step_up(most), MOST_CONNECTIONS), most
            self._add(most, 1.5 * self._probes[below][-1].payload_rate)

    def _trace_downwards(self) -> None:
        """Add points with fewer connections while the curve is flat."""
        fewest, above = self.connections, self._more_connections
        while fewest > 1 and not self._is_gaining(above, fewest):
            fewest, above = max(fewest // _STEP_DOWN, 1), fewest
            self._add(fewest, self._probes[above][-1].payload_rate / 2)
            if not self._lab.has_time_for(1, _TRACE_UNTIL):
                break

    def _is_gaining(self, more: int, fewer: int) -> bool:
        """Tell whether either phase is clearly faster at the point with more connections."""
        by_phase = [self._rates(phase) for phase in PHASES]
        return any(rates[more] > _STILL_GAINING * rates[fewer] for rates in by_phase)

    def _add_again(self, connections: int) -> None:
        """Add a round to a point, or raise `RateFell` if it is much slower than the others."""
        earlier = self._probes[connections]
        probe = self._probe(connections, earlier[-1].payload_rate)
        if fall := _describe_fall(earlier, probe):
            with suppress(OutOfTime):  # One slow probe may be chance. With no time, it stands.
                probe = self._probe(connections, probe.payload_rate)
                fall = _describe_fall(earlier, probe)
        if fall:
            raise RateFell(f"With {counted(connections, 'request')} in flight, {fall}")
        earlier.append(probe)
        self._last_probe_index = len(self._lab.trial_shares) - 1

    def _add(self, connections: int, expected_rate: float) -> None:
        probe = self._probe(connections, expected_rate)
        self._probes.setdefault(connections, []).append(probe)

    def _probe(
        self, connections: int, expected_rate: float, ranks: int | None = None
    ) -> TrialResult:
        ranks = ranks or self._lab.experiments.ranks
        changes = {"concurrency": connections, "client": self._client, "ranks": ranks}
        files = self.files_for(connections, expected_rate, ranks)
        plan = self._lab.experiments.equal_files("probe", changes, *files)
        return _Probe(self._lab.measure(plan).case)

    def files_for(self, connections: int, expected_rate: float, ranks: int) -> tuple[int, int]:
        """Give the number and size of a rank's files that keep these connections busy.

        A wave is one file for every connection. The files shrink only if one wave is too much.
        """
        lab = self._lab
        seconds = max(lab.phase_s, connections / _MOST_REQUESTS_PER_S)
        each_bytes = min(expected_rate * seconds, lab.most_bytes) / ranks / connections
        size_bytes = min(max(int(each_bytes), _LEAST_REQUEST_BYTES), self._request_bytes)
        # The first wave also opens the connections, which costs as much as a small request.
        least_waves = (
            _LEAST_SMALL_WAVES if expected_rate and size_bytes < _LEAST_REQUEST_BYTES else 1
        )
        waves = max(min(round(each_bytes / size_bytes), _MOST_FILES // connections), least_waves)
        return waves * connections, size_bytes


def _knee_of(rates: dict[int, float]) -> int:
    """Find the fewest connections whose rate is about as high as the highest."""
    highest = max(rates.values())
    return min(count for count, rate in rates.items() if rate >= _AS_FAST * highest)


def _describe_fall(earlier: list[TrialResult], probe: TrialResult) -> str | None:
    """Say how the rate fell, if the probe is much slower than the earlier ones."""
    for phase in PHASES:
        before, now = mean_rate(earlier, phase), probe.rate(phase)
        if before > FALL_FACTOR * now:
            return f"{phase}s fell from {format_speed(before)} to {format_speed(now)}"
    return None


def _step_up(connections: int) -> int:
    """Give the next point's connections. Many make a probe long, so the steps get smaller."""
    return min(4 * connections, max(2 * connections, 32))
