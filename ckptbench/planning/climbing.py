"""Hill climbing over a storage's settings, for `diagnose` and for the warm-up of `run`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import combinations

PHASES = ("save", "load")
# A neighbour replaces the best settings if it is this many times as fast.
_WINNING_GAIN = 1.07
# A gain this large needs no second round.
_CLEAR_GAIN = 1.5
# Settings cost a phase nothing if they keep this share of its best throughput.
_NO_WORSE = 0.95

Settings = dict[str, str | int | bool]
Gains = dict[str, float]
"""A rival's throughput over that of the best settings, by phase."""


class Match(ABC):
    """The best settings and their rivals, measured with one payload."""

    @abstractmethod
    def measure(self, settings: Settings) -> None:
        """Add a trial."""

    @abstractmethod
    def gains(self, rival: Settings) -> Gains:
        """Compare all trials so far. The gains are 0 if either side has none."""


class Climb(ABC):
    """Changes one setting at a time, and keeps the best settings for saves and for loads."""

    def __init__(self, start: Settings) -> None:
        self.best = dict.fromkeys(PHASES, start)
        self._compared_pairs: set[frozenset[object]] = set()

    @abstractmethod
    def neighbours(self, setting: str, best: Settings) -> list[Settings]:
        """List those that are one step away in this setting."""

    @abstractmethod
    def is_worth_a_trial(self, neighbour: Settings, best: Settings) -> bool: ...

    @abstractmethod
    def has_time_for(self, trials: int) -> bool: ...

    @abstractmethod
    def match(self, best: Settings, rivals: Sequence[Settings]) -> Match: ...

    def climb_along(self, settings: Sequence[str]) -> None:
        """Move the best settings to faster neighbours, until there are none."""
        has_moved = True
        while has_moved:
            has_moved = False
            for setting in settings:
                while self._step(setting):
                    has_moved = True

    def distinct_best(self) -> list[Settings]:
        """List the best settings of each phase, once if both phases share them."""
        save, load = (self.best[phase] for phase in PHASES)
        return [save] if save == load else [save, load]

    def _step(self, setting: str) -> bool:
        has_moved = False
        for best in self.distinct_best():
            has_moved |= self._challenge(best, setting)
        return has_moved

    def _challenge(self, best: Settings, setting: str) -> bool:
        """Compare some settings with their rivals in one of them. Returns whether one took over."""
        phases = [phase for phase in PHASES if self.best[phase] == best]
        nearby = self.neighbours(setting, best)
        new = (each for each in nearby if _pair(best, each) not in self._compared_pairs)
        rivals = [each for each in new if self.is_worth_a_trial(each, best)]
        if not (phases and rivals and self.has_time_for(len(rivals) + 1)):
            return False
        self._compared_pairs |= {_pair(*two) for two in combinations([best, *rivals], 2)}
        successors = _successors(self._compare(best, rivals, phases), phases)
        for phase, index in successors.items():
            self.best[phase] = rivals[index]
        return bool(successors)

    def _compare(
        self, best: Settings, rivals: list[Settings], phases: Sequence[str]
    ) -> list[Gains]:
        """Measure each rival's gains over the best. Only narrow winners get a second round."""
        match = self.match(best, rivals)
        for settings in (best, *rivals):
            match.measure(settings)
        gains = list(map(match.gains, rivals))
        leads = [max(each[phase] for phase in phases) for each in gains]
        ahead = [rival for rival, lead in zip(rivals, leads, strict=True) if lead > _WINNING_GAIN]
        if any(leads[index] < _CLEAR_GAIN for index in _successors(gains, phases).values()):
            for settings in (*ahead, best):
                match.measure(settings)
        return list(map(match.gains, rivals))


def _pair(one: Settings, other: Settings) -> frozenset[object]:
    return frozenset(frozenset(each.items()) for each in (one, other))


def _successors(gains: list[Gains], phases: Sequence[str]) -> dict[str, int]:
    """Choose the rival, by its index, that takes over in each phase. A phase may get none."""
    chosen: dict[str, int] = {}
    by_phase = {phase: [rival[phase] for rival in gains] for phase in phases}
    for phase in phases:
        highest = max(by_phase[phase])
        if phase in chosen or highest <= _WINNING_GAIN:
            continue
        index = chosen[phase] = by_phase[phase].index(highest)
        # The other phase follows if that costs it nothing, since one search is cheaper than two.
        for other in phases:
            if gains[index][other] >= _NO_WORSE * max(1, *by_phase[other]):
                chosen.setdefault(other, index)
    return chosen
