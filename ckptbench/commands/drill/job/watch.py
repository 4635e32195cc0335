"""Follow one start of a job, and stop it safely if it saves elsewhere, hangs or fails."""

import time
from collections.abc import Iterator

from ckptbench.commands.drill.job.faults import PLACEHOLDER
from ckptbench.commands.drill.job.folder import TrialFolder
from ckptbench.commands.drill.job.history import Ended, Entry, History, Snapshot
from ckptbench.commands.drill.job.hosts.job import Job
from ckptbench.commands.drill.job.hosts.outside import linked_outside
from ckptbench.commands.drill.job.messages import Message, Waiting
from ckptbench.commands.drill.job.trialsave import TrialSave
from ckptbench.errors import RankError, UsageError, cause_of_death
from ckptbench.redaction import redact
from ckptbench.units import format_duration

_TICK_S = 0.05
_MOST_ERROR_CHARACTERS = 300
Heard = tuple[Waiting, TrialSave | None]


class HungError(RankError):
    """The job has been silent for the whole of `--hang-timeout`."""


class Watch:
    def __init__(self, job: Job, folder: TrialFolder, timeout_s: float) -> None:
        self.job, self.folder, self.timeout_s = job, folder, timeout_s
        self.history = History(folder.place)
        self._heard_s = time.monotonic()
        self.outlasts_command: set[int] = set()
        """Processes to wait for too, since a signal may end a shell before the ranks below it."""
        self._elsewhere: str | None = None
        self._open_elsewhere: set[tuple[int, int]] = set()

    def listen(self) -> Iterator[Heard | None]:
        """Yield each message, and `None` after a short silence, until the command has ended."""
        while (waiting := self.job.next(_TICK_S)) or self._is_running:
            self._stop_before_harm()
            if not waiting:
                self._check_silence()
                yield None
                continue
            self._heard_s = time.monotonic()
            heard = waiting, self._note(waiting.message)
            if self._elsewhere:
                self._stop_between_saves(waiting)
            else:
                yield heard
        self.end()

    def is_safe_to_strike(self) -> bool:
        """Look for a checkpoint that goes elsewhere, by a route that the probe does not know."""
        if self.job.victim:
            return False
        if not (self._elsewhere or self._open_elsewhere):
            self._elsewhere = self.job.written_elsewhere(self.history.weight_bytes)
        return not (self._elsewhere or self._open_elsewhere)

    def end(self) -> None:
        """Stop what is left of the job, and look once more at what it has written elsewhere."""
        self.job.freeze()
        self._stop_before_harm()
        self._elsewhere = self._elsewhere or self.job.written_elsewhere(self.history.weight_bytes)
        self._raise_if_elsewhere()

    def note_own_exit(self) -> None:
        self._add(Ended())

    def last_error(self) -> str:
        """Give the exception that ended the job, or else its last line of output."""
        job = self.job
        lines = (job.error or "").strip().splitlines() or job.output.strip().splitlines()[-1:]
        if any(line.startswith("Traceback") for line in lines):  # DCP wraps each rank's own.
            lines = lines[-1:]
        text = " ".join(" ".join(lines).split()).rstrip(":") or cause_of_death(job.exit_code or 0)
        text = redact(text.replace(self.folder.place, PLACEHOLDER))
        return text[:_MOST_ERROR_CHARACTERS] + "…" * (len(text) > _MOST_ERROR_CHARACTERS)

    @property
    def _is_running(self) -> bool:
        return self.job.exit_code is None or bool(self.outlasts_command & self.job.live_pids)

    def _note(self, message: Message) -> TrialSave | None:
        if message.file:
            return None
        if message.fault:
            raise UsageError(f"the job's state cannot be judged, as its {message.fault}")
        if message.kind == "leave":
            self._open_elsewhere.discard(message.call_key)
        elif message.kind == "enter" and self._saves_elsewhere(message):
            self._open_elsewhere.add(message.call_key)
            if self.history.steps:  # Before that a job may well fill a cache.
                self._elsewhere = self._elsewhere or message.place
        checkpoint = self._add(message)
        if self.history.has_unseen_steps:
            since = f" after step {self.history.steps:,}" if self.history.pids else ""
            raise UsageError(
                f"the job trains on, but no optimizer step was seen{since}. It may replay a "
                "captured graph or compile its optimizer's step, which the drill cannot follow. "
                "Turn that off for the drill"
            )
        self.job.set_training(bool(self.history.steps))
        if message.kind == "step":
            self._check_ranks()
            self._check_links()
        return checkpoint

    def _add(self, entry: Entry) -> TrialSave | None:
        save = self.history.note(entry)
        if self.history.needs_snapshot:
            names = map(self.folder.name_of, self.job.files_being_written())
            self.history.note(Snapshot(self.folder.listing(), sorted(filter(None, names))))
        return save

    def _stop_before_harm(self) -> None:
        """The call that would do the harm never runs. Other writes may end first."""
        if not (victim := self.job.victim):
            return
        while self.job.is_writing_outside():
            if (waiting := self.job.next(_TICK_S)) and waiting.message.kind != "step":
                waiting.answer()
        raise UsageError(
            f"the job was about to overwrite or remove {redact(victim)}, which is not in "
            f"{PLACEHOLDER}. The drill stopped the job first, and that file is unchanged. Make all "
            f"its saves go to {PLACEHOLDER}, and copy files there instead of linking or moving them"
        )

    def _check_links(self) -> None:
        """With no guard, a save through a link could not be stopped in time."""
        if not (self.job.is_guarded or self.folder.is_bucket) and (
            path := linked_outside(self.folder)
        ):
            raise UsageError(
                f"{redact(path)} is linked both in {PLACEHOLDER} and outside it, so a fault could "
                f"damage it. Make the job copy that file into {PLACEHOLDER} instead"
            )

    def _saves_elsewhere(self, message: Message) -> bool:
        if message.source and self.folder.name_of(message.source) is None:
            return False
        return bool(message.saves or message.writes) and message.is_elsewhere

    def _stop_between_saves(self, waiting: Waiting) -> None:
        """Let the save to the other place end as it would without us."""
        is_over = all(each.is_complete for each in self.history.saves) and not self._open_elsewhere
        is_still_open = self._elsewhere in self.job.files_being_written()
        if waiting.message.kind == "step" and is_over and not is_still_open:
            self._raise_if_elsewhere()
        waiting.answer()

    def _raise_if_elsewhere(self) -> None:
        if self._elsewhere:
            raise UsageError(
                f"the job saved to {redact(self._elsewhere)}, which is not in {PLACEHOLDER}. The "
                "drill let that save end, and stopped the job. Make all its saves go to "
                f"{PLACEHOLDER}"
            )

    def _check_ranks(self) -> None:
        history = self.history
        world_size = (history.identity.world_size or 1) if history.identity else 1
        lacks_ranks = history.completed and world_size > len(history.pids)
        if lacks_ranks and world_size > self.job.process_count():
            raise UsageError(
                f"the job has {world_size} ranks, and the drill reaches only {len(history.pids)}. "
                "Put srun or mpirun in the command itself, or start a drill on each host"
            )

    def _check_silence(self) -> None:
        if time.monotonic() - self._heard_s > self.timeout_s:
            self._raise_if_elsewhere()
            steps = self.history.steps
            what = f"after step {steps:,} it made no step" if steps else "it made no first step"
            raise HungError(f"{what} within {format_duration(self.timeout_s)}")
