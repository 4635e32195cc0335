"""Climb from setting to setting in duels, and confirm the winners against the start."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations

from ckptbench.analysis.comparison.identity import frozen
from ckptbench.analysis.comparison.rounds import in_turn
from ckptbench.analysis.schema import Finding, Tunables
from ckptbench.commands.diagnose.curve import Curve
from ckptbench.commands.diagnose.lab import (
    PHASES,
    Lab,
    OutOfTime,
    Trial,
    TrialFailed,
    mean_rate,
    ratio_of,
)
from ckptbench.commands.diagnose.ladder import Ladder
from ckptbench.commands.diagnose.settings import neighbours, spread_over
from ckptbench.commands.diagnose.sizing import Sizing
from ckptbench.errors import UsageError
from ckptbench.units import MB

# A duel is won by this much in two rounds, or by the second figure in one.
_WINS, _WINS_AT_ONCE, _NO_WORSE = 1.07, 1.5, 0.95
# A gain is reported if it is at least this, with its whole interval above the second figure.
_LEAST_GAIN, _LEAST_LOW = 1.1, 1.03
_RESERVED_ROUNDS, _LEAST_ROUNDS, _MOST_ROUNDS = 2, 3, 6


class Search:
    def __init__(
        self, lab: Lab, curve: Curve, sizing: Sizing, ladder: Ladder, start: Tunables
    ) -> None:
        self._lab, self._curve, self._sizing, self._ladder = lab, curve, sizing, ladder
        self._start, self._config = start, lab.experiments.start.config
        self._best = dict.fromkeys(PHASES, start)
        self._paces = {frozen(start): ladder.top[-1].pace}
        self._duels: set[frozenset[object]] = set()
        self.tried = {frozen(start)}
        self.is_whole = False
        """Whether it ended by itself, and not for lack of time."""
        self._skipped = False

    def climb(self, *, is_engine_bound: bool) -> None:
        curve, experiments = self._curve, self._lab.experiments
        if "concurrency" in self._start and curve.fastest() > curve.connections:
            # The curve has shown where more connections stop helping, so the climb starts there.
            rank_bytes = experiments.full_bytes / experiments.ranks
            leap = self._start | spread_over(curve.fastest(), self._start, self._config, rank_bytes)
            if curve.traffic(leap) == curve.traffic(self._start):
                leap["part_size_bytes"] = self._start["part_size_bytes"]
            gain = curve.pace_at(curve.in_flight(leap)) / curve.pace_at(curve.connections)
            self._paces[frozen(leap)] = self._pace(self._start) * (1 if is_engine_bound else gain)
            self._best = dict.fromkeys(PHASES, leap)
        moved = True
        while moved:
            moved = False
            for field in self._start:
                while sum(self._step(field, holder) for holder in self._holders()):
                    moved = True

    def confirm(self, findings: dict[str, Finding]) -> None:
        """Measure the winners beside the start in fresh rounds, and enter the gains that hold."""
        lab, start = self._lab, self._start
        winners = [each for each in self._holders() if each != start]
        if not winners:
            self.is_whole = not self._skipped
            return
        lab.tell("confirming the best settings in fresh rounds")
        contenders, sizes = [start, *winners], self._sizes(winners, findings)
        names = ["start", *(["best"] if len(winners) == 1 else ["best-save", "best-load"])]
        trials: list[list[Trial]] = [[] for _ in contenders]
        with suppress(OutOfTime):
            for number in range(_MOST_ROUNDS):
                if number >= 2 and not lab.has_time_for(len(contenders), 1.02):
                    break
                for n in in_turn(range(len(contenders)), number):
                    if trial := self._try(names[n], contenders[n], sizes[n], keep=True):
                        trials[n].append(trial)
                if number + 1 >= _LEAST_ROUNDS and self._enter(findings, contenders, trials):
                    break
        is_settled = self._enter(findings, contenders, trials) and all(trials)
        self.is_whole = not self._skipped and (is_settled or len(trials[0]) == _MOST_ROUNDS)

    def _holders(self) -> list[Tunables]:
        return list({frozen(each): each for each in self._best.values()}.values())

    def _pace(self, settings: Tunables) -> float:
        return self._paces.get(frozen(settings), 0)

    def _step(self, field: str, holder: Tunables) -> bool:
        """Set the holder against its neighbours in one field. Returns whether one took over."""
        phases = [phase for phase in PHASES if self._best[phase] == holder]
        rivals = [r for r in neighbours(field, holder, self._config) if self._is_rival(r, holder)]
        reserve = _RESERVED_ROUNDS * (1 + len(self._holders()))
        if not (phases and rivals):
            return False
        if not self._lab.has_time_for(len(rivals) + 1 + reserve):
            self._skipped = True
            return False
        self._duels |= {frozenset(map(frozen, two)) for two in combinations([holder, *rivals], 2)}
        gains = self._duel(holder, rivals, phases)
        before = dict(self._best)
        for phase in phases:
            index = max(gains, key=lambda n: gains[n][phase], default=None)
            if index is not None and gains[index][phase] > _WINS and self._best[phase] == holder:
                # The other phase follows if that costs it nothing, since one search is cheaper.
                for other in phases:
                    best = max(1, *(each[other] for each in gains.values()))
                    if self._best[other] == holder and gains[index][other] >= _NO_WORSE * best:
                        self._best[other] = rivals[index]
        return self._best != before

    def _is_rival(self, rival: Tunables, holder: Tunables) -> bool:
        """Tell whether it is new, makes other requests, and can be measured in time."""
        lab, curve = self._lab, self._curve
        if frozenset(map(frozen, (holder, rival))) in self._duels:
            return False
        try:
            configs = [lab.experiments.own("", s, lab.most_bytes).config for s in (rival, holder)]
        except UsageError:
            return False
        effects = [
            (
                c.client,
                curve.in_flight(s),
                curve.traffic(s),
                [getattr(c, knob.field) for knob in c.engine_spec.knobs],
            )
            for c, s in zip(configs, (rival, holder), strict=True)
        ]
        if effects[0] == effects[1] or "concurrency" not in rival:
            return effects[0] != effects[1]
        sizing = self._sizing
        is_no_larger = sizing.fair_bytes(rival) <= sizing.fair_bytes(holder)
        fits = is_no_larger or sizing.is_affordable(rival, self._pace(holder))
        self._skipped |= not fits
        return fits

    def _duel(
        self, holder: Tunables, rivals: list[Tunables], phases: Sequence[str]
    ) -> dict[int, dict[str, float]]:
        """Give each rival's rate over the holder's. Only a narrow winner gets a second round."""
        size_bytes = self._size([holder, *rivals], holder)
        trials: dict[int, list[Trial]] = {n: [] for n in (-1, *range(len(rivals)))}

        def play(players: Sequence[int]) -> dict[int, dict[str, float]]:
            for n in players:
                settings = holder if n < 0 else rivals[n]
                if trial := self._try("trial", settings, size_bytes, pace=self._pace(holder)):
                    trials[n].append(trial)
            ratios = {n: {p: ratio_of(trials[n], trials[-1], p) for p in PHASES} for n in trials}
            return {
                n: {phase: ratio.value if ratio else 0.0 for phase, ratio in each.items()}
                for n, each in ratios.items()
                if n >= 0
            }

        gains = play(list(trials))
        leads = {n: max(each[phase] for phase in phases) for n, each in gains.items()}
        if max(leads.values()) < _WINS_AT_ONCE and (
            close := [n for n in leads if leads[n] > _WINS]
        ):
            gains = play([*close, -1])
        return gains

    def _size(self, contenders: list[Tunables], holder: Tunables) -> float:
        if "concurrency" not in holder:
            return self._ladder.size_bytes
        return self._sizing.bytes_for(contenders, self._pace(holder))

    def _sizes(self, winners: list[Tunables], findings: dict[str, Finding]) -> list[float]:
        """All get the same data, unless the start is too slow for what is fair to a winner.

        An engine's fixed time would flatter the larger trial, so then they always get the same.
        """
        start, pace = self._start, self._pace(self._start)
        if all(self._sizing.is_affordable(each, pace) for each in winners):
            return [self._size([start, *winners], start)] * (1 + len(winners))
        costs = (each.evidence.engine_cost for each in findings.values())
        if any(cost and cost.value > _WINS_AT_ONCE for cost in costs):
            return [min(pace * self._lab.longest_s, self._lab.most_bytes)] * (1 + len(winners))
        return [self._ladder.size_bytes, *(self._size([each], each) for each in winners)]

    def _try(
        self, name: str, settings: Tunables, size_bytes: float, pace: float = 0, keep: bool = False
    ) -> Trial | None:
        """A setting that fails is out of the contest, and ends nothing else."""
        lab = self._lab
        try:
            plan = lab.experiments.own(name, settings, size_bytes)
            trial = lab.measure(plan, pace=pace or self._pace(self._start), keep=keep)
        except (TrialFailed, UsageError) as error:
            lab.tell(f"one setting is left out: {error}")
            return None
        self.tried.add(frozen(settings))
        self._paces[frozen(settings)] = trial.pace
        return trial

    def _enter(
        self, findings: dict[str, Finding], contenders: list[Tunables], trials: list[list[Trial]]
    ) -> bool:
        """Enter the gains that hold. Returns whether more rounds would change nothing."""
        is_settled = True
        for (phase, finding), other in zip(findings.items(), PHASES[::-1], strict=True):
            best = self._best[phase]
            own, start = trials[contenders.index(best)], trials[0]
            if best == self._start or not (ratio := ratio_of(own, start, phase)):
                continue
            if ratio.value >= _LEAST_GAIN and ratio.low > _LEAST_LOW:
                side_effect = ratio_of(own, start, other)
                finding.settings, finding.gain, finding.confirmed = best, ratio.value, ratio
                finding.mb_s = mean_rate(own, phase) / MB
                finding.other_phase = side_effect.value if side_effect else None
            else:
                finding.settings, finding.gain, finding.confirmed = self._start, 1.0, None
                finding.mb_s = mean_rate(start, phase) / MB
                finding.other_phase = None
                is_settled &= ratio.value < _LEAST_GAIN
        return is_settled
