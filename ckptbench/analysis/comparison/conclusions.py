"""Conclude for each setting, with all others held equal: which store, engine or strategy leads."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.comparison.axes import RUN, Axes, label
from ckptbench.analysis.comparison.contrast import (
    LEAST_LEAD,
    Contrast,
    contrast_with_totals,
    together,
)
from ckptbench.analysis.comparison.identity import Setting, Settings
from ckptbench.analysis.comparison.influence import can_affect
from ckptbench.analysis.comparison.onestream import one_stream_lead
from ckptbench.analysis.figures.bottleneck import limits
from ckptbench.analysis.figures.metrics import METRICS, Metric
from ckptbench.analysis.warnings import warning_kind

CASE = "case"
"""The setting of a conclusion on cases that differ in several settings at once."""

# One of several comparisons may stand out by chance, so alone it needs a larger lead.
_LEAD_IN_ONE_SET = 1.3
# A value that trails by this much under any other settings is no winner.
_TRAILING = 1.15

Repeats = Sequence[CaseRun]


class Part(Struct, kw_only=True):
    """The winner among cases that agree in every other setting."""

    where: Settings
    leader: Setting
    ratio: float | None


class Conclusion(Struct, kw_only=True):
    setting: str
    metric: str
    leader: Setting = None
    """The value that is clearly ahead of all others, and never behind."""
    ratio: float | None = None
    """The runner-up's cost over the winner's."""
    runner_up: Setting = None
    by_total: bool = False
    """The total times decided, since a few slow saves or loads hardly move a median."""
    noise_ratio: float | None = None
    """Set if the cases differ by this much, though the setting cannot affect the metric."""
    where: list[Settings] = []
    """The other settings under which it leads, if it is level under the rest."""
    behind: list[Setting] = []
    """With no winner: the values that are clearly behind the best."""
    parts: list[Part] = []
    """Set if the winner changes with the other settings."""
    per_byte: bool = False
    durable: bool = True
    """Whether the winner's saves are."""
    cold: bool = True
    """Whether its loads are known not to have come from the client's memory."""
    is_client_bound: bool = False
    """Of stores: the client limited some case, so a tie says nothing of the stores."""
    together: list[str] = []
    """The settings that differ at once, and for which `case` stands."""
    not_compared: list[Setting] = []
    """The values of which every case differs from the others in more than this setting."""
    engines: list[str] = []
    """Those that it holds for."""
    one_stream_leader: Setting = None
    """Of stores: the one that is clearly ahead with one request at a time."""
    one_stream_ratio: float | None = None
    """Its rate over the next store's. It is set with no winner too, if one stream was measured."""
    in_flight: int | None = None
    """The most requests that a rank of the ceiling had in flight, if it holds for the ceiling."""


def conclude(groups: Sequence[Repeats], metrics: Sequence[Metric]) -> list[Conclusion]:
    """Each group is the sound runs of one case. The ceiling decides only what no framework can."""
    frameworks, ceilings = split_off_the_ceiling(groups)
    found = _conclude_among(frameworks, metrics)
    settled = {name for each in found for name in (each.setting, *each.together)}
    return found + [c for c in _conclude_among(ceilings, metrics) if c.setting not in settled]


def split_off_the_ceiling(groups: Sequence[Repeats]) -> tuple[list[Repeats], list[Repeats]]:
    ceilings = [group for group in groups if group[0].case.config.engine_spec.is_ceiling]
    return [group for group in groups if not group[0].case.config.engine_spec.is_ceiling], ceilings


def _conclude_among(groups: Sequence[Repeats], metrics: Sequence[Metric]) -> list[Conclusion]:
    if not groups:
        return []
    axes = Axes([group[0] for group in groups])
    found: list[Conclusion] = []
    tangles: dict[tuple[str, ...], None] = {}
    for setting in axes.points[0]:
        if _alike_but_for(axes, [setting]):
            found += _conclude_on([setting], groups, axes, metrics)
        elif tangle := _fewest_differences(axes, setting):
            tangles[tangle] = None
    for tangle in tangles:
        found += _conclude_on(tangle, groups, axes, metrics)
    configs = [group[0].case.config for group in groups]
    for each in found:
        each.engines = list(dict.fromkeys(config.engine for config in configs))
        if each.setting == "target" and all(config.is_a_ceiling for config in configs):
            is_of_loads = METRICS[each.metric].measures == "load"
            each.in_flight = max((c.for_loads if is_of_loads else c).concurrency for c in configs)
        if each.setting == "target":
            phase = METRICS[each.metric].measures or "save"
            cases = (run.case for group in groups for run in group)
            each.is_client_bound = any(phase in dict(limits(case)) for case in cases)
            stores = [point["target"] for point in axes.points]
            each.one_stream_leader, each.one_stream_ratio = one_stream_lead(
                stores, groups, each.metric
            )
    return found


def best_case(groups: Sequence[Repeats], metric: Metric) -> Conclusion | None:
    """Find the case that is ahead of all others, by the same rule. Its index is the winner."""
    axes = Axes([group[0] for group in groups])
    stratum = _Stratum(metric, {}, axes.differences)
    frameworks, ceilings = split_off_the_ceiling(groups)
    contenders = {id(group) for group in frameworks or ceilings}
    stratum.cases = {
        n: [*group]
        for n, group in enumerate(groups)
        if id(group) in contenders and _has(group, metric) and not _is_unfair(group, groups, metric)
    }
    return _Question(CASE, metric, [stratum]).answer() if len(stratum.cases) > 1 else None


def _conclude_on(
    settings: Sequence[str], groups: Sequence[Repeats], axes: Axes, metrics: Sequence[Metric]
) -> Iterator[Conclusion]:
    """Conclude on one setting, or on several that only differ together."""
    values = [_value_of(point, settings) for point in axes.points]
    sets = _alike_but_for(axes, settings)
    compared = {values[index] for _, members in sets for index in members}
    for metric in metrics:
        strata = []
        for where, members in sets:
            stratum = _Stratum(metric, where, lambda _, __: settings)
            for index in members:
                if _has(groups[index], metric) and not _is_unfair(groups[index], groups, metric):
                    stratum.cases.setdefault(values[index], []).extend(groups[index])
            if len(stratum.cases) > 1:
                strata.append(stratum)
        if not strata:
            continue
        is_tangle = len(settings) > 1
        answer = _Question(CASE if is_tangle else settings[0], metric, strata).answer()
        if is_tangle:
            answer.together = list(settings)
        elif settings[0] != RUN:
            answer.not_compared = [v for v in dict.fromkeys(values) if v not in {*compared, None}]
        yield answer


def _has(group: Repeats, metric: Metric) -> bool:
    return all(metric.cost(run.case) is not None for run in group)


def _is_unfair(group: Repeats, groups: Sequence[Repeats], metric: Metric) -> bool:
    """A storage that we write serially must not lose to one that we write in parallel."""
    is_held_back = group[0].case.config.is_held_back and metric.measures != "load"
    return is_held_back and any(each[0].case.config.is_a_ceiling for each in groups)


def _value_of(point: Settings, settings: Sequence[str]) -> Setting:
    if len(settings) == 1:
        return point[settings[0]]
    return label({name: point[name] for name in settings})


def _alike_but_for(axes: Axes, settings: Sequence[str]) -> list[tuple[Settings, list[int]]]:
    """List the largest sets of cases that differ in these settings alone, with what they share."""
    others = [name for name in axes.points[0] if name not in (*settings, RUN)]
    sets: dict[tuple[Setting, ...], list[int]] = {}
    for index in range(len(axes.points)):
        for shared in itertools.product(*(axes.stands_for(index, name) for name in others)):
            sets.setdefault(shared, []).append(index)
    distinct: dict[frozenset[int], tuple[Setting, ...]] = {}
    for shared, members in sets.items():
        if len({_value_of(axes.points[index], settings) for index in members}) > 1:
            distinct.setdefault(frozenset(members), shared)
    return [
        (dict(zip(others, shared, strict=True)), sorted(members))
        for members, shared in distinct.items()
        if not any(members < larger for larger in distinct)
    ]


def _fewest_differences(axes: Axes, setting: str) -> tuple[str, ...]:
    """Find the fewest settings that differ together with this one, itself included."""
    pairs = itertools.combinations(range(len(axes.points)), 2)
    differences = (axes.differences(*pair) for pair in pairs)
    return min((tuple(each) for each in differences if setting in each), key=len, default=())


class _Stratum:
    """The cases that differ in one setting alone, by its value."""

    def __init__(
        self, metric: Metric, where: Settings, differences: Callable[[Any, Any], Sequence[str]]
    ) -> None:
        """`differences` names the settings in which the cases of two values differ."""
        self._metric, self.where, self._differences = metric, where, differences
        self.noise_ratios: list[float] = []
        """The clear differences, found so far, that those settings cannot have caused."""
        self.is_affected = False
        """Whether they could have caused any."""
        self.cases: dict[Setting, list[CaseRun]] = {}
        self._contrasts: dict[tuple[Setting, Setting], Contrast] = {}

    def between(self, one: Setting, other: Setting) -> Contrast:
        if (one, other) not in self._contrasts:
            self._contrasts[one, other] = self._contrast(one, other)
        return self._contrasts[one, other]

    def _contrast(self, one: Setting, other: Setting) -> Contrast:
        own, others = self.cases[one], self.cases[other]
        found = contrast_with_totals(self._metric, own, others)
        if can_affect(self._differences(one, other), self._metric, [*own, *others]):
            self.is_affected |= one != other
            return found
        if found.is_clear():
            self.noise_ratios.append(math.exp(found.gain))
        return found._replace(gain=0.0, above_floor=False, by_total=False)

    def part(self, least: float, tries: int = 1) -> Part:
        first = next(iter(self.cases))
        best, *others = sorted(self.cases, key=lambda value: -self.between(value, first).gain)
        if not all(self.between(best, other).is_clear(least, tries) for other in others):
            return Part(where=self.where, leader=None, ratio=None)
        ratio = math.exp(self.between(best, others[0]).gain)
        return Part(where=self.where, leader=best, ratio=ratio)


class _Question:
    """Which value of one setting is the best in one metric."""

    def __init__(self, setting: str, metric: Metric, strata: list[_Stratum]) -> None:
        self._strata = strata
        self._values = list(dict.fromkeys(value for each in strata for value in each.cases))
        sizes = ({runs[0].case.payload_bytes for runs in each.cases.values()} for each in strata)
        per_byte = metric.per_byte and any(len(each) > 1 for each in sizes)
        self._answer = Conclusion(setting=setting, metric=metric.name, per_byte=per_byte)

    def answer(self) -> Conclusion:
        answer = self._answer
        best = max(self._values, key=self._worst_gain)
        rivals = self._rivals(best, self._strata)
        beaten = [value for value, gain in rivals.items() if gain.is_clear()]
        leads_all = len(beaten) == len(self._values) - 1
        lone = [each.part(_LEAD_IN_ONE_SET, 2 * len(self._strata)) for each in self._strata]
        winners = {part.leader for part in lone if part.ratio}
        if leads_all or winners:
            winner = best if leads_all else next(part.leader for part in lone if part.ratio)
            if self._is_ever_behind(winner):
                answer.parts = [each.part(LEAST_LEAD) for each in self._strata]
            elif len(self._rivals(winner, self._strata)) == len(self._values) - 1:
                self._name(winner)
            else:
                answer.parts = lone
        if answer.ratio is None and not answer.parts:
            answer.behind = beaten
            answer.by_total = any(rivals[value].by_total for value in beaten)
        if not any(each.is_affected for each in self._strata):
            noise = (ratio for each in self._strata for ratio in each.noise_ratios)
            answer.noise_ratio = max(noise, default=None)
        return answer

    def _name(self, winner: Setting) -> None:
        answer, own = self._answer, [each for each in self._strata if winner in each.cases]
        ahead = [
            each
            for each in own
            if all(
                c.gain > math.log(LEAST_LEAD) / 2 and c.above_floor
                for c in self._rivals(winner, [each]).values()
            )
        ] or own
        rivals = self._rivals(winner, ahead)
        answer.leader, answer.runner_up = winner, min(rivals, key=lambda value: rivals[value].gain)
        answer.ratio = math.exp(rivals[answer.runner_up].gain)
        answer.by_total = rivals[answer.runner_up].by_total
        answer.where = [each.where for each in ahead] if len(ahead) < len(own) else []
        cases = [run.case for each in ahead for run in each.cases[winner]]
        answer.durable = all(case.storage.durability != "none" for case in cases)
        answer.cold = not any(warning_kind(w.code).warm for case in cases for w in case.warnings)

    def _rivals(self, value: Setting, strata: Sequence[_Stratum]) -> dict[Setting, Contrast]:
        """Set a value against each other one, over the strata that hold both."""
        pairs = {
            other: [e.between(value, other) for e in strata if {value, other} <= e.cases.keys()]
            for other in self._values
            if other != value
        }
        return {other: together(contrasts) for other, contrasts in pairs.items() if contrasts}

    def _worst_gain(self, value: Setting) -> float:
        return min(each.gain for each in self._rivals(value, self._strata).values())

    def _is_ever_behind(self, value: Setting) -> bool:
        contrasts = (c for each in self._strata for c in self._rivals(value, [each]).values())
        return any(c.above_floor and c.gain < -math.log(_TRAILING) for c in contrasts)
