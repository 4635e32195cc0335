"""Cases with the results that they came from: pick them, name them, and tell which are sound."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec import structs

from ckptbench.analysis.resultfile import moment
from ckptbench.analysis.schema import Case, Result
from ckptbench.errors import UsageError
from ckptbench.names import composed
from ckptbench.units import format_duration, listed

_MOST_LISTED = 12


class CaseRun(NamedTuple):
    """One case of one result."""

    result: Result
    case: Case

    @property
    def started(self) -> datetime:
        return moment(self.result.started_at)

    @property
    def hosts(self) -> int:
        return len({rank.host for rank in self.case.ranks}) or 1

    @property
    def path(self) -> str:
        """The target's folder or URL."""
        above, *folders = self.case.location.rsplit("/", 2)
        is_in_run_folder = len(folders) == 2 and folders[0].startswith("ckptbench-")
        return above if is_in_run_folder else self.case.location

    @property
    def place(self) -> str:
        """That path, with the server's address. A sandbox has none that lasts."""
        if self.sandbox:
            return ""
        endpoint = self.case.storage.endpoint
        return f"{self.path} at {endpoint}" if endpoint else self.path

    @property
    def fault(self) -> str | None:
        """Why its figures cannot be trusted."""
        case = self.case
        if case.status != "ok":
            cause = case.error or "no cause was recorded"
            return cause if cause == case.status else f"{case.status}: {cause}"
        if case.verification:
            return None
        if case.job:
            return None if case.saves else "no save was seen"
        if len(case.verified_loads) < len(case.loads):
            return "a load failed verification"
        if case.drill and not case.drill.verified:
            return "the final state was not verified"
        if case.is_drilled_job or case.loads or (case.saves and not case.config.has_loads):
            return None
        return "no load was verified"

    @property
    def missed_deadline(self) -> str | None:
        """Say which saves a preemption cut off. The drill's figures are sound all the same."""
        steps = [fault.step for fault in self.case.faults if fault.saved_in_time is False]
        if not steps or self.case.config.grace_s is None:  # The default list sets no deadline.
            return None
        grace = format_duration(self.case.config.grace_s or 0)
        return f"no save committed within the notice of {grace}, at step {listed(steps)}"

    @property
    def lasting(self) -> "CaseRun":
        """This run without its samples from before a lasting drop, which would hide the rest.

        Cases in turns stay whole, since they are compared round by round.
        """
        case, drop = self.case, self.case.summary.drop
        if not drop or any(save.round > 1 for save in case.saves):
            return self
        later = [load for load in case.loads if load.step >= drop.from_step]
        return CaseRun(
            self.result, structs.replace(case, saves=case.steady_saves, loads=later or case.loads)
        )

    @property
    def injected(self) -> bool:
        return bool(self.case.config.inject) or self.warns("injected")

    @property
    def sandbox(self) -> bool:
        return self.case.config.sandbox or self.warns("sandbox")

    def warns(self, code: str) -> bool:
        """Tell whether the case carries a warning with this code."""
        return any(warning.code == code for warning in self.case.warnings)


def case_runs(results: Iterable[Result]) -> list[CaseRun]:
    return [CaseRun(result, case) for result in results for case in result.cases]


def matches(case_id: str, patterns: Sequence[str]) -> bool:
    """Match an id against globs, or whole words of it: `sync` does not match `async`."""
    name = composed(case_id).lower()
    return not patterns or any(
        fnmatchcase(name, pattern) or f"-{pattern}-" in f"-{name}-"
        for pattern in (composed(each).lower() for each in patterns)
    )


def check_patterns(patterns: Sequence[str], runs: Sequence[CaseRun]) -> None:
    ids = list(dict.fromkeys(run.case.id for run in runs))
    for pattern in patterns:
        if not any(matches(each, [pattern]) for each in ids):
            held = ", ".join(ids[:_MOST_LISTED]) or "none"
            raise UsageError(f"no case matches '{pattern}'; the cases are: {held}")


def pick(results: Iterable[Result], patterns: Sequence[str]) -> list[CaseRun]:
    runs = case_runs(results)
    check_patterns(patterns, runs)
    return [run for run in runs if matches(run.case.id, patterns)]


def refuse_sandbox(runs: Iterable[CaseRun]) -> None:
    for run in runs:
        if run.sandbox:
            raise UsageError(
                f"{run.case.id} ran against a sandbox, which measures no cloud; was --target "
                "missing? --allow-sandbox accepts it anyway"
            )


def distinct_names(runs: Sequence[CaseRun]) -> list[str]:
    """Name each case by its id. Where ids repeat, add the labels or the run id that differ."""
    names = [run.case.id for run in runs]
    for case_id in [name for name, count in Counter(names).items() if count > 1]:
        twins = {i: run.result for i, run in enumerate(runs) if run.case.id == case_id}
        shared = set.intersection(*(set(result.labels.items()) for result in twins.values()))
        labels = [
            " ".join(f"{k}={v}" for k, v in result.labels.items() if (k, v) not in shared)
            for result in twins.values()
        ]
        run_ids = [result.run_id for result in twins.values()]
        numbers = [str(number) for number in range(1, len(twins) + 1)]
        tags = next(each for each in (labels, run_ids, numbers) if len(set(each)) == len(twins))
        for index, tag in zip(twins, tags, strict=True):
            names[index] = f"{case_id} ({tag})" if tag else case_id
    return names
