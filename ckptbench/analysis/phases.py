"""Join a run that only saved with the restores that later read its checkpoints."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from ckptbench.analysis.caseruns import CaseRun, case_runs
from ckptbench.analysis.figures import latency
from ckptbench.analysis.figures.summary import summarize
from ckptbench.analysis.schema import Case, Result
from ckptbench.analysis.warnings import warnings_for
from ckptbench.planning.config import READER_FIELDS, Config


def join_phases(results: Sequence[Result]) -> list[Result]:
    """Move each restore's loads into the case that wrote them. Other results stay as they are."""
    reads = sorted(
        (run for run in case_runs(results) if run.result.command == "restore"),
        key=lambda run: run.started,
    )
    taken: set[int] = set()
    joined = []
    for result in results:
        writers = result.cases if result.command == "run" else []
        for case in writers:
            own = [run for run in reads if _was_written_by(run.case, case)]
            taken |= {id(run.case) for run in own if run.result.run_id in result.joined}
            own = [run for run in own if run.result.run_id not in result.joined]
            own = [run for run in own if _reader(run.case) == _reader(own[0].case)]
            if own:
                taken |= {id(run.case) for run in own}
                result = _with_loads(result, case, own)
        joined.append(result)
    left = ((r, [case for case in r.cases if id(case) not in taken]) for r in joined)
    return [
        r if cases == r.cases else structs.replace(r, cases=cases)
        for r, cases in left
        if cases or not r.cases
    ]


def _was_written_by(read: Case, write: Case) -> bool:
    """Tell whether a restore read the very files. A copy says nothing of the store that wrote."""
    if write.config.has_loads or read.config.seed != write.config.seed:
        return False
    if _kind_of_store(read) != _kind_of_store(write):
        return False
    if read.folder_id and write.folder_id:  # Other hosts may mount the storage elsewhere.
        return read.folder_id == write.folder_id
    endpoints = [set((case.storage.endpoint or "").split(",")) for case in (read, write)]
    return read.location == write.location and not endpoints[0].isdisjoint(endpoints[1])


def _kind_of_store(case: Case) -> tuple[str, str | None]:
    return case.config.backend, case.storage.filesystem


def _reader(case: Case) -> object:
    return [getattr(case.config, field) for field in ("ranks", *READER_FIELDS)]


def _with_loads(result: Result, write: Case, reads: Sequence[CaseRun]) -> Result:
    case = copy.deepcopy(write)
    for read in (copy.deepcopy(run.case) for run in reads):
        later = read.started_at and case.started_at and read.started_at - case.started_at
        later_s = max(later.total_seconds(), 0) if later else 0
        for piece in read.series:
            piece.start_s += later_s
        for part in (part for load in read.loads for part in load.ranks):
            part.start_s += later_s
        case.loads += read.loads
        case.series += read.series
        case.requests = latency.merge([*case.requests, *read.requests])
        case.stragglers += read.stragglers
        case.outages += read.outages
        if read.exit_code > case.exit_code:
            case.status, case.exit_code, case.error = read.status, read.exit_code, read.error
    if not case.unread_steps:
        case.config = replace(case.config, phases=Config().phases)
    case.summary = summarize(case)
    case.warnings = warnings_for(case)
    result = structs.replace(
        result,
        cases=[case if each is write else each for each in result.cases],
        joined=[*result.joined, *dict.fromkeys(run.result.run_id for run in reads)],
    )
    if case.exit_code > result.exit_code:
        result.status, result.exit_code, result.error = case.status, case.exit_code, case.error
    return result
