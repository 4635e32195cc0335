"""`gate`: read the baselines, judge, and record the results that may enter the history."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from msgspec import structs

from ckptbench.analysis.caseruns import case_runs, matches
from ckptbench.analysis.phases import join_phases
from ckptbench.analysis.resultfile import stamp
from ckptbench.analysis.schema import HistoryNote, Result
from ckptbench.commands.archive import Archive
from ckptbench.commands.gate.history import unfit
from ckptbench.commands.gate.judge import judge
from ckptbench.commands.gate.rules import Rules
from ckptbench.commands.gate.verdicts import WORK_CHANGED, Outcome
from ckptbench.errors import UsageError
from ckptbench.units import listed


class Gate:
    def __init__(
        self, rules: Rules, baseline: Sequence[Archive], pinned: Sequence[Archive], *, record: bool
    ) -> None:
        self._rules, self._baseline, self._pinned, self._record = rules, baseline, pinned, record
        self._stored: dict[str, Result] = {}
        if record or rules.init or rules.accept:
            if len(baseline) != 1:
                raise UsageError("--record, --init and --accept need one --baseline to write to")
            baseline[0].check_recordable()

    def judge(self, candidates: Sequence[Result]) -> Outcome:
        if self._rules.accept and any(run.injected for run in case_runs(candidates)):
            raise UsageError("--accept: a run with injected faults cannot be a baseline")
        baseline = [
            join_phases(each.read(missing_ok=not each.is_single)) for each in self._baseline
        ]
        pinned = [join_phases(archive.read()) for archive in self._pinned]
        self._stored = {result.run_id: result for source in baseline for result in source}
        if self._baseline and not self._stored and not self._rules.init:
            names = ", ".join(archive.name for archive in self._baseline)
            raise UsageError(f"there is no result in {names}; --init starts a history there")
        outcome = judge(candidates, self._rules, baseline or None, pinned or None)
        if outcome.started_history and not outcome.exit_code and all(map(unfit, candidates)):
            raise UsageError("--init: a run with injected faults cannot be a baseline")
        return outcome

    def record(
        self, candidates: Sequence[Result], outcome: Outcome, encode: Callable[[Result], str]
    ) -> None:
        rules = self._rules
        if not (self._record or rules.accept or outcome.started_history):
            return
        if outcome.exit_code:
            outcome.notes.append("Nothing was recorded, since the gate did not pass.")
            return
        now = stamp(datetime.now(UTC))
        changed = set() if rules.accept else _changed_cases(outcome)
        if changed:
            outcome.notes.append(
                "These cases do different work than the baseline, and are recorded only with "
                f"--accept: {listed(sorted(changed))}."
            )
        doubtful = set() if rules.accept else _inconclusive_cases(outcome)
        if doubtful:
            outcome.notes.append(
                f"Recorded for the trend, but not used as a baseline: {listed(sorted(doubtful))}."
            )
        for result in candidates:
            if cause := unfit(result):
                outcome.notes.append(f"Run {result.run_id} was not recorded: {cause}.")
                continue
            cases = [case.id for case in result.cases if matches(case.id, rules.case)]
            cases = [case for case in cases if case not in changed]
            note = HistoryNote(recorded_at=now, cases=cases, accepted=rules.accept)
            note.inconclusive = [case for case in cases if case in doubtful]
            earlier = self._stored.get(result.run_id)
            if earlier and not rules.accept:
                if not earlier.history or set(cases) <= set(earlier.history.cases):
                    outcome.notes.append(f"Run {result.run_id} is in the history already.")
                    continue
                note = structs.replace(
                    earlier.history,
                    cases=sorted({*cases, *earlier.history.cases}),
                    inconclusive=sorted({*note.inconclusive, *earlier.history.inconclusive}),
                )
            text = encode(structs.replace(result, history=note))
            outcome.recorded.append(self._baseline[0].add(result.run_id, text))


def _inconclusive_cases(outcome: Outcome) -> set[str]:
    return {check.case for check in outcome.checks if check.verdict == "inconclusive"}


def _changed_cases(outcome: Outcome) -> set[str]:
    """Such as one whose mount has gone, and that has measured the disk beneath it."""
    checks = (check for check in outcome.checks if check.against == "history")
    return {check.case for check in checks if check.reason == WORK_CHANGED}
