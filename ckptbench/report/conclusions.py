"""Conclusions in sentences. `compare`, the end of a sweep and the HTML report share these."""

from collections.abc import Iterator, Sequence

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.comparison.axes import RUN, label, word
from ckptbench.analysis.comparison.compare import Comparison
from ckptbench.analysis.comparison.conclusions import CASE, Conclusion
from ckptbench.analysis.comparison.identity import Setting, Settings, varying
from ckptbench.analysis.figures.metrics import METRICS
from ckptbench.report.document import Block, Heading, Line
from ckptbench.report.figures import setting_name, times
from ckptbench.report.phrases import answer, conditions
from ckptbench.report.system import tested
from ckptbench.report.yardsticks import of_the_ceiling, reversal, what_it_holds_for
from ckptbench.specs.engines import engine_title
from ckptbench.units import listed

_NOUNS = {"target": "store", "ranks": "number of ranks"}
_FIRST = ("save_s", "load_s")
_MOST_PARTS = 4


def opening(comparison: Comparison, runs: Sequence[CaseRun]) -> Iterator[Block]:
    """Yield what a page says first: a sentence for each setting, and then what qualifies them."""
    first, *others = _answers(comparison, runs) or ["These cases have no metric in common."]
    yield Heading(first)
    yield from map(Line, others)
    if any(each.by_total for each in comparison.conclusions):
        yield Line("A few slow saves or loads decided this by total time. The medians hide them.")
    yield from tested(runs)
    yield from conditions(comparison.caveats, [run for run in runs if not run.fault])
    for name, fault in comparison.left_out.items():
        yield Line(f"Left out: {name}: {fault}", "wary")


def _answers(comparison: Comparison, runs: Sequence[CaseRun]) -> list[str]:
    found = comparison.conclusions
    answers, shares = sentences(found), list(of_the_ceiling(comparison.ceiling_shares))
    if both_winners := reversal(found):
        answers.insert(0, both_winners)
    elif scope := what_it_holds_for(found):
        of_stores = next(n for n, text in enumerate(answers) if text.startswith("Store"))
        answers.insert(of_stores + 1, scope)
    sound = [run.case for run in runs if not run.fault]
    frameworks = [case for case in sound if not case.config.engine_spec.is_ceiling]
    if len(frameworks) == 1:  # Any conclusion is then of the ceiling alone.
        [case] = frameworks
        own = f"With {engine_title(case.config.engine)} on {case.config.target}: {answer(case)}"
        return [*shares, own, *answers]
    return [*answers, *shares]


def sentences(conclusions: Sequence[Conclusion]) -> list[str]:
    """Write one for each setting. Those with a winner come first, and of them a repeated run."""
    questions: dict[tuple[str, ...], list[Conclusion]] = {}
    for each in conclusions:
        questions.setdefault((each.setting, *each.together), []).append(each)
    answers = [sorted(own, key=lambda c: c.metric not in _FIRST) for own in questions.values()]
    answers.sort(key=lambda own: own[0].setting != RUN)
    answers.sort(key=lambda own: not any(c.ratio or c.parts or c.behind or c.together for c in own))
    return [_sentence(own[0].setting, own) for own in answers]


def nouns_of(settings: Sequence[str]) -> str:
    return _joined([_NOUNS.get(name, setting_name(name)) for name in settings], "and")


def _subject(conclusion: Conclusion) -> str:
    setting = conclusion.setting
    if conclusion.together:
        return (
            f"The cases differ in several settings at once ({nouns_of(conclusion.together)}), so "
            "no single setting can be credited. Taken together"
        )
    noun = nouns_of([setting]).capitalize()
    if not conclusion.not_compared:
        return noun
    names = listed([_name(setting, value) for value in conclusion.not_compared])
    return f"{noun} (without {names}, where other settings differ too)"


def _sentence(setting: str, conclusions: list[Conclusion]) -> str:
    saves = next((each for each in conclusions if each.metric == "save_s"), None)
    told = [each for each in conclusions if not _only_repeats(each, saves)]
    claims: dict[Setting, list[Conclusion]] = {}
    for each in (each for each in told if each.ratio):
        claims.setdefault(each.leader, []).append(each)
    clauses = [_lead(setting, won) for won in claims.values()]
    clauses += _changing(setting, [each for each in told if each.parts])
    clauses += _trailing(setting, [each for each in told if each.behind])
    level = [each for each in told if not (each.ratio or each.parts or each.behind)]
    noise = [_noise(each) for each in level if each.noise_ratio]
    level = [each for each in level if not each.noise_ratio]
    if hidden := [each for each in level if each.is_client_bound]:
        clauses.append(
            f"the client was the bottleneck, which hides any difference in {_nouns(hidden, 'and')}"
        )
        level = [each for each in level if not each.is_client_bound]
    if level and (not clauses or any(each.metric in _FIRST for each in level)):
        clauses.append(f"no clear difference in {_nouns(level, 'or')}")
    endings = {
        ". Their sizes differ, so times are compared per byte": any(each.per_byte for each in told),
        ". No setting differs, so any difference is noise or a change in the storage": setting
        == RUN,
    }
    ending = "".join(text for text, applies in endings.items() if applies)
    return f"{_subject(conclusions[0])}: {'; '.join([*clauses, *noise])}{ending}."


def _only_repeats(each: Conclusion, saves: Conclusion | None) -> bool:
    """Under `sync` the stall is the save, so its lead would say the same again."""
    if each.metric in _FIRST or not saves or each.setting == "strategy" or not each.ratio:
        return False
    return each.leader == saves.leader and 0.8 < each.ratio / (saves.ratio or 1) < 1.25


def _lead(setting: str, won: list[Conclusion]) -> str:
    claims: list[str] = []
    rival = None
    for each in won:
        ahead = ""
        if not claims or each.runner_up != rival:
            ahead = f" ahead of {_name(setting, each.runner_up)}"
        where = f" with {_places(each.where)}" if each.where else ""
        praise = METRICS[each.metric].praise or f"has the best {each.metric}"
        praise += " in total time" if each.by_total else ""
        claims.append(f"{praise}{where} ({times(each.ratio or 1)}{ahead})")
        rival = each.runner_up
    doubts = []
    if not all(each.durable for each in won):
        doubts.append("its saves are not durable")
    if any(each.metric.startswith("load") and not each.cold for each in won):
        doubts.append("its loads may come from memory")
    but = f", but {' and '.join(doubts)}" if doubts else ""
    return f"{_name(setting, won[0].leader)} {' and '.join(claims)}{but}"


def _changing(setting: str, conclusions: list[Conclusion]) -> Iterator[str]:
    for each in conclusions:
        parts = [
            f"{_name(setting, part.leader)} with {label(part.where)} ({times(part.ratio)})"
            for part in each.parts
            if part.ratio
        ]
        praise = METRICS[each.metric].praise or f"has the best {each.metric}"
        yield (
            f"which one {praise} depends on the other settings: "
            f"{listed(parts, _MOST_PARTS, ' and ')}"
        )


def _trailing(setting: str, conclusions: list[Conclusion]) -> Iterator[str]:
    groups: dict[tuple[Setting, ...], list[Conclusion]] = {}
    for each in conclusions:
        groups.setdefault(tuple(each.behind), []).append(each)
    for values, alike in groups.items():
        names = listed([_name(setting, value) for value in values])
        verb = "is" if len(values) == 1 else "are"
        others = "the others are about equal"
        if any(each.is_client_bound for each in alike):
            others = "the client was the bottleneck for the others"
        by = " by total time" if any(each.by_total for each in alike) else ""
        yield f"{names} {verb} clearly behind in {_nouns(alike, 'and')}{by}, and {others}"


def _noise(conclusion: Conclusion) -> str:
    return (
        f"the {METRICS[conclusion.metric].noun} times differ by "
        f"{times(conclusion.noise_ratio or 1)}, which is noise, as this choice cannot affect them"
    )


def _places(points: list[Settings]) -> str:
    """Name what some points have in common, or else each of them."""
    shared = {name: value for name, value in points[0].items() if name not in varying(points)}
    return label(shared) or listed([label(point) for point in points], _MOST_PARTS, " or ")


def _name(setting: str, value: Setting) -> str:
    return f"[{value}]" if setting == CASE else word(setting, value)


def _nouns(conclusions: list[Conclusion], joiner: str) -> str:
    return _joined([METRICS[each.metric].noun for each in conclusions], joiner)


def _joined(words: Sequence[str], joiner: str) -> str:
    *others, last = words
    return f"{', '.join(others)} {joiner} {last}" if others else last
