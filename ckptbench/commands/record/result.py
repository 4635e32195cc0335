"""Make a result of a session's events, at any time during the job or after it."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from ckptbench.analysis.resultfile import moment
from ckptbench.analysis.schema import Case, Environment, Host, Result
from ckptbench.commands.record.case import recorded_case
from ckptbench.commands.record.earlier import continued, is_requeue, recording_in
from ckptbench.commands.record.spool import RecorderState, Session, probe_name, sessions_in
from ckptbench.errors import UsageError
from ckptbench.jobs.attempts import Attempt, attempts_of
from ckptbench.jobs.events import EventReader, ProcessLog
from ckptbench.probe.importhook import STARTED_MARK
from ckptbench.probe.spoolfile import EVENTS_ENDING
from ckptbench.report.document import printable
from ckptbench.units import MIB, counted
from ckptbench.version import __version__

_KILLED_EXIT_CODE = 137
_MOST_EVENT_BYTES = 512 * MIB


class JobEvents(NamedTuple):
    """The part of a session that belongs to one job."""

    recorders: Sequence[RecorderState]
    logs: Sequence[ProcessLog]


def results_in(folder: Path) -> list[Result]:
    """Read each recording in a spool. Any other folder holds none."""
    try:
        sessions = sessions_in(folder)
        return [
            result
            for session in sessions
            if not any(continues(other, session) for other in sessions)
            for result in results_of(session)
        ]
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or folder}: {error.strerror}") from None


def continues(session: Session, earlier: Session) -> bool:
    """Tell whether a session holds all the attempts of an earlier one too."""
    is_later = is_requeue(session.header.scheduler, earlier.header.scheduler)
    return is_later and session.earlier_path.exists()


def results_of(session: Session) -> list[Result]:
    reader = EventReader(session.folder)
    reader.refresh()
    if reader.refusal:
        raise UsageError(reader.refusal)
    return [result_of(session, job) for job in jobs_in(session, session.recorders(), reader.logs)]


def jobs_in(
    session: Session, recorders: Sequence[RecorderState], logs: Sequence[ProcessLog]
) -> list[JobEvents]:
    """Slurm's tasks may each train a model of their own, as in a sweep."""
    if session.header.is_one_job:
        return [JobEvents(recorders, logs)]
    jobs = [job for each in recorders if (job := own_job(each, logs))]
    alone = {job.recorders[0].name for job in jobs}
    others = [each for each in recorders if each.name not in alone]
    shared = [log for log in logs if log.name.rpartition("-")[0] not in map(probe_name, alone)]
    return [*jobs, JobEvents(others, shared)] if others else jobs


def own_job(recorder: RecorderState, logs: Sequence[ProcessLog]) -> JobEvents | None:
    """Give a recorder's processes, if none is in a process group with another recorder's."""
    own = [log for log in logs if log.name.startswith(probe_name(recorder.name))]
    identities = [log.identity for log in own if log.identity]
    ranks = {identity.rank for identity in identities}
    if not identities or any((each.world_size or 1) > len(ranks) for each in identities):
        return None
    if len(ranks) == 1:  # Its number is that of Slurm's task.
        own = [
            replace(log, identity=log.identity and structs.replace(log.identity, rank=0))
            for log in own
        ]
    return JobEvents([recorder], own)


def result_of(session: Session, job: JobEvents) -> Result:
    header, attempts = session.header, attempts_of(job.logs)
    faults = {fault for log in job.logs for fault in log.faults}
    case = recorded_case(attempts, moment(header.started_at), faults)
    assert case.job
    case.job.scheduler = header.scheduler
    if not case.saves:
        case.job.why_no_save = _why_no_save(case, session, has_events=bool(attempts))
    first = min(job.recorders, key=lambda each: (each.rank or 0, each.name), default=None)
    result = Result(
        command="record",
        run_id=(first and not header.is_one_job and first.run_id) or header.run_id,
        started_at=header.started_at,
        duration_s=max((recorder.elapsed_s for recorder in job.recorders), default=0.0),
        labels=header.labels,
        environment=environment_of(attempts),
        cases=[case],
    )
    codes = [recorder.exit_code for recorder in job.recorders]
    if code := next(filter(None, codes), None):
        result.status, result.exit_code = "failed", code
        result.error = f"the job ended with exit code {code}"
    elif None in codes:
        result.status, result.exit_code = "interrupted", _KILLED_EXIT_CODE
        result.error = (
            "the job was still running, or its recorder was killed; "
            f"`ckptbench report {printable(session.shown)}` has the newest events"
        )
        case.job.alive_at = session.alive_at()
    case.status, case.exit_code, case.error = result.status, result.exit_code, result.error
    earlier = recording_in(session.earlier_path)
    if not earlier and 0 < len(case.ranks) < case.config.ranks:
        case.job.events = _packed_events(session, job.logs)
    return continued(earlier, result) if earlier else result


def _packed_events(session: Session, logs: Sequence[ProcessLog]) -> dict[str, bytes]:
    if sum(log.read_bytes for log in logs) > _MOST_EVENT_BYTES:
        return {}
    paths = (session.folder / f"{log.name}{EVENTS_ENDING}" for log in logs)
    return {path.stem: zlib.compress(path.read_bytes()) for path in paths if path.exists()}


def _why_no_save(case: Case, session: Session, *, has_events: bool) -> str:
    assert case.job
    if case.job.unfinished_saves:
        return "A save had begun, and did not finish."
    if case.job.steps:
        return (
            f"The job trained {counted(case.job.steps, 'step')}. It may have ended before its "
            "first checkpoint, or it saves from a process that was not recorded."
        )
    if has_events or (session.folder / STARTED_MARK).exists():
        return (
            "Python started, but no optimizer stepped. The job may have ended early. Or it trains "
            "in processes that lack our PYTHONPATH or the spool: on other hosts or in a container. "
            "Start `ckptbench record` there."
        )
    return (
        "No Python loaded the probe. The command may replace PYTHONPATH, start Python with -E, -I "
        "or -S, or run it in a container or on another host. Put `ckptbench record` right before "
        "the `python` or `torchrun` that trains."
    )


def environment_of(attempts: Sequence[Attempt]) -> Environment:
    ranks = [rank for attempt in attempts for rank in attempt.ranks]
    versions = {"ckptbench": __version__}
    hosts = {}
    for rank in ranks:
        versions |= {"python": rank.description.python, **rank.identity.versions}
        own = rank.description
        hosts[own.host] = Host(
            name=own.host,
            system=own.system,
            cpu=own.cpu,
            cpus=own.cpus,
            memory_bytes=own.memory_bytes,
        )
    return Environment(launcher="the job's", versions=versions, hosts=list(hosts.values()))
