"""A recording that is already where a new one is to go: continue it, or keep it aside."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from ckptbench.analysis.figures.summary import summarize
from ckptbench.analysis.resultfile import MAX_RESULT_BYTES, decode_results, moment
from ckptbench.analysis.schema import Case, Result, Save, SchedulerJob
from ckptbench.errors import UsageError
from ckptbench.textfile import read_text, safe_name


def scheduler_job() -> SchedulerJob | None:
    """Slurm keeps a job's id when it requeues it, and counts the restarts."""
    if not (job_id := os.environ.get("SLURM_JOB_ID")):
        return None
    name = os.fsencode(f"{os.environ.get('SLURM_CLUSTER_NAME')}/{job_id}")
    restarts = os.environ.get("SLURM_RESTART_COUNT", "")
    return SchedulerJob(
        digest=hashlib.blake2b(name, digest_size=8).hexdigest(),
        restarts=int(restarts) if restarts.isdecimal() else 0,
    )


def is_requeue(later: SchedulerJob | None, earlier: SchedulerJob | None) -> bool:
    if not (later and earlier):
        return False
    return later.digest == earlier.digest and later.restarts > earlier.restarts


def recording_in(path: Path) -> Result | None:
    with suppress(UsageError):
        results = decode_results(read_text(path, MAX_RESULT_BYTES), str(path))
        if len(results) == 1 and results[0].cases and results[0].cases[0].job:
            return results[0]
    return None


def continued(earlier: Result, result: Result) -> Result:
    """Put the attempts of an earlier start of the job before those of this one."""
    old, new = earlier.cases[0], result.cases[0]
    if old.parameters and new.parameters and old.parameters != new.parameters:
        return result  # One batch script has recorded two different jobs.
    since_s = max((moment(result.started_at) - moment(earlier.started_at)).total_seconds(), 0.0)
    return structs.replace(
        result,
        run_id=earlier.run_id,
        started_at=earlier.started_at,
        duration_s=since_s + result.duration_s,
        environment=result.environment if result.environment.hosts else earlier.environment,
        cases=[_continued_case(old, new, since_s)],
    )


def _continued_case(old: Case, new: Case, since_s: float) -> Case:
    """What describes the job as a whole comes from the newest attempt that saved."""
    main = old if old.saves and not new.saves else new
    assert old.job and new.job and main.job
    timeline = [structs.replace(each, end_s=each.end_s + since_s) for each in new.job.timeline]
    job = structs.replace(
        main.job,
        scheduler=new.job.scheduler,
        alive_at=new.job.alive_at,
        steps=old.job.steps + new.job.steps,
        attempts=old.job.attempts + new.job.attempts,
        starts=[*old.job.starts, *new.job.starts],
        unfinished_saves=old.job.unfinished_saves + new.job.unfinished_saves,
        other_saves=old.job.other_saves + new.job.other_saves,
        timeline=[*old.job.timeline, *timeline],
        why_no_save=None if old.saves else new.job.why_no_save,
    )
    codes = {warning.code for warning in new.warnings}
    case = structs.replace(
        main,
        status=new.status,
        exit_code=new.exit_code,
        error=new.error,
        started_at=old.started_at,
        job=job,
        saves=[*old.saves, *(_later(save, since_s) for save in new.saves)],
        exports=[*old.exports, *(_later(save, since_s) for save in new.exports)],
        loads=[*old.loads, *new.loads],
        warnings=[*new.warnings, *(each for each in old.warnings if each.code not in codes)],
    )
    case.summary = summarize(case)
    return case


def _later(save: Save, since_s: float) -> Save:
    assert save.recorded
    return structs.replace(
        save,
        recorded=structs.replace(save.recorded, start_s=save.recorded.start_s + since_s),
        ranks=[structs.replace(part, start_s=part.start_s + since_s) for part in save.ranks],
    )


class ResultFile:
    """The JSON file that `-o` names. Another job's recording in it is renamed, never replaced."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written: tuple[int, int] | None = None
        self.set_aside: set[Path] = set()

    def make_room(self, result: Result) -> None:
        if self._version() not in (None, self._written):
            found = recording_in(self._path)
            if found and found.run_id != result.run_id and _has_figures(found):
                aside = self._aside(found)
                try:
                    self._path.resolve().replace(aside)
                except OSError as error:
                    cause = f"cannot keep the earlier recording as {aside}: {error.strerror}"
                    raise UsageError(cause) from None
                self.set_aside.add(aside)

    def note_written(self, result: Result) -> None:
        self._written = self._version()
        with suppress(OSError):  # A job that runs at the same time may have set ours aside.
            if (
                found := recording_in(self._aside(result))
            ) and found.started_at == result.started_at:
                self._aside(result).unlink()

    def _aside(self, result: Result) -> Path:
        real = self._path.resolve()
        return real.with_name(f"{real.stem}.{safe_name(result.run_id)}{real.suffix}")

    def _version(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_ino, status.st_mtime_ns
        return None


def _has_figures(result: Result) -> bool:
    case = result.cases[0]
    return bool(case.saves or case.loads or (case.job and case.job.steps))
