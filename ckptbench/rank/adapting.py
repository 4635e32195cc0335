"""A rank's part in the search for the concurrency that fills the link to a bucket.

All ranks make each trial together and get the same times, so they all decide alike.
"""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import msgspec

from ckptbench.launch.assignment import Assignment, Choice, SearchOrder
from ckptbench.launch.link import Link
from ckptbench.planning import adapting
from ckptbench.planning.climbing import PHASES, Climb, Gains, Match, Settings
from ckptbench.rank.engines.group import RankGroup
from ckptbench.transfer.extents import cut_into_parts, largest_part_bytes
from ckptbench.transfer.store import OpenStore, open_store
from ckptbench.units import KIB, MIB

_TRIAL_S, _MOST_SEARCH_S, _MOST_SIZING_TRIALS = 0.4, 60.0, 3
_FIRST_BYTES, _MOST_BYTES = 128 * KIB, 32 * MIB
"""A trial's requests begin so small, and grow while the trial is short."""
_LEAST_GROWTH, _MOST_GROWTH, _MOST_WAVES = 4, 16, 32
_GAIN_IN_DOUBT = 1.2
"""Such a gain gets a second round."""


def main(link: Link, payload: bytes) -> None:
    order = msgspec.json.decode(payload, type=SearchOrder)
    assignment = order.assignment.rewritten(link.secrets.reveal)
    with link.starting("meeting the other ranks"):
        group = RankGroup.join(link.listen_fd)
    settings = replace(assignment.config, concurrency=order.most_connections)
    with link.working("choosing its concurrency"):
        store = open_store(assignment.location, settings, link.meter)
    choice = _Search(_Trials(link, group, store, assignment)).choose()
    if link.seat.rank == 0:
        link.report(choice)
    link.beat_once()
    group.leave()


class _Trials:
    """A trial sends a sample of the requests of a real save, cut down to take a short time."""

    def __init__(self, link: Link, group: RankGroup, store: OpenStore, case: Assignment) -> None:
        self._link, self._group, self._store, self.config = link, group, store, case.config
        work = case.work
        self._sizes = [file.payload_bytes for file in work.written_by(link.seat.rank)]
        of_ranks = ([f.payload_bytes for f in work.written_by(n)] for n in work.heaviest_ranks())
        self._heaviest = max(of_ranks, key=sum)
        most_bytes = min(_MOST_BYTES, max([1, *self._sizes]))
        self._data = memoryview(random.randbytes(most_bytes))
        self._sink = memoryview(bytearray(most_bytes))
        self._connected = 0
        self.largest_file_bytes = max([0, *self._heaviest])
        self.most_connections = store.workers.count
        self.count, self.spent_s = 0, 0.0

    def part_bytes(self, connections: int, phase: str) -> int:
        return adapting.part_bytes_for(self.config, sum(self._heaviest), connections, phase)

    def in_flight(self, connections: int, phase: str) -> int:
        return min(connections, len(self._requests(self._heaviest, connections, phase)))

    def most_requests(self, connections: int, phase: str) -> int:
        """Count the requests of the rank that makes the most. All ranks call this together."""
        return int(self._of_all(len(self._requests(self._sizes, connections, phase)), max))

    def rates(self, connections: int, request_bytes: int, waves: int) -> tuple[Gains, float]:
        """Give each phase's throughput, and the time of the slower phase."""
        self.count += 1
        backend, rank = self._store.backend, self._link.seat.rank
        parts = self._requests(self._sizes, connections, "save")
        stride = max(len(parts) / (waves * connections), 1)
        sample = [parts[int(n * stride)] for n in range(min(len(parts), waves * connections))]
        most_bytes = min(
            request_bytes, _MOST_BYTES, adapting.MOST_TRIAL_BYTES // max(len(sample), 1)
        )
        files = {
            f".trial-{self.count}/{rank}/{number}": min(size_bytes, most_bytes)
            for number, size_bytes in enumerate(sample)
        }
        puts = [partial(backend.put, key, self._data[:size]) for key, size in files.items()]
        # A load can cut a part into smaller ranges, where a save has too few parts.
        ranges, whole = (max(self.in_flight(connections, phase), 1) for phase in ("load", "save"))
        steps = {key: math.ceil(size / math.ceil(ranges / whole)) for key, size in files.items()}
        gets = [
            partial(backend.get, key, offset, self._sink[:length])
            for key, size in files.items()
            for offset, length in cut_into_parts(size, steps[key], steps[key])
        ]
        self._connect(connections)
        times_s = [self._timed(tasks, connections) for tasks in (puts, gets)]
        with self._link.working("deleting a trial's files"):
            self._store.workers.run(self._deletes(list(files)), connections)
        moved_bytes = self._of_all(sum(files.values()), sum)
        return {p: moved_bytes / s for p, s in zip(PHASES, times_s, strict=True)}, max(times_s)

    def _requests(self, sizes: Sequence[int], connections: int, phase: str) -> list[int]:
        step = self.part_bytes(connections, phase)
        parts = (cut_into_parts(size, step, largest_part_bytes(step)) for size in sizes)
        return sorted((length for each in parts for _, length in each), reverse=True)

    def _deletes(self, keys: list[str]) -> list[Callable[[], None]]:
        backend, batch = self._store.backend, self._store.backend.delete_batch
        return [partial(backend.delete, keys[n : n + batch]) for n in range(0, len(keys), batch)]

    def _connect(self, connections: int) -> None:
        with self._link.working("connecting"):
            self._store.workers.run([self._store.backend.connect] * (connections - self._connected))
            self._connected = max(connections, self._connected)

    def _timed(self, tasks: Sequence[Callable[[], None]], connections: int) -> float:
        self._group.barrier()
        start_s = time.monotonic()
        with self._link.working("trying a concurrency"):
            self._store.workers.run(tasks, connections)
        longest_s = max(self._of_all(time.monotonic() - start_s, max), 1e-6)
        self.spent_s += longest_s
        return longest_s

    def _of_all(self, own: float, combine: Callable[[list[float]], float]) -> float:
        values = self._group.gather(float(own), float)
        return self._group.from_first(float(combine(values or [0.0])), float)


class _Search(Climb):
    def __init__(self, trials: _Trials) -> None:
        self._start = min(trials.config.concurrency, trials.most_connections)
        super().__init__({"concurrency": self._start})
        self._trials = trials
        self._request_bytes, self._waves = _FIRST_BYTES, 1

    def choose(self) -> Choice:
        self._size_the_trials()
        self.climb_along(["concurrency"])
        save, load = (int(self.best[phase]["concurrency"]) for phase in PHASES)
        part_bytes = self._trials.part_bytes
        if self._trials.config.device == "cuda":  # Both phases share one pool of pinned buffers.
            count = max(save, load)
            return Choice(count, part_bytes(count, "save"), count, part_bytes(count, "save"))
        return Choice(*self._settings(save, "save"), *self._settings(load, "load"))

    def _settings(self, connections: int, phase: str) -> tuple[int, int]:
        """Give the concurrency and the part size, with no more connections than requests.

        Requests take the connections in turn, so each save would otherwise meet some cold ones.
        """
        needed = max(self._trials.most_requests(connections, phase), self._start)
        return min(connections, needed), self._trials.part_bytes(connections, phase)

    def neighbours(self, setting: str, best: Settings) -> list[Settings]:
        """It goes on in one direction. Downwards, the steps are long, as the gains are small."""
        now = int(best[setting])
        more = [2 * now] * (self._start <= now <= self._trials.most_connections // 2)
        fewer = max(now // 4, adapting.FEWEST_CONNECTIONS)
        return [{setting: count} for count in (*more, *[fewer] * (fewer < now <= self._start))]

    def is_worth_a_trial(self, neighbour: Settings, best: Settings) -> bool:
        one, other = (int(each["concurrency"]) for each in (neighbour, best))
        trials = self._trials
        fits = one * trials.part_bytes(one, "save") <= adapting.most_bytes_in_flight(trials.config)
        return fits and trials.in_flight(one, "load") != trials.in_flight(other, "load")

    def has_time_for(self, trials: int) -> bool:
        is_within_bounds = self._trials.count + 2 * trials <= adapting.MOST_TRIALS
        return is_within_bounds and self._trials.spent_s < _MOST_SEARCH_S

    def match(self, best: Settings, rivals: Sequence[Settings]) -> Match:
        return _Match(best, self._rates)

    def _rates(self, connections: int) -> Gains:
        """Fewer connections than at the start get about the same bytes, in more waves."""
        waves = self._waves * max(self._start // connections, 1)
        return self._trials.rates(connections, self._request_bytes, waves)[0]

    def _size_the_trials(self) -> None:
        """Grow the requests towards their real size, and then their number.

        They also grow while that hardly lengthens a trial, which then only measures latency.
        """
        most_bytes = min(self._trials.part_bytes(self._start, "save"), _MOST_BYTES)
        earlier_s = math.inf
        for _ in range(_MOST_SIZING_TRIALS):
            _, seconds = self._trials.rates(self._start, self._request_bytes, self._waves)
            room = min(most_bytes, self._trials.largest_file_bytes) / self._request_bytes
            growth = min(_TRIAL_S / seconds, _MOST_GROWTH)
            if room > 1 and seconds < 2 * earlier_s:
                growth = max(growth, min(_LEAST_GROWTH, room))
            if growth < 1.5:
                return
            of_size = max(min(growth, room), 1)
            self._request_bytes = math.ceil(self._request_bytes * of_size)
            self._waves = min(round(self._waves * growth / of_size), _MOST_WAVES)
            earlier_s = seconds


class _Match(Match):
    def __init__(self, best: Settings, rates: Callable[[int], Gains]) -> None:
        self._best, self._rates = best["concurrency"], rates
        self._trials: dict[object, list[Gains]] = defaultdict(list)

    def measure(self, settings: Settings) -> None:
        self._trials[settings["concurrency"]].append(self._rates(int(settings["concurrency"])))

    def gains(self, rival: Settings) -> Gains:
        """The worst round counts, so that noise seldom moves the choice."""
        rounds = list(
            zip(self._trials[rival["concurrency"]], self._trials[self._best], strict=False)
        )
        # One stalled request can make any rival look fast, and too few connections cost much.
        is_unsure = len(rounds) == 1 and int(rival["concurrency"]) < int(self._best)
        most = _GAIN_IN_DOUBT if is_unsure else math.inf
        return {p: min(most, *(own[p] / best[p] for own, best in rounds)) for p in PHASES}
