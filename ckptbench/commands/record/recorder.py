"""Follow a job through its spool, and keep its result current."""

import errno
import os
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ckptbench.analysis.schema import Result
from ckptbench.commands.outputs import RESULTS_FOLDER, Outputs
from ckptbench.commands.record.events import EventReader
from ckptbench.commands.record.jobprocess import leave_signals_to_the_main_thread
from ckptbench.commands.record.result import result_of
from ckptbench.commands.record.spool import BEAT_S, Header, Membership, job_id
from ckptbench.errors import UsageError
from ckptbench.planning.request import Request
from ckptbench.probe.process import launched_rank
from ckptbench.runner.failures import new_result

_POLL_S, _STALE_S = 0.25, 30.0
_PAUSE_OVER_COST = 50
"""Following the job takes at most a fiftieth of one core."""
_AWAIT_OTHERS_S, _AWAIT_AFTER_FAILURE_S = 30.0, 5.0


class SpoolFullError(UsageError):
    """The job runs all the same, unrecorded."""


class Recorder:
    def __init__(self, request: Request, outputs: Outputs) -> None:
        self._outputs = outputs
        named = request.settings.get("spool")
        beside = outputs.json_path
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
        )
        try:
            self._member = Membership(self._spool, job, header)
        except OSError as error:
            kind = SpoolFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else UsageError
            raise kind(f"cannot write the spool {self._spool}: {error.strerror}") from None
        self.session = self._member.session
        self.reports = not launched_rank()
        """Of the recorders that a launcher starts, one for each rank, only the first reports."""
        self._reader = EventReader(self.session.folder)
        self._stop = threading.Event()
        self._threads: Sequence[threading.Thread] = ()

    @property
    def environment(self) -> dict[str, str]:
        paths = (str(self._member.probe.absolute()), os.environ.get("PYTHONPATH"))
        return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def follow(self) -> None:
        tasks = [self._beat] if self._member.is_first else []
        if self.reports:
            tasks.append(self._keep_result_current)
        self._threads = [threading.Thread(target=task, daemon=True) for task in tasks]
        for thread in self._threads:
            thread.start()

    def finish(self, exit_code: int) -> Result | None:
        self._stop.set()
        for thread in self._threads:
            thread.join()
        self._member.note_exit(exit_code)
        if not self.reports:
            return None
        self._member.await_others(_AWAIT_AFTER_FAILURE_S if exit_code else _AWAIT_OTHERS_S)
        self._reader.refresh()
        return self._result()

    def abandon(self, exit_code: int) -> None:
        self._member.note_exit(exit_code)
        self.leave()

    def leave(self) -> None:
        if self._member.leave() and self._is_own_spool:
            with suppress(OSError):
                self._spool.rmdir()

    def _result(self) -> Result:
        return result_of(self.session, self._reader, self._member.recorders())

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
                    self._outputs.save_partial(self._result())
                    saved_at = start
            pause_s = max(_POLL_S, _PAUSE_OVER_COST * (time.thread_time() - start_cpu_s))


def _default_spool(json_path: Path | None) -> Path:
    """Put it beside the result, where the other hosts of a cluster usually see it too."""
    return Path(f"{json_path}.spool") if json_path else RESULTS_FOLDER / "spool"
