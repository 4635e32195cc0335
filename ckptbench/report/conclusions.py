"""Conclusions in sentences. `compare`, the end of a sweep and the HTML report share these."""

from collections.abc import Iterator, Sequence

from ckptbench.analysis.axes import RUN, label, word
from ckptbench.analysis.caveats import caveat_line
from ckptbench.analysis.compare import Comparison
from ckptbench.analysis.conclusions import CASE, Conclusion
from ckptbench.analysis.identity import Setting, Settings, varying
from ckptbench.analysis.metrics import METRICS
from ckptbench.report.document import Block, Heading, Line
from ckptbench.report.figures import setting_name, times
from ckptbench.units import listed

_NOUNS = {"target": "store", "ranks": "number of ranks"}
_FIRST = ("save_s", "load_s")
_MOST_PARTS = 4


def opening(comparison: Comparison) -> Iterator[Block]:
    """Yield what a page says first: a sentence for each setting, and then what qualifies them."""
    first, *others = sentences(comparison.conclusions) or ["These cases share no figure."]
    yield Heading(first)
    yield from map(Line, others)
    if comparison.caveats:
        yield Line(caveat_line(comparison.caveats), "wary")
    for name, fault in comparison.left_out.items():
        yield Line(f"Left out: {name}: {fault}", "wary")


def sentences(conclusions: Sequence[Conclusion]) -> list[str]:
    """Write one for each setting. Those with a leader come first."""
    by_setting: dict[str, list[Conclusion]] = {}
    for each in sorted(conclusions, key=lambda each: each.metric not in _FIRST):
        by_setting.setdefault(each.setting, []).append(each)
    order = list(dict.fromkeys(each.setting for each in conclusions))
    order.sort(key=lambda name: not any(c.ratio or c.parts or c.behind for c in by_setting[name]))
    return [_sentence(name, by_setting[name]) for name in order]


def _sentence(setting: str, conclusions: list[Conclusion]) -> str:
    noun = _NOUNS.get(setting, setting_name(setting))
    saves = next((each for each in conclusions if each.metric == "save_s"), None)
    told = [each for each in conclusions if not _only_repeats(each, saves)]
    claims: dict[Setting, list[Conclusion]] = {}
    for each in (each for each in told if each.ratio):
        claims.setdefault(each.leader, []).append(each)
    clauses = [_lead(setting, won) for won in claims.values()]
    clauses += _changing(setting, [each for each in told if each.parts])
    clauses += _trailing(setting, [each for each in told if each.behind])
    level = [each for each in told if not (each.ratio or each.parts or each.behind)]
    if level and (not clauses or any(each.metric in _FIRST for each in level)):
        clauses.append(f"no clear difference in {_nouns(level, 'or')}")
    endings = {
        ", byte for byte": any(each.per_byte and (each.ratio or each.parts) for each in told),
        ". They differ in several settings at once": setting == CASE,
        ". No setting differs, so a lead is noise or a change in the storage": setting == RUN,
    }
    ending = "".join(text for text, applies in endings.items() if applies)
    return f"{noun.capitalize()}: {'; '.join(clauses)}{ending}."


def _only_repeats(each: Conclusion, saves: Conclusion | None) -> bool:
    """Under `sync` the stall is the save, so its lead would say the same again."""
    if each.metric in _FIRST or not saves or each.setting == "strategy" or not each.ratio:
        return False
    return each.leader == saves.leader and 0.8 < each.ratio / (saves.ratio or 1) < 1.25


def _lead(setting: str, won: list[Conclusion]) -> str:
    claims: list[str] = []
    rival = None
    for each in won:
        ahead = f" ahead of {_name(setting, each.runner_up)}" * (
            not claims or each.runner_up != rival
        )
        where = f" with {_places(each.where)}" if each.where else ""
        praise = METRICS[each.metric].praise or f"has the best {each.metric}"
        claims.append(f"{praise}{where} ({times(each.ratio or 1)}{ahead})")
        rival = each.runner_up
    volatile = ", but its saves are not durable" * (not all(each.durable for each in won))
    return f"{_name(setting, won[0].leader)} {' and '.join(claims)}{volatile}"


def _changing(setting: str, conclusions: list[Conclusion]) -> Iterator[str]:
    for each in conclusions:
        parts = [
            f"{_name(setting, part.leader)} with {label(part.where)} ({times(part.ratio)})"
            for part in each.parts
            if part.ratio
        ]
        praise = METRICS[each.metric].praise or f"has the best {each.metric}"
        yield f"which one {praise} depends on the rest: {listed(parts, _MOST_PARTS, ' and ')}"


def _trailing(setting: str, conclusions: list[Conclusion]) -> Iterator[str]:
    groups: dict[tuple[Setting, ...], list[Conclusion]] = {}
    for each in conclusions:
        groups.setdefault(tuple(each.behind), []).append(each)
    for values, alike in groups.items():
        names = listed([_name(setting, value) for value in values])
        verb = "is" if len(values) == 1 else "are"
        yield f"{names} {verb} clearly behind in {_nouns(alike, 'and')}, and the others are level"


def _places(points: list[Settings]) -> str:
    """Name what some points have in common, or else each of them."""
    shared = {name: value for name, value in points[0].items() if name not in varying(points)}
    return label(shared) or listed([label(point) for point in points], _MOST_PARTS, " or ")


def _name(setting: str, value: Setting) -> str:
    return str(value) if setting == CASE else word(setting, value)


def _nouns(conclusions: list[Conclusion], joiner: str) -> str:
    *others, last = (METRICS[each.metric].noun for each in conclusions)
    return f"{', '.join(others)} {joiner} {last}" if others else last
