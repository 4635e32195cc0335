"""Run the job once, and note the folder's state before each of its changes."""

import os
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptbench.commands.drill.job.crashpoints.states import FolderState, Stash
from ckptbench.commands.drill.job.faults import PlannedFault
from ckptbench.commands.drill.job.messages import FileCall, Message
from ckptbench.commands.drill.job.moments import Decision, Moment
from ckptbench.commands.drill.job.trialsave import TrialSave
from ckptbench.commands.drill.job.watch import Watch

_QUIET_S, _LONGEST_SPIN_S = 0.25, 5.0
"""A rank that waits for another sleeps, or on a GPU spins."""
_STEPS_AFTER = 3


class Operation(NamedTuple):
    rank: int
    call: FileCall
    before: FolderState
    entries: int
    """How much of the job's history had passed."""


@dataclass
class Cycle:
    """All that happens from one checkpoint's completion to the next's."""

    start: FolderState
    operations: list[Operation] = field(default_factory=list)
    end: FolderState | None = None
    entries: int = 0

    @property
    def has_retention(self) -> bool:
        assert self.end
        largest = max((node.size_bytes for node in self.start.nodes.values()), default=0)
        kept = {node.content for node in self.end.nodes.values()}
        return any(
            n.size_bytes == largest and n.content not in kept for n in self.start.nodes.values()
        )


class Capture(Moment):
    """One rank lags: each of its changes waits until the others have done all that they can."""

    def __init__(
        self,
        plan: PlannedFault,
        watch: Watch,
        stash: Stash,
        *,
        lags_first_rank: bool,
        most_cycles: int,
    ) -> None:
        super().__init__(plan, watch)
        self._job, self._stash = watch.job, stash
        self._lags_first_rank, self._most_cycles = lags_first_rank, most_cycles
        self._cycles: list[Cycle] = []
        self._completed = self._last_step = 0
        self._waiting: set[int] = set()
        """The lagging rank's changes that are held."""
        self._changed_s = self._busy_s = 0.0

    @property
    def lagging_rank(self) -> int | None:
        ranks = sorted(self._history.pids)
        return None if len(ranks) < 2 else ranks[0 if self._lags_first_rank else -1]

    @property
    def cycle(self) -> Cycle | None:
        """The first whole cycle in which an older checkpoint is deleted, or else the first."""
        whole = [each for each in self._cycles if each.end]
        return next((each for each in whole if each.has_retention), whole[0] if whole else None)

    def check_patience(self) -> None:
        return

    def decide(self, message: Message, checkpoint: TrialSave | None) -> Decision:
        self.follow_saves()
        if message.file:
            return self._at_a_change(message, message.file)
        if message.kind != "step":
            return Decision.GO
        if self._waiting and message.rank != self.lagging_rank:
            return Decision.HOLD
        return Decision.STRIKE if 0 < self._last_step <= message.step else Decision.GO

    def follow_saves(self) -> None:
        history = self._history
        if self._last_step or history.steps < self._plan.first_step:
            return
        if (completed := len(history.completed)) == self._completed:
            return
        self._completed, state = completed, self._stash.snapshot()
        if self._cycles:
            self._cycles[-1].end, self._cycles[-1].entries = state, len(history.entries)
        if self._cycles and (
            self._cycles[-1].has_retention or len(self._cycles) == self._most_cycles
        ):
            self._last_step = history.steps + _STEPS_AFTER
        else:
            self._cycles.append(Cycle(state))
            self._job.hold_file_calls(True)

    def _at_a_change(self, message: Message, call: FileCall) -> Decision:
        is_noted = not self._last_step
        if is_noted and message.rank == self.lagging_rank and call.kind != "sync":
            self._waiting.add(id(message))
            if not self._have_others_stopped(message.at_s):
                return Decision.HOLD
        elif message.rank != self.lagging_rank:
            self._changed_s = time.monotonic()
        self._waiting.discard(id(message))
        if is_noted:
            operation = Operation(
                message.rank, call, self._stash.snapshot(), len(self._history.entries)
            )
            self._cycles[-1].operations.append(operation)
        if call.kind == "open" and not call.flags & (os.O_APPEND | os.O_EXCL):
            self._stash.before_overwriting(call.name)
        return Decision.GO

    def _have_others_stopped(self, since_s: float) -> bool:
        now_s, changed_s = time.monotonic(), max(self._changed_s, since_s)
        others = [pid for rank, pid in self._history.pids.items() if rank != self.lagging_rank]
        if self._job.any_is_busy(others) and (
            now_s - changed_s < _LONGEST_SPIN_S or self._is_writing()
        ):
            self._busy_s = now_s
        return now_s - max(self._busy_s, changed_s) > _QUIET_S

    def _is_writing(self) -> bool:
        """A log that was open all along is no sign of a save."""
        names = set(map(self._folder.name_of, self._job.files_being_written()))
        opened = (each for each in self._cycles[-1].operations if each.rank != self.lagging_rank)
        return any(each.call.name in names for each in opened)
