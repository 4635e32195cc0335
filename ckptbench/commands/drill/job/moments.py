"""The moments at which a drill strikes. The checkpoint before shows where they will come."""

import math
import re
import time
from enum import Enum, auto
from itertools import pairwise

from ckptbench.commands.drill.job.faults import PlannedFault, SkippedError
from ckptbench.commands.drill.job.messages import Limit, Message
from ckptbench.commands.drill.job.trialsave import TrialSave
from ckptbench.commands.drill.job.watch import Watch
from ckptbench.units import counted

_MOST_SAVES = 4
_LONGEST_HOLD_S, _LONGEST_WAIT_S = 3.0, 60.0
IN_FOREGROUND = "the job does not save in the background"


class Decision(Enum):
    GO = auto()
    HOLD = auto()
    """Let the sender wait, and decide again."""
    STRIKE = auto()


class Moment:
    def __init__(self, plan: PlannedFault, watch: Watch) -> None:
        self._plan, self._history, self._folder = plan, watch.history, watch.folder
        self._is_guarded = watch.job.is_guarded
        self.limits: dict[int, Limit] = {}
        """By process."""
        self.unreached: str | None = None
        """Why a fault among checkpoints with numbers of two lengths was left out."""

    def decide(self, message: Message, checkpoint: TrialSave | None) -> Decision:
        """Decide what happens to the sender. `checkpoint` is the one to which its call belongs."""
        raise NotImplementedError

    def check_patience(self) -> None:
        later = [each for each in self._history.completed if each.step >= self._plan.first_step]
        if len(later) >= _MOST_SAVES and not any(each.is_in_flight for each in self._history.saves):
            raise SkippedError(self.why_not())

    def why_not(self) -> str:
        return f"that moment did not come in {counted(len(self._history.completed), 'save')}"

    def _before(self, checkpoint: TrialSave | None) -> TrialSave | None:
        """Give the checkpoint before this one, if this one may be struck."""
        if not checkpoint or checkpoint.step < self._plan.first_step:
            return None
        earlier = [each for each in self._history.owed if each is not checkpoint]
        return earlier[-1] if earlier else None


class _BetweenSaves(Moment):
    steps_after_a_save = 2

    def decide(self, message: Message, checkpoint: TrialSave | None) -> Decision:
        saves = self._history.saves
        if message.kind != "step" or not self._is_due(message.step):
            return Decision.GO
        if any(each.is_in_flight and not each.needs_training_loop for each in saves):
            is_behind = message.step >= saves[-1].step and saves[-1].in_background
            return Decision.HOLD if is_behind else Decision.GO
        return Decision.STRIKE if all(each.is_complete for each in saves) else Decision.GO

    def _is_due(self, step: int) -> bool:
        history = self._history
        if self._plan.first_step and self.steps_after_a_save:
            return step >= self._plan.first_step
        saves = [each for each in history.saves if each in history.completed or each.is_in_flight]
        if len(saves) < 2 or saves[-1].step < self._plan.first_step:
            return False
        gap = saves[-1].step - saves[-2].step
        return step >= saves[-1].step + min(self.steps_after_a_save, gap - 1)


class _AtMoreDigits(_BetweenSaves):
    """If that comes soon, only once the newest checkpoint's number has one more digit.

    A job that compares its checkpoints' names as text then picks the wrong one.
    """

    def _is_due(self, step: int) -> bool:
        if not super()._is_due(step):
            return False
        saves = self._history.completed
        if len(saves) < 2 or any(a.name > b.name for a, b in pairwise(saves)):
            return True
        numbers = zip(*(re.findall(r"\d+", each.name) for each in saves[-2:]), strict=False)
        rising = [(int(old), new) for old, new in numbers if int(new) > int(old)]
        if not rising or rising[-1][1].startswith("0"):
            return True
        old, new = rising[-1]
        wanted = math.ceil((10 ** len(new) - int(new)) / (int(new) - old))
        if (
            wanted <= _MOST_SAVES
            and wanted * (saves[-1].ended_s - saves[-2].ended_s) <= _LONGEST_WAIT_S
        ):
            return False
        self.unreached = (
            f"its checkpoints' numbers gain a digit only after {counted(wanted, 'more save')}"
        )
        return True

    def check_patience(self) -> None:
        if len(self._history.completed) > 2 * _MOST_SAVES:
            super().check_patience()


class _AfterASave(_BetweenSaves):
    steps_after_a_save = 0


class _InASave(Moment):
    share: float
    """How much of the largest file is written, in a save whose calls cannot be seen."""

    def decide(self, message: Message, checkpoint: TrialSave | None) -> Decision:
        owed = self._history.owed
        if owed and not owed[-1].writes:
            self._limit_between_steps(message, owed[-1])
        elif checkpoint and message.writes and (before := self._before(checkpoint)):
            return self._at_a_write(message, checkpoint, before)
        return Decision.GO

    def _at_a_write(self, message: Message, now: TrialSave, before: TrialSave) -> Decision:
        raise NotImplementedError

    def _can_limit(self, rank: int) -> bool:
        is_its_rank = self._plan.rank in (None, rank)
        can_cut = self._is_guarded and not self._folder.is_bucket
        return is_its_rank and self._plan.fault == "kill" and can_cut

    def _limit_between_steps(self, message: Message, before: TrialSave) -> None:
        if not self._can_limit(self._plan.rank or 0):
            raise SkippedError("the job saves by calls that the probe does not know")
        if message.kind == "step":
            self.limits.pop(message.pid, None)
        is_due = message.kind == "stepped" and message.step >= self._plan.first_step
        if is_due and self._can_limit(message.rank):
            largest = max(file.size_bytes for file in before.files.values())
            self.limits[message.pid] = Limit(int(self.share * largest), from_next_open=True)


class _Start(_InASave):
    share = 0.05

    def _at_a_write(self, message: Message, now: TrialSave, before: TrialSave) -> Decision:
        return Decision.STRIKE


class _Middle(_InASave):
    """Half-way through the last of the large files. In a bucket, just before that file."""

    share = 0.5

    def _at_a_write(self, message: Message, now: TrialSave, before: TrialSave) -> Decision:
        if message.kind == "leave":
            self.limits.pop(message.pid, None)
            return Decision.GO
        writes = before.writes_of(self._plan.rank or 0) or before.writes
        largest = max(write.size_bytes for write in writes)
        aim = [write for write in writes if write.size_bytes >= largest / 2][-1]
        number = [write is aim for write in before.writes_of(aim.rank)].index(True) + 1
        if message.rank != aim.rank or len(now.writes_of(aim.rank)) != number:
            return Decision.GO
        if not (self._can_limit(aim.rank) and aim.size_bytes):
            return Decision.STRIKE
        self.limits[message.pid] = Limit(int(self.share * aim.size_bytes))
        return Decision.GO


class _End(_InASave):
    """After the last file of tensors, and before whatever commits the checkpoint."""

    share = 0.95

    def _at_a_write(self, message: Message, now: TrialSave, before: TrialSave) -> Decision:
        is_last = message.kind == "leave" and now.ended_writes >= len(before.writes)
        return Decision.STRIKE if is_last else Decision.GO


class _InBackground(Moment):
    """The writer is held back until training has gone on, with whatever it does after a save."""

    def decide(self, message: Message, checkpoint: TrialSave | None) -> Decision:
        history = self._history
        if history.completed and not any(each.in_background for each in history.saves):
            raise SkippedError(IN_FOREGROUND)
        newest = history.saves[-1] if history.saves else None
        if not (newest and newest.in_background and newest.is_in_flight and self._before(newest)):
            return Decision.GO
        if message.kind == "step" and message.step > newest.step:
            return Decision.STRIKE
        if checkpoint is newest and message.in_background and message.writes:
            waits_for_it = time.monotonic() - message.at_s > _LONGEST_HOLD_S
            return Decision.STRIKE if waits_for_it else Decision.HOLD
        return Decision.GO


class _Deleting(Moment):
    """As soon as an older checkpoint has lost a file."""

    def __init__(self, plan: PlannedFault, watch: Watch) -> None:
        super().__init__(plan, watch)
        self._gone_early: list[TrialSave] = []

    def decide(self, message: Message, checkpoint: TrialSave | None) -> Decision:
        older = [each for each in self._history.completed if each not in self._gone_early]
        if not older or message.kind not in ("enter", "leave", "step"):
            return Decision.GO
        listing = self._folder.listing()
        gone = [each for each in older if each.has_lost_a_file_in(listing)]
        if gone and self._history.steps >= self._plan.first_step:
            return Decision.STRIKE
        self._gone_early += gone
        return Decision.GO

    def why_not(self) -> str:
        saves = counted(len(self._history.completed), "save")
        return f"the job deleted no older checkpoint in {saves}"


MOMENTS: dict[str, type[Moment]] = {
    "step": _BetweenSaves,
    "save-start": _Start,
    "mid-save": _Middle,
    "before-commit": _End,
    "background": _InBackground,
    "delete": _Deleting,
    "after-save": _AfterASave,
}


def moment_for(plan: PlannedFault, watch: Watch) -> Moment:
    return (_AtMoreDigits if plan.awaits_more_digits else MOMENTS[plan.when])(plan, watch)
