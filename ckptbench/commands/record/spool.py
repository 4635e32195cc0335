"""The spool: a folder with one session for each run of a job, which all its recorders share.

The first recorder makes the session, and shows that it lives by a count that rises. Others join it
only while it does, so a spool can be used again, and no two hosts' clocks are compared.
"""

import errno
import hashlib
import os
import re
import secrets
import shlex
import shutil
import time
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import msgspec
from msgspec import Struct

from ckptbench import host
from ckptbench.analysis.resultfile import moment
from ckptbench.analysis.schema import SchedulerJob
from ckptbench.analysis.schema.bounds import Seconds
from ckptbench.errors import UsageError
from ckptbench.jobs.packing import pack_probe
from ckptbench.probe.process import launched_rank
from ckptbench.textfile import read_text, write_text

BEAT_S = 1.0
_PATIENCE_S = 5 * BEAT_S
_HEADER, _RECORDERS, _EARLIER = "ckptbench-session", "recorders", "earlier-attempts"
_JOB_ID_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "PMIX_NAMESPACE")


class Header(Struct, kw_only=True):
    run_id: str
    started_at: str
    labels: dict[str, str]
    first_recorder: str
    scheduler: SchedulerJob | None = None
    is_one_job: bool = True
    """If not, its recorders only share a scheduler's id, and each may run a job of its own."""

    def __post_init__(self) -> None:
        moment(self.started_at)


class RecorderState(Struct, kw_only=True):
    name: str = ""
    run_id: str | None = None
    """That of its result, if its job turns out to be one of its own."""
    rank: int | None = None
    """What its launcher gave it."""
    pid_space: str
    pid: int
    start_ticks: int | None
    elapsed_s: Seconds = 0.0
    exit_code: int | None = None
    """That of its job, once it has ended."""
    has_left: bool = False
    """It needs the session no more."""


class Session:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.header = msgspec.json.decode(read_text(folder / _HEADER), type=Header)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UsageError(f"{folder / _HEADER} is damaged: {error}") from None

    @property
    def earlier_path(self) -> Path:
        """Where a requeued job keeps the result of its earlier attempts."""
        return self.folder / _EARLIER

    @property
    def shown(self) -> str:
        return shlex.quote(str(self.folder))

    def recorders(self) -> list[RecorderState]:
        names = [name for name in os.listdir(self.folder / _RECORDERS) if not name.startswith(".")]
        return [state for name in names if (state := self._recorder(name))]

    def _recorder(self, name: str) -> RecorderState | None:
        with suppress(UsageError, msgspec.DecodeError, RecursionError):
            text = read_text(self.folder / _RECORDERS / name)
            return msgspec.json.decode(text, type=RecorderState)
        return None

    def alive_at(self) -> datetime | None:
        """Give the time of the last beat, unless the recorder that beats is known to be gone."""
        first = self._recorder(self.header.first_recorder)
        if not first or (first.pid_space == host.pid_space() and not _runs_here(first)):
            return None
        return moment(self.header.started_at) + timedelta(seconds=first.elapsed_s)

    def is_live(self) -> bool:
        name = self.header.first_recorder
        first = self._recorder(name)
        if not first or first.exit_code is not None:
            return False
        if first.pid_space == host.pid_space():
            return _runs_here(first)
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            time.sleep(BEAT_S / 10)
            if (now := self._recorder(name)) and now != first:
                return now.exit_code is None
        return False


def _runs_here(recorder: RecorderState) -> bool:
    return host.start_ticks(recorder.pid) == recorder.start_ticks


def sessions_in(folder: Path) -> list[Session]:
    """Open a session's folder, or each session in a spool. Any other folder has none."""
    headers = [folder / _HEADER, *sorted(folder.glob(f"[!.]*/{_HEADER}"))]
    return [Session(header.parent) for header in headers if header.is_file()]


def probe_name(recorder: str) -> str:
    """Name a recorder's copy of the probe. The files of the processes that load it begin so."""
    return f"probe-{recorder}"


def job_id() -> str | None:
    """Give what a scheduler or a launcher calls this job, on each of its hosts alike."""
    values = [os.environ[name] for name in _JOB_ID_VARIABLES if os.environ.get(name)]
    return re.sub(r"\W", "_", "_".join(values))[:100] or None


class Membership:
    """One recorder's place in a session."""

    def __init__(self, spool: Path, job: str, header: Header) -> None:
        self._name = header.first_recorder
        self._start = time.monotonic()
        self.state = RecorderState(
            name=self._name,
            run_id=header.run_id,
            rank=launched_rank(),
            pid_space=host.pid_space(),
            pid=os.getpid(),
            start_ticks=host.start_ticks(os.getpid()),
        )
        # A launcher starts one recorder for each rank or host, so a second one has another job.
        seat = os.fsencode(f"{host.boot_id()}/{self.state.rank}")
        self._seat = f"seat-{hashlib.blake2b(seat, digest_size=8).hexdigest()}"
        spool.mkdir(parents=True, exist_ok=True)
        self.session = self._join(spool, job, header)
        self.is_first = self.session.header.first_recorder == self._name
        self.probe = self.session.folder / f"{probe_name(self._name)}.zip"
        pack_probe(self.probe)

    def _join(self, spool: Path, job: str, header: Header) -> Session:
        numbers = (path.name.removeprefix(f"{job}-") for path in spool.glob(f"{job}-*"))
        number = max((int(text) for text in numbers if text.isdecimal()), default=1)
        while True:
            folder = spool / f"{job}-{number}"
            if self._create(folder, header):
                return Session(folder)
            with suppress(FileNotFoundError, FileExistsError, NotADirectoryError, UsageError):
                session = Session(folder)
                # The job will run code from this folder, so it must be the user's own.
                if folder.stat().st_uid == self._owner and session.is_live():
                    (folder / self._seat).mkdir()
                    self._write_state(folder)
                    return session
            number += 1

    def _create(self, folder: Path, header: Header) -> bool:
        """Make a session whole, or not at all. Returns false if that name is taken."""
        draft = folder.with_name(f".{secrets.token_hex(8)}")
        try:
            (draft / _RECORDERS).mkdir(parents=True)
            (draft / self._seat).mkdir()
            self._owner = draft.stat().st_uid  # NFS may map the user to another.
            (draft / _HEADER).write_bytes(msgspec.json.encode(header))
            (draft / _RECORDERS / self._name).write_bytes(msgspec.json.encode(self.state))
            draft.rename(folder)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if error.errno in (errno.EEXIST, errno.ENOTEMPTY) or folder.exists():
                return False
            raise
        return True

    def _write_state(self, folder: Path) -> None:
        self.state.elapsed_s = time.monotonic() - self._start
        write_text(folder / _RECORDERS / self._name, msgspec.json.encode(self.state).decode())

    def beat(self) -> None:
        with suppress(UsageError):
            if self.session.folder.exists():
                self._write_state(self.session.folder)

    def note_exit(self, exit_code: int) -> None:
        self.state.exit_code = exit_code
        self.beat()

    def recorders(self) -> list[RecorderState]:
        """List all recorders. This one's own state holds even if a full spool has not taken it."""
        others = [each for each in self.session.recorders() if each.name != self._name]
        return [self.state, *others]

    def await_others(self, most_s: float) -> None:
        deadline = time.monotonic() + most_s
        while time.monotonic() < deadline:
            if all(each.exit_code is not None for each in self.recorders()):
                return
            time.sleep(BEAT_S / 10)

    def leave(self) -> bool:
        """Say that this recorder is done. The last one to do so removes the session."""
        self.state.has_left = True
        self.beat()
        with suppress(OSError):
            if all(each.has_left for each in self.recorders()):
                shutil.rmtree(self.session.folder)
                return True
        return False
