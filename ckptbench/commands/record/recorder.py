"""Follow a job through its spool, and keep its result current."""

import errno
import os
import secrets
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptbench.analysis.schema import Result, SchedulerJob
from ckptbench.commands.outputs import RESULTS_FOLDER, Outputs, ResultExport
from ckptbench.commands.record.earlier import ResultFile, is_requeue, recording_in, scheduler_job
from ckptbench.commands.record.jobprocess import leave_signals_to_the_main_thread
from ckptbench.commands.record.result import JobEvents, jobs_in, own_job, result_of, results_of
from ckptbench.commands.record.spool import (
    BEAT_S,
    Header,
    Membership,
    Session,
    job_id,
    probe_name,
    sessions_in,
)
from ckptbench.errors import UsageError
from ckptbench.jobs.events import EventReader
from ckptbench.planning.request import Request
from ckptbench.probe.sender import await_spool, start_observer
from ckptbench.report.formats.jsonfile import to_json
from ckptbench.runner.failures import new_result
from ckptbench.textfile import write_text

_POLL_S, _STALE_S = 0.25, 30.0
_PAUSE_OVER_COST = 50
"""Following the job takes at most a fiftieth of one core."""
_AWAIT_OTHERS_S, _AWAIT_AFTER_FAILURE_S = 30.0, 5.0
_AWAIT_OBSERVER_S = 10.0
_RANKS_OF_ONE_JOB = ("RANK", "OMPI_COMM_WORLD_RANK")
"""These number the ranks of one job. Slurm's variables may as well number the tasks of a sweep."""


class SpoolFullError(UsageError):
    """The job runs all the same, unrecorded."""


class Recorder:
    def __init__(self, request: Request, outputs: Outputs) -> None:
        self._outputs = outputs
        named = request.settings.get("spool")
        beside = outputs.json_path
        self._file = ResultFile(beside) if beside else None
        self._is_own_spool = not named
        self._spool = Path(named).expanduser() if named else _default_spool(beside)
        if os.pathsep in str(self._spool.absolute()):
            raise UsageError(f"the spool {self._spool} has a ':' in its path; give another --spool")
        # Recorders that were given no name to share belong together only if their launcher says so.
        job = job_id() or ("job" if named or beside else secrets.token_hex(4))
        begun = new_result("record", request)
        header = Header(
            run_id=begun.run_id,
            started_at=begun.started_at,
            labels=begun.labels,
            first_recorder=secrets.token_hex(6),
            scheduler=scheduler_job(),
            is_one_job=bool(named or beside) or any(map(os.environ.get, _RANKS_OF_ONE_JOB)),
        )
        try:
            self._member = Membership(self._spool, job, header)
            self._observer = start_observer(str(self._member.probe.absolute()))
        except OSError as error:
            kind = SpoolFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else UsageError
            raise kind(f"cannot write the spool {self._spool}: {error.strerror}") from None
        self.session = self._member.session
        self._continued: list[Session] = []
        if beside and self._member.is_first:
            self._take_over_earlier_attempts(beside)
        self._is_first_rank = not self._member.state.rank
        """Of the recorders that a launcher starts, one for each rank, only the first reports."""
        self._reader = EventReader(self.session.folder)
        self._stop = threading.Event()
        self._threads: Sequence[threading.Thread] = ()

    @property
    def environment(self) -> dict[str, str]:
        paths = (str(self._member.probe.absolute()), os.environ.get("PYTHONPATH"))
        return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}

    @property
    def set_aside(self) -> list[Path]:
        """The new names of other jobs' recordings, which were in the file that `-o` names."""
        return sorted(self._file.set_aside) if self._file else []

    def follow(self) -> None:
        tasks = [self._beat] if self._member.is_first else []
        if self._is_first_rank:
            tasks.append(self._keep_result_current)
        self._threads = [threading.Thread(target=task, daemon=True) for task in tasks]
        for thread in self._threads:
            thread.start()

    def finish(self, exit_code: int) -> Result | None:
        """Give the result, unless another recorder of the same job reports it."""
        self._stop.set()
        for thread in self._threads:
            thread.join()
        await_spool(self._observer, _AWAIT_OBSERVER_S)
        self._member.note_exit(exit_code)
        if job := self._job_of_its_own():
            return result_of(self.session, job)
        if not self._reports_for_all():
            return None
        self._member.await_others(_AWAIT_AFTER_FAILURE_S if exit_code else _AWAIT_OTHERS_S)
        self._reader.refresh()
        return self._result()

    def save(self, result: Result) -> tuple[list[ResultExport], list[str]]:
        with self._room_for(result):
            return self._outputs.save(result)

    def abandon(self, exit_code: int) -> None:
        self._member.note_exit(exit_code)
        self._continued = []
        self.leave()

    def leave(self) -> None:
        for session in self._continued:
            shutil.rmtree(session.folder, ignore_errors=True)
        if self._member.leave() and self._is_own_spool:
            with suppress(OSError):
                self._spool.rmdir()

    def _take_over_earlier_attempts(self, path: Path) -> None:
        """After a requeue, start from the result so far. A killed recorder's spool has more."""
        own = self.session.header.scheduler
        if not (own and own.restarts):
            return
        with suppress(UsageError, OSError):
            found = recording_in(path)
            results = [found] if found and is_requeue(own, _scheduler_of(found)) else []
            left = [s for s in sessions_in(self._spool) if is_requeue(own, s.header.scheduler)]
            for session in left:
                with suppress(UsageError):
                    results += results_of(session)
            if results:
                newest = max(reversed(results), key=_restarts_of)
                write_text(self.session.earlier_path, to_json(newest, indent=None))
                self._continued = left

    def _job_of_its_own(self) -> JobEvents | None:
        if self.session.header.is_one_job:
            return None
        reader = EventReader(self.session.folder, probe_name(self._member.state.name))
        reader.refresh()
        return own_job(self._member.state, reader.logs)

    def _reports_for_all(self) -> bool:
        """Where rank 0 has another spool, or has never started, the lowest rank here reports."""
        own = self._member.state.rank or 0
        return not own or all((each.rank or 0) >= own for each in self._member.recorders())

    def _result(self) -> Result:
        jobs = jobs_in(self.session, self._member.recorders(), self._reader.logs)
        [job] = [each for each in jobs if self._member.state in each.recorders]
        return result_of(self.session, job)

    @contextmanager
    def _room_for(self, result: Result) -> Iterator[None]:
        if self._file:
            self._file.make_room(result)
        yield
        if self._file:
            self._file.note_written(result)

    def _beat(self) -> None:
        leave_signals_to_the_main_thread()
        while not self._stop.wait(BEAT_S):
            self._member.beat()

    def _keep_result_current(self) -> None:
        leave_signals_to_the_main_thread()
        pause_s, saved_at = 0.0, -_STALE_S
        while not self._stop.wait(pause_s):
            start, start_cpu_s = time.monotonic(), time.thread_time()
            with suppress(Exception):  # What fails here is told at the end, if it still fails.
                if self._reader.refresh() or start - saved_at > _STALE_S:
                    with self._room_for(result := self._result()):
                        self._outputs.save_partial(result)
                    saved_at = start
            pause_s = max(_POLL_S, _PAUSE_OVER_COST * (time.thread_time() - start_cpu_s))


def _scheduler_of(recording: Result) -> SchedulerJob | None:
    job = recording.cases[0].job
    return job.scheduler if job else None


def _restarts_of(recording: Result) -> int:
    scheduler = _scheduler_of(recording)
    return scheduler.restarts if scheduler else 0


def _default_spool(json_path: Path | None) -> Path:
    """Put it beside the result, where the other hosts of a cluster usually see it too."""
    return Path(f"{json_path}.spool") if json_path else RESULTS_FOLDER / "spool"
