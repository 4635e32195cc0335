"""Conclude for each setting, with all others held equal: which store, engine or strategy leads."""

import itertools
import math
from collections.abc import Sequence

from msgspec import Struct

from ckptbench.analysis.axes import RUN, labels_of, points_of
from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.contrast import LEAST_LEAD, Contrast, contrast, together
from ckptbench.analysis.identity import Setting, Settings, frozen
from ckptbench.analysis.metrics import Metric

CASE = "case"
"""The setting of a conclusion on cases that differ in several settings at once."""

# One of several comparisons may stand out by chance, so alone it needs a larger lead.
_LONE_LEAD, _DOUBT = 1.3, 1.15

Repeats = Sequence[CaseRun]


class Part(Struct, kw_only=True):
    """The leader among cases that agree in every other setting."""

    where: Settings
    leader: Setting
    ratio: float | None


class Conclusion(Struct, kw_only=True):
    setting: str
    metric: str
    leader: Setting = None
    """The value that is clearly ahead of all others, and never behind."""
    ratio: float | None = None
    """The runner-up's cost over the leader's."""
    runner_up: Setting = None
    where: list[Settings] = []
    """The other settings under which it leads, if it is level under the rest."""
    behind: list[Setting] = []
    """With no leader: the values that are clearly behind the best."""
    parts: list[Part] = []
    """Set if the leader changes with the other settings."""
    per_byte: bool = False
    durable: bool = True
    """Whether the leader's saves are."""


def conclude(groups: Sequence[Repeats], metrics: Sequence[Metric]) -> list[Conclusion]:
    """Each group is the sound runs of one case."""
    firsts = [group[0] for group in groups]
    points = points_of(firsts)
    found = _for_each_setting(groups, points, metrics)
    if found or len(groups) < 2:
        return found
    return _for_each_setting(groups, [{CASE: text} for text in labels_of(firsts)], metrics)


def _for_each_setting(
    groups: Sequence[Repeats], points: Sequence[Settings], metrics: Sequence[Metric]
) -> list[Conclusion]:
    found = []
    for setting, metric in itertools.product(points[0] if points else (), metrics):
        strata: dict[object, _Stratum] = {}
        for group, point in zip(groups, points, strict=True):
            if all(metric.cost(run.case) is not None for run in group):
                for where in _strata_of(point, setting, points):
                    stratum = strata.setdefault(frozen(where), _Stratum(metric, where))
                    stratum.cases.setdefault(point[setting], []).extend(group)
        if comparable := [each for each in strata.values() if len(each.cases) > 1]:
            found.append(_Question(setting, metric, comparable).answer())
    return found


def _strata_of(point: Settings, setting: str, points: Sequence[Settings]) -> list[Settings]:
    """List the other settings of a case. A folder has no client, so it meets every client."""
    where = {name: value for name, value in point.items() if name not in (setting, RUN)}
    if where.get("client", "") is not None:
        return [where]
    clients = dict.fromkeys(each["client"] for each in points if each["client"])
    return [where | {"client": client} for client in clients]


class _Stratum:
    """The cases that differ in one setting alone, by its value."""

    def __init__(self, metric: Metric, where: Settings) -> None:
        self._metric, self.where = metric, where
        self.cases: dict[Setting, list[CaseRun]] = {}
        self._contrasts: dict[tuple[Setting, Setting], Contrast] = {}

    def between(self, one: Setting, other: Setting) -> Contrast:
        if (one, other) not in self._contrasts:
            self._contrasts[one, other] = contrast(self._metric, self.cases[one], self.cases[other])
        return self._contrasts[one, other]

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
        lone = [each.part(_LONE_LEAD, 2 * len(self._strata)) for each in self._strata]
        leaders = {part.leader for part in lone if part.ratio}
        if leads_all or leaders:
            leader = best if leads_all else next(part.leader for part in lone if part.ratio)
            if self._is_ever_behind(leader):
                answer.parts = [each.part(LEAST_LEAD) for each in self._strata]
            elif len(self._rivals(leader, self._strata)) == len(self._values) - 1:
                self._name(leader)
            else:
                answer.parts = lone
        if answer.ratio is None and not answer.parts:
            answer.behind = beaten
        return answer

    def _name(self, leader: Setting) -> None:
        answer, own = self._answer, [each for each in self._strata if leader in each.cases]
        ahead = [
            each
            for each in own
            if all(
                c.gain > math.log(LEAST_LEAD) / 2 and c.above_floor
                for c in self._rivals(leader, [each]).values()
            )
        ] or own
        rivals = self._rivals(leader, ahead)
        answer.leader, answer.runner_up = leader, min(rivals, key=lambda value: rivals[value].gain)
        answer.ratio = math.exp(rivals[answer.runner_up].gain)
        answer.where = [each.where for each in ahead] if len(ahead) < len(own) else []
        answer.durable = all(e.cases[leader][0].case.storage.durability != "none" for e in ahead)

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
        return any(c.above_floor and c.gain < -math.log(_DOUBT) for c in contrasts)
