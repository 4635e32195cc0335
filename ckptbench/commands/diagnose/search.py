"""Search for faster settings by hill climbing, and confirm the winners against the start."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ckptbench.analysis.comparison.identity import frozen
from ckptbench.analysis.schema import Finding, Ratio, Tunables
from ckptbench.commands.diagnose.confirming import RESERVED_ROUNDS, confirming_rounds, is_confirmed
from ckptbench.commands.diagnose.curve import Curve
from ckptbench.commands.diagnose.lab import (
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
from ckptbench.planning.climbing import PHASES, Climb, Gains, Match
from ckptbench.units import MB

# A smaller gain than this is not reported.
_LEAST_GAIN = 1.1
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 6
# An engine this many times slower than plain files may have a large fixed time.
_COSTLY_ENGINE = 1.5


@dataclass
class _Contender:
    """Settings in a comparison, with their payload and their trial of each round."""

    name: str
    settings: Tunables
    size_bytes: float
    trials: list[TrialResult] = field(default_factory=list)


class _Match(Match):
    def __init__(self, contenders: list[_Contender], measure: Callable[[_Contender], None]) -> None:
        """The first contender has the best settings."""
        self._baseline, self._measure = contenders[0], measure
        self._contenders = {frozen(each.settings): each for each in contenders}

    def measure(self, settings: Tunables) -> None:
        self._measure(self._contenders[frozen(settings)])

    def gains(self, rival: Tunables) -> Gains:
        return _gains(self._contenders[frozen(rival)], self._baseline)


class Search(Climb):
    def __init__(
        self, lab: Lab, curve: Curve, sizing: Sizing, ladder: Ladder, start: Tunables
    ) -> None:
        self._lab, self._curve, self._sizing, self._ladder = lab, curve, sizing, ladder
        self._start, self._config = start, lab.experiments.start.config
        super().__init__(start)
        self._rates = {frozen(start): ladder.top[-1].payload_rate}
        self.tried = {frozen(start)}
        self.is_whole = False
        """Whether the search ended by itself, and not for lack of time."""
        self._has_skipped = False

    def climb(self, *, is_engine_bound: bool) -> None:
        """Move the best settings to faster neighbours, until there are none."""
        if "concurrency" in self._start and self._curve.knee() > self._curve.connections:
            self._start_at_the_knee(is_engine_bound=is_engine_bound)
        self.climb_along(list(self._start))

    def confirm(self, findings: dict[str, Finding]) -> None:
        """Measure the winners beside the start in fresh rounds, and enter the gains that hold."""
        winners = [best for best in self.distinct_best() if best != self._start]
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
        self.best = dict.fromkeys(PHASES, at_knee)

    def neighbours(self, setting: str, best: Tunables) -> list[Tunables]:
        return neighbours(setting, best, self._config)

    def has_time_for(self, trials: int) -> bool:
        reserved_trials = RESERVED_ROUNDS * (1 + len(self.distinct_best()))
        has_time = self._lab.has_time_for(trials + reserved_trials)
        self._has_skipped |= not has_time
        return has_time

    def match(self, best: Tunables, rivals: Sequence[Tunables]) -> Match:
        size_bytes = self._common_size([best, *rivals], best)
        contenders = [_Contender("trial", each, size_bytes) for each in (best, *rivals)]
        return _Match(contenders, lambda contender: self._measure(contender, self._rate_of(best)))

    def is_worth_a_trial(self, neighbour: Tunables, best: Tunables) -> bool:
        """Tell whether a neighbour behaves differently, and can be measured in time."""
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
                if gain and winner.settings == self.best[phase]:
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


def _gains(contender: _Contender, baseline: _Contender) -> Gains:
    """Divide a contender's rates by the baseline's. The gains are 0 if either has no trial."""
    ratios = {phase: ratio_of(contender.trials, baseline.trials, phase) for phase in PHASES}
    return {phase: ratio.value if ratio else 0.0 for phase, ratio in ratios.items()}
