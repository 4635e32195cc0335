"""Join the recordings of one job's hosts, where those had no folder in common."""

import zlib
from collections.abc import Sequence
from datetime import datetime, timedelta
from io import BytesIO

from msgspec import structs

from ckptbench.analysis.resultfile import MAX_RESULT_BYTES, moment
from ckptbench.analysis.schema import Case, Result
from ckptbench.commands.record.case import recorded_case
from ckptbench.commands.record.result import environment_of
from ckptbench.errors import Notice, UsageError
from ckptbench.jobs.attempts import attempts_of
from ckptbench.jobs.events import EventReader
from ckptbench.units import counted

_CLOCKS_DOUBT = timedelta(seconds=30)


def joined(results: Sequence[Result], notice: Notice) -> list[Result]:
    """Parts belong together if they ran at one time, with the same labels and number of ranks."""
    groups: list[list[Result]] = []
    for result in sorted(filter(_is_a_part, results), key=lambda each: moment(each.started_at)):
        group = next((g for g in groups if all(_are_alike(result, each) for each in g)), None)
        if group is None:
            groups.append(group := [])
        group.append(result)
    whole: dict[int, Result | None] = {}
    for group in (each for each in groups if len(each) > 1):
        ranks = [info.rank for part in group for info in _case(part).ranks]
        if len(set(ranks)) < len(ranks):
            notice(
                "two similar jobs were recorded at the same time, so their hosts are not "
                "joined; give each job's files alone, or record each job with a --label of its "
                "own"
            )
            continue
        notice(f"joined the recordings of {counted(len(group), 'host')} into one")
        whole |= dict.fromkeys(map(id, group)) | {id(group[0]): _one_of(group)}
    return [own for each in results if (own := whole.get(id(each), each))]


def _case(result: Result) -> Case:
    return result.cases[0]


def _is_a_part(result: Result) -> bool:
    return any(case.job and case.job.events for case in result.cases)


def _end(result: Result) -> datetime:
    return moment(result.started_at) + timedelta(seconds=result.duration_s)


def _are_alike(later: Result, earlier: Result) -> bool:
    one, other = ((r.labels, _case(r).config.ranks) for r in (later, earlier))
    shares_a_rank = {i.rank for i in _case(later).ranks} & {i.rank for i in _case(earlier).ranks}
    doubt = timedelta() if shares_a_rank else _CLOCKS_DOUBT
    return one == other and moment(later.started_at) <= _end(earlier) + doubt


def _one_of(parts: Sequence[Result]) -> Result:
    events = {
        name: data
        for part in parts
        if (job := _case(part).job)
        for name, data in job.events.items()
    }
    reader = EventReader.of_files({name: BytesIO(_unpacked(data)) for name, data in events.items()})
    if reader.refusal:
        raise UsageError(reader.refusal)
    attempts, first = attempts_of(reader.logs), parts[0]
    faults = {fault for log in reader.logs for fault in log.faults}
    case = recorded_case(attempts, moment(first.started_at), faults)
    assert case.job
    case.job.events = events if len(case.ranks) < case.config.ranks else {}
    worst = max(parts, key=lambda part: (part.status == "failed", part.status != "ok"))
    case.status, case.exit_code, case.error = worst.status, worst.exit_code, worst.error
    return structs.replace(
        worst,
        run_id=first.run_id,
        started_at=first.started_at,
        duration_s=(max(map(_end, parts)) - moment(first.started_at)).total_seconds(),
        environment=environment_of(attempts),
        cases=[case],
    )


def _unpacked(data: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(data, MAX_RESULT_BYTES)
    except zlib.error as error:
        raise UsageError(f"the events in a recording are damaged: {error}") from None
