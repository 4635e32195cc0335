"""Search for faster settings by hill climbing, and confirm the winners against the start."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations

from ckptbench.analysis.comparison.identity import frozen
from ckptbench.analysis.schema import Finding, Ratio, Tunables
from ckptbench.commands.diagnose.confirming import RESERVED_ROUNDS, confirming_rounds, is_confirmed
from ckptbench.commands.diagnose.curve import Curve
from ckptbench.commands.diagnose.lab import (
    PHASES,
    Lab,
    OutOfTime,
    TrialFailed,
    TrialResult,
    mean_rate,
    ratio_of,
)
from ckptbench.commands.diagnose.ladder import Ladder
from ckptbench.commands.diagnose.offers import engine_options
from ckptbench.commands.diagnose.settings import neighbours, spread_over
from ckptbench.commands.diagnose.sizing import Sizing
from ckptbench.errors import UsageError
from ckptbench.units import MB

# A neighbour replaces the best settings if it is this many times as fast.
_WINNING_GAIN = 1.07
# A gain this large needs no second round.
_CLEAR_GAIN = 1.5
# Settings cost a phase nothing if they keep this share of its best rate.
_NO_WORSE = 0.95
# A smaller gain than this is not reported.
_LEAST_GAIN = 1.1
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 6
# An engine this many times slower than plain files may have a large fixed time.
_COSTLY_ENGINE = 1.5

_Gains = dict[str, float]
"""A rival's rate over the best, by phase."""


@dataclass
class _Contender:
    """Settings in a comparison, with their payload and their trial of each round."""

    name: str
    settings: Tunables
    size_bytes: float
    trials: list[TrialResult] = field(default_factory=list)


class Search:
    """Changes one setting at a time, and keeps the best settings for saves and for loads.

    The rivals of the best settings are the neighbours that are worth a trial.
    """

    def __init__(
        self, lab: Lab, curve: Curve, sizing: Sizing, ladder: Ladder, start: Tunables
    ) -> None:
        self._lab, self._curve, self._sizing, self._ladder = lab, curve, sizing, ladder
        self._start, self._config = start, lab.experiments.start.config
        self._best = dict.fromkeys(PHASES, start)
        """The best settings of each phase."""
        self._rates = {frozen(start): ladder.top[-1].payload_rate}
        self._compared_pairs: set[frozenset[object]] = set()
        self.tried = {frozen(start)}
        self.is_whole = False
        """Whether the search ended by itself, and not for lack of time."""
        self._has_skipped = False

    def climb(self, *, is_engine_bound: bool) -> None:
        """Move the best settings to faster neighbours, until there are none."""
        if "concurrency" in self._start and self._curve.knee() > self._curve.connections:
            self._start_at_the_knee(is_engine_bound=is_engine_bound)
        has_moved = True
        while has_moved:
            has_moved = False
            for setting in self._start:
                while self._step(setting):
                    has_moved = True

    def confirm(self, findings: dict[str, Finding]) -> None:
        """Measure the winners beside the start in fresh rounds, and enter the gains that hold."""
        winners = [best for best in self._best_settings() if best != self._start]
        if not winners:
            self.is_whole = not self._has_skipped
            return
        self._lab.tell("confirming the best settings in fresh rounds")
        names = ["start", "best"] if len(winners) == 1 else ["start", "best-save", "best-load"]
        sizes = self._confirming_sizes(winners, findings)
        contenders = list(map(_Contender, names, [self._start, *winners], sizes))
        with suppress(OutOfTime):
            self._measure_confirming_rounds(contenders)
        self._enter_gains(findings, contenders)
        is_settled = self._is_settled(contenders) and all(each.trials for each in contenders)
        has_all_rounds = len(contenders[0].trials) == _MOST_ROUNDS
        self.is_whole = not self._has_skipped and (is_settled or has_all_rounds)

    def _best_settings(self) -> list[Tunables]:
        """List the best settings of each phase, once if both phases share them."""
        save, load = (self._best[phase] for phase in PHASES)
        return [save] if save == load else [save, load]

    def _rate_of(self, settings: Tunables) -> float:
        """Give the last known rate of some settings, or 0."""
        return self._rates.get(frozen(settings), 0)

    def _start_at_the_knee(self, *, is_engine_bound: bool) -> None:
        """Begin the climb where the curve has shown that more connections stop helping."""
        curve, start, experiments = self._curve, self._start, self._lab.experiments
        rank_bytes = experiments.full_bytes / experiments.ranks
        at_knee = start | spread_over(curve.knee(), start, self._config, rank_bytes)
        if curve.traffic(at_knee) == curve.traffic(start):
            at_knee["part_size_bytes"] = start["part_size_bytes"]
        rate = self._rate_of(start)
        if not is_engine_bound:
            rate *= curve.rate_at(curve.in_flight(at_knee)) / curve.rate_at(curve.connections)
        self._rates[frozen(at_knee)] = rate
        self._best = dict.fromkeys(PHASES, at_knee)

    def _step(self, setting: str) -> bool:
        """Compare the best settings with their rivals in one field. Returns whether they moved."""
        has_moved = False
        for best in self._best_settings():
            has_moved |= self._challenge(best, setting)
        return has_moved

    def _challenge(self, best: Tunables, setting: str) -> bool:
        """Compare some settings with their rivals in one of them. Returns whether one took over."""
        phases = [phase for phase in PHASES if self._best[phase] == best]
        nearby = neighbours(setting, best, self._config)
        rivals = [each for each in nearby if self._is_rival(each, best)]
        if not (phases and rivals):
            return False
        reserved_trials = RESERVED_ROUNDS * (1 + len(self._best_settings()))
        if not self._lab.has_time_for(len(rivals) + 1 + reserved_trials):
            self._has_skipped = True
            return False
        self._compared_pairs |= {_pair(*two) for two in combinations([best, *rivals], 2)}
        gains = self._compare(best, rivals, phases)
        successors = _successors(gains, phases)
        for phase, index in successors.items():
            self._best[phase] = rivals[index]
        return bool(successors)

    def _is_rival(self, neighbour: Tunables, best: Tunables) -> bool:
        """Tell whether a neighbour is new, behaves differently, and can be measured in time."""
        if _pair(best, neighbour) in self._compared_pairs:
            return False
        try:
            if self._behaviour(neighbour) == self._behaviour(best):
                return False
        except UsageError:
            return False
        sizing = self._sizing
        if "concurrency" not in neighbour:
            return True
        if sizing.fair_bytes(neighbour) <= sizing.fair_bytes(best):
            return True
        if sizing.is_affordable(neighbour, self._rate_of(best)):
            return True
        self._has_skipped = True
        return False

    def _behaviour(self, settings: Tunables) -> tuple[object, ...]:
        """Sum up what some settings do to the I/O. Raises `UsageError` if they cannot run."""
        config = self._lab.experiments.own("", settings, self._lab.most_bytes).config
        own = [getattr(config, name) for name in engine_options(config)]
        return config.client, self._curve.in_flight(settings), self._curve.traffic(settings), own

    def _compare(
        self, best: Tunables, rivals: list[Tunables], phases: Sequence[str]
    ) -> list[_Gains]:
        """Measure each rival's gains over the best. Only narrow winners get a second round."""
        size_bytes = self._common_size([best, *rivals], best)
        baseline = _Contender("trial", best, size_bytes)
        others = [_Contender("trial", rival, size_bytes) for rival in rivals]
        for contender in (baseline, *others):
            self._measure(contender, self._rate_of(best))
        leads = [max(_gains(other, baseline)[phase] for phase in phases) for other in others]
        ahead = [other for other, lead in zip(others, leads, strict=True) if lead > _WINNING_GAIN]
        if ahead and max(leads) < _CLEAR_GAIN:
            for contender in (*ahead, baseline):
                self._measure(contender, self._rate_of(best))
        return [_gains(other, baseline) for other in others]

    def _common_size(self, compared: list[Tunables], best: Tunables) -> float:
        """Size one payload for all of the compared settings, at the best rate."""
        if "concurrency" not in best:
            return self._ladder.size_bytes
        return self._sizing.bytes_for(compared, self._rate_of(best))

    def _confirming_sizes(
        self, winners: list[Tunables], findings: dict[str, Finding]
    ) -> list[float]:
        """Size the payloads of the start and of each winner.

        All get the same, unless the start is too slow for a payload that is fair to a winner.
        An engine's fixed time would flatter the larger trial, so then they get the same anyway.
        """
        start, start_rate, count = self._start, self._rate_of(self._start), 1 + len(winners)
        if all(self._sizing.is_affordable(winner, start_rate) for winner in winners):
            return [self._common_size([start, *winners], start)] * count
        costs = (finding.evidence.engine_cost for finding in findings.values())
        if any(cost and cost.value > _COSTLY_ENGINE for cost in costs):
            return [min(start_rate * self._lab.longest_s, self._lab.most_bytes)] * count
        own_sizes = [self._common_size([winner], winner) for winner in winners]
        return [self._ladder.size_bytes, *own_sizes]

    def _measure_confirming_rounds(self, contenders: list[_Contender]) -> None:
        for index, order in enumerate(confirming_rounds(self._lab, contenders, _MOST_ROUNDS)):
            for contender in order:
                self._measure(contender, keep=True)
            if index + 1 >= _LEAST_ROUNDS and self._is_settled(contenders):
                break

    def _measure(
        self, contender: _Contender, expected_rate: float = 0, *, keep: bool = False
    ) -> None:
        """Add a trial to a contender. If it fails, the search goes on without it."""
        lab, settings = self._lab, contender.settings
        expected_rate = expected_rate or self._rate_of(self._start)
        try:
            plan = lab.experiments.own(contender.name, settings, contender.size_bytes)
            trial = lab.measure(plan, expected_rate=expected_rate, keep=keep)
        except (TrialFailed, UsageError) as error:
            lab.tell(f"one setting is left out: {error}")
            return
        self.tried.add(frozen(settings))
        self._rates[frozen(settings)] = trial.payload_rate
        contender.trials.append(trial)

    def _winners(self, contenders: list[_Contender]) -> Iterator[tuple[str, _Contender, Ratio]]:
        """Yield each phase that has a measured winner, with that and its gain over the start."""
        start, *winners = contenders
        for phase in PHASES:
            for winner in winners:
                gain = ratio_of(winner.trials, start.trials, phase)
                if gain and winner.settings == self._best[phase]:
                    yield phase, winner, gain

    def _is_settled(self, contenders: list[_Contender]) -> bool:
        """Tell whether each gain is either confirmed, or too small to be worth more rounds."""
        gains = [gain for _, _, gain in self._winners(contenders)]
        return all(is_confirmed(gain, _LEAST_GAIN) or gain.value < _LEAST_GAIN for gain in gains)

    def _enter_gains(self, findings: dict[str, Finding], contenders: list[_Contender]) -> None:
        """Write the confirmed gains into the findings, and elsewhere the start's fresh rate."""
        start = contenders[0]
        for phase, winner, gain in self._winners(contenders):
            finding = findings[phase]
            if is_confirmed(gain, _LEAST_GAIN):
                other_phase = "load" if phase == "save" else "save"
                finding.settings, finding.gain, finding.confirmed = (
                    winner.settings,
                    gain.value,
                    gain,
                )
                finding.mb_s = mean_rate(winner.trials, phase) / MB
                finding.other_phase = _gains(winner, start)[other_phase]
            else:
                finding.mb_s = mean_rate(start.trials, phase) / MB


def _pair(one: Tunables, other: Tunables) -> frozenset[object]:
    return frozenset((frozen(one), frozen(other)))


def _gains(contender: _Contender, baseline: _Contender) -> _Gains:
    """Divide a contender's rates by the baseline's. The gains are 0 if either has no trial."""
    ratios = {phase: ratio_of(contender.trials, baseline.trials, phase) for phase in PHASES}
    return {phase: ratio.value if ratio else 0.0 for phase, ratio in ratios.items()}


def _successors(gains: list[_Gains], phases: Sequence[str]) -> dict[str, int]:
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
