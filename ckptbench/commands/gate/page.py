"""A gate's outcome: the verdict, then each case's checks."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ckptbench.analysis.figures.metrics import METRICS
from ckptbench.commands.drill.job.sameness.page import side_by_side
from ckptbench.commands.gate.slowdown import MIN_RUNS
from ckptbench.commands.gate.verdicts import Check, Outcome
from ckptbench.report.document import Block, Heading, Line, Table, Tone
from ckptbench.report.figures import difference, measure, percent
from ckptbench.units import counted

_HEADERS = ("metric", "baseline", "now", "change", "detects", "verdict")
_PAST = {"pass": "passed", "regression": "regressed"}
_TONES: dict[str, Tone] = {"improved": "good", "pass": ""}


def page(outcome: Outcome) -> Iterator[Block]:
    yield Heading(headline(outcome), "bad" if outcome.exit_code else "good")
    by_case: dict[str, list[Check]] = {}
    for check in sorted(outcome.checks, key=lambda check: not check.fails):
        by_case[check.subject] = []
    for check in outcome.checks:
        by_case[check.subject].append(check)
    yield from map(Line, outcome.notes)
    yield from (Line(f"Recorded: {place}") for place in outcome.recorded)
    for case, checks in by_case.items():
        yield Heading(case)
        yield from (Line(sentence(check), _tone(check)) for check in checks if not check.rule)
        yield from (side_by_side(check.compared) for check in checks if check.compared)
        yield from (Line(method, "quiet") for method in _methods(checks))
        if changed := outcome.differences.get(checks[0].case):
            yield Line(f"Also changed: {'; '.join(map(difference, changed))}.", "quiet")
        if rows := [_row(check) for check in checks if check.rule and check.rule != "budget"]:
            yield Table(_HEADERS, rows)
        if rows := [_budget_row(check) for check in checks if check.rule == "budget"]:
            yield Table(("budget", "limit", "now", "verdict"), rows)


def headline(outcome: Outcome) -> str:
    if outcome.verdict == "incomparable" and outcome.exit_code != 1:
        return "Nothing could be compared."
    if outcome.accepted:
        return f"Accepted as the new baseline: {outcome.accepted}"
    if outcome.started_history and not outcome.exit_code:
        return "The history is started. There was no baseline to compare with."
    counts = Counter(check.verdict for check in outcome.checks)
    verdict = f"The gate {'failed' if outcome.exit_code else 'passed'}"
    total = len(outcome.checks)
    if set(counts) == {"pass"}:
        return f"{verdict} all {total:,} checks." if total > 1 else f"{verdict} its only check."
    tally = ", ".join(f"{count} {_PAST.get(name, name)}" for name, count in counts.items())
    return f"{verdict}. It made {counted(total, 'check')}: {tally}."


def sentence(check: Check) -> str:
    if not check.rule or not check.metric:
        changes = "; ".join(map(difference, check.differences))
        reason = f"{check.metric}: {check.reason}" if check.metric else check.reason or ""
        reason = reason.removeprefix(f"{check.verdict}: ")  # A failed case's own status.
        pinned = " (pinned)" if check.against == "pinned" else ""
        return f"{check.verdict}{pinned}: {reason}" + (f" ({changes})" if changes else "")
    subject = f"the mean of {check.metric}" if check.rule == "total" else check.metric
    now = f"{check.verdict}: {subject} is {measure(check.metric, check.candidate)}"
    if check.rule == "budget":
        return f"{now}, and the budget is {check.reason}"
    return (
        f"{now} against {measure(check.metric, check.baseline)} ({percent(check.change, '+')}); "
        f"a slowdown of {percent(check.detectable)} would be detected"
    )


def _methods(checks: Sequence[Check]) -> list[str]:
    methods = []
    for check in checks:
        new = f"{counted(check.candidate_runs, 'new run')} against"
        runs = counted(check.baseline_runs, "run")
        if check.rule == "t-test":
            methods.append(f"{new} {runs}: a t-test with Holm's correction.")
        elif check.rule == "threshold" and check.against == "pinned":
            methods.append(f"{new} {runs}, pinned: a fixed threshold.")
        elif check.rule == "threshold" and check.baseline_runs < MIN_RUNS:
            methods.append(
                f"{new} {runs}: a fixed threshold decides until the history has {MIN_RUNS} runs."
            )
        elif check.rule == "threshold":
            methods.append(f"{check.metric} is past the fixed threshold that you gave.")
        elif check.rule == "total":
            methods.append(
                f"{check.metric} is past the fixed threshold in total time: a few samples were "
                "far slower than the baseline's, which the median hides."
            )
    return list(dict.fromkeys(methods))


def _row(check: Check) -> Sequence[str | Line]:
    metric = check.metric or ""
    name = f"{metric} (mean)" if check.rule == "total" else metric
    return (
        name if check.against == "history" else f"{name} ({check.against})",
        measure(metric, check.baseline),
        measure(metric, check.candidate),
        percent(check.change, "+"),
        percent(check.detectable),
        Line(check.verdict, _tone(check)),
    )


def _budget_row(check: Check) -> Sequence[str | Line]:
    metric = check.metric or ""
    limit = "at least" if METRICS[metric].more_is_better else "at most"
    figures = f"{limit} {measure(metric, check.baseline)}", measure(metric, check.candidate)
    return metric, *figures, Line(check.verdict, _tone(check))


def _tone(check: Check) -> Tone:
    return "bad" if check.fails else _TONES.get(check.verdict, "wary")
