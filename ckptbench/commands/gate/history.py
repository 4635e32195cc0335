"""Which of the stored results count as a case's baseline."""

from collections.abc import Sequence
from datetime import datetime

from ckptbench.analysis.caseruns import CaseRun, case_runs, matches
from ckptbench.analysis.resultfile import moment
from ckptbench.analysis.schema import Result


def unfit(result: Result) -> str | None:
    """Say why a result may not enter a history, if it may not."""
    runs = case_runs([result])
    if result.status != "ok" or not runs or any(run.fault or run.missed_deadline for run in runs):
        return "it failed"
    return "it had faults injected" if any(run.injected for run in runs) else None


class History:
    def __init__(
        self,
        sources: Sequence[Sequence[Result]],
        candidates: Sequence[Result],
        patterns: Sequence[str] = (),
    ) -> None:
        """Each source is the results of one file, folder or prefix."""
        own = {result.run_id for result in candidates}
        stored = {result.run_id: result for source in sources for result in source}
        self.held = len(stored)
        self.own = len(own & set(stored))
        left_out = own | {run_id for run_id, result in stored.items() if unfit(result)}
        self.unfit = len(left_out - own)
        self._sources = [
            [
                run
                for run in case_runs(source)
                if run.result.run_id not in left_out
                and matches(run.case.id, patterns)
                and (not run.result.history or run.case.id in run.result.history.cases)
            ]
            for source in sources
        ]
        self._by_id: dict[str, dict[str, CaseRun]] = {}
        for run in (run for source in self._sources for run in source):
            self._by_id.setdefault(run.case.id, {})[run.result.run_id] = run

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def of(self, case_id: str) -> list[CaseRun]:
        """List a case's runs, newest first, back to its last accepted change."""
        runs = list(self._by_id.get(case_id, {}).values())
        accepted = [_entered(r) for r in runs if r.result.history and r.result.history.accepted]
        current = [run for run in runs if not accepted or _entered(run) >= max(accepted)]
        current = [run for run in current if not _was_inconclusive(run)]
        return sorted(current, key=lambda run: run.started, reverse=True)

    def expected(self) -> list[CaseRun]:
        """List the cases that entered each source last. New results must hold them too."""
        latest: dict[str, CaseRun] = {}
        for source in filter(None, self._sources):
            last = max(map(_entered, source))
            latest |= {run.case.id: run for run in source if _entered(run) == last}
        return list(latest.values())


def _was_inconclusive(run: CaseRun) -> bool:
    """Such a run would widen the noise, and so excuse the next slowdown too."""
    return bool(run.result.history and run.case.id in run.result.history.inconclusive)


def _entered(run: CaseRun) -> datetime:
    return moment(run.result.history.recorded_at) if run.result.history else run.started
