"""Make a result of a session's events, at any time during the job or after it."""

from collections.abc import Sequence
from pathlib import Path

from ckptbench.analysis.resultfile import moment
from ckptbench.analysis.schema import Case, Environment, Host, Result
from ckptbench.commands.record.attempts import Attempt, attempts_of
from ckptbench.commands.record.case import recorded_case
from ckptbench.commands.record.events import EventReader
from ckptbench.commands.record.spool import RecorderState, Session, sessions_in
from ckptbench.errors import UsageError
from ckptbench.probe.importhook import STARTED_MARK
from ckptbench.report.document import printable
from ckptbench.units import counted
from ckptbench.version import __version__

_KILLED_EXIT_CODE = 137


def results_in(folder: Path) -> list[Result]:
    """Read each recording in a spool. Any other folder holds none."""
    results = []
    try:
        for session in sessions_in(folder):
            reader = EventReader(session.folder)
            reader.refresh()
            results.append(result_of(session, reader, session.recorders()))
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    return results


def result_of(session: Session, reader: EventReader, recorders: Sequence[RecorderState]) -> Result:
    """Build it from what the reader has read so far."""
    header, attempts = session.header, attempts_of(reader.logs)
    faults = {fault for log in reader.logs for fault in log.faults}
    case = recorded_case(attempts, moment(header.started_at), faults)
    if case.job and not case.saves:
        case.job.why_no_save = _why_no_save(case, session, has_events=bool(attempts))
    result = Result(
        command="record",
        run_id=header.run_id,
        started_at=header.started_at,
        duration_s=max((recorder.elapsed_s for recorder in recorders), default=0.0),
        labels=header.labels,
        environment=_environment(attempts),
        cases=[case],
    )
    codes = [recorder.exit_code for recorder in recorders]
    if code := next(filter(None, codes), None):
        result.status, result.exit_code = "failed", code
        result.error = f"the job ended with exit code {code}"
    elif None in codes:
        result.status, result.exit_code = "interrupted", _KILLED_EXIT_CODE
        result.error = (
            "the job was still running, or its recorder was killed; "
            f"`ckptbench report {printable(session.shown)}` has the newest events"
        )
    case.status, case.exit_code, case.error = result.status, result.exit_code, result.error
    return result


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
            "in processes that lack our PYTHONPATH or the spool: on other hosts, in a container, "
            "or on a Ray cluster that was already running. Start `ckptbench record` there."
        )
    return (
        "No Python loaded the probe. The command may replace PYTHONPATH, start Python with -E, -I "
        "or -S, or run it in a container or on another host. Put `ckptbench record` right before "
        "the `python` or `torchrun` that trains."
    )


def _environment(attempts: Sequence[Attempt]) -> Environment:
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
