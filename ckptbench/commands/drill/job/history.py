"""One start of a drilled job, as the entries that were heard and what follows from them.

It asks nothing of the job or the folder, so a stored history gives the same answers again.
"""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from ckptbench.commands.drill.job.folder import Listing, name_in
from ckptbench.commands.drill.job.messages import Message, State
from ckptbench.commands.drill.job.trialsave import TrialSave, Write
from ckptbench.jobs.attempts import Attempt, attempts_of
from ckptbench.jobs.events import DummySteps, Identity, ProcessLog
from ckptbench.jobs.saves import SaveCalls, saves_of
from ckptbench.jobs.selection import CHECKPOINT_SHARE, Kind, kind_of
from ckptbench.probe.call import Role

LEAST_SHARE_OF_WEIGHTS = 0.25
"""Less than this is no save of the model."""
_SMALL_SAVES_TO_COUNT = 3
"""After as many saves with no room for the optimizer's state, they are taken for all it has."""
_SAVES_WITH_NO_STEP = 3


class Snapshot(Struct, tag=True):
    """The folder, when the history asked for it."""

    files: Listing
    being_written: list[str]


class Ended(Struct, tag=True):
    """The job has ended well by itself."""


Entry = Message | Snapshot | Ended


class History:
    def __init__(self, folder: str, entries: Iterable[Entry] = ()) -> None:
        self.folder = folder
        self.entries: list[Entry] = []
        self.steps = 0
        self.pids: dict[int, int] = {}
        """Each rank's training process."""
        self.states: dict[tuple[int, int], list[tuple[int, State]]] = defaultdict(list)
        """By rank and slot, each state with its step."""
        self.saves: list[TrialSave] = []
        """All of them, large or small."""
        self.weight_bytes = 0
        self.has_unseen_steps = False
        self._logs: dict[int, ProcessLog] = defaultdict(ProcessLog)
        self._listing: Listing = {}
        """The folder, as it was when no save was last in progress."""
        self._state_bytes = 0
        """The weights and the optimizers' states of all ranks, with replicas counted once."""
        self._sizes_by_step: dict[int, dict[str, int]] = defaultdict(dict)
        self._has_ended = self._writes_beside_steps = False
        self._entered_steps: dict[int, int] = {}
        self._step_to_look_at: int | None = None
        self._save_of: dict[tuple[int, int], TrialSave] = {}
        """By the process and the number of each outermost call."""
        self._open: dict[tuple[int, int], tuple[TrialSave, Write | None]] = {}
        for entry in entries:
            self.note(entry)

    @property
    def attempts(self) -> list[Attempt]:
        return attempts_of(list(self._logs.values()))

    @property
    def identity(self) -> Identity | None:
        return next((self._logs[pid].identity for pid in self.pids.values()), None)

    @property
    def stacks(self) -> set[str]:
        acts = (act for each in self.saves for act in each.calls.saves)
        return {name for act in acts for name in (act.call.stack, *act.call.stacks)}

    @property
    def traits(self) -> set[str]:
        return {name for log in self._logs.values() for call in log.calls for name in call.traits}

    @property
    def completed(self) -> list[TrialSave]:
        ended = [each for each in self.saves if each.is_complete and not each.has_failed]
        ended = [each for each in ended if each.size_bytes >= self._least_bytes]
        largest = max((each.size_bytes for each in ended), default=0)
        may_save_more = len(ended) < _SMALL_SAVES_TO_COUNT and not self._has_ended
        if may_save_more and largest < CHECKPOINT_SHARE * self._state_bytes:
            return []
        kinds = {each: kind_of(each.size_bytes, largest, self._state_bytes) for each in ended}
        return [each for each in ended if kinds[each] is Kind.CHECKPOINT]

    @property
    def owed(self) -> list[TrialSave]:
        """The checkpoints that the job may count on.

        It learns of a background save's end only when it asks, as it does before the next one.
        That may happen inside the next save's call, so it counts once that writes or returns.
        """
        under_way = [each for each in self.saves if each.is_under_way]
        newest = under_way[-1] if under_way and not self._has_ended else None
        return [each for each in self.completed if not (each is newest and each.in_background)]

    @property
    def needs_snapshot(self) -> bool:
        return bool(self._ended_saves()) or self._step_to_look_at is not None

    def note(self, entry: Entry) -> TrialSave | None:
        """Take an entry in. Returns the save to which a message's call belongs."""
        self.entries.append(entry)
        match entry:
            case Snapshot():
                self._note_snapshot(entry)
            case Ended():
                self._has_ended = True
            case Message():
                return self._note_message(entry)
        return None

    def changed_files(self, now: Listing) -> Listing:
        known = set(self._listing.values())
        return {name: file for name, file in now.items() if file not in known}

    @property
    def _least_bytes(self) -> float:
        return max(LEAST_SHARE_OF_WEIGHTS * self.weight_bytes, 1)

    def _note_message(self, message: Message) -> TrialSave | None:
        log = self._logs[message.pid]
        if message.kind == "leave" and message.is_outermost:
            log.drop_open_call(message.number)
        for event in message.events:
            log.add(event)
            if isinstance(event, DummySteps):
                self._forget_steps(message.rank)
        for state in message.states:
            self.states[message.rank, state.slot].append((message.step, state))
            self.weight_bytes = max(self.weight_bytes, state.weight_bytes)
        if message.is_outermost and self.steps:
            self._group_calls()
        if message.kind == "step":
            self._note_step(message)
        elif message.kind == "stepped":
            self.steps = max(self.steps, message.step)
            # A compiled optimizer shows only after its step, which is too late for a fingerprint.
            self.has_unseen_steps |= message.rank not in self.pids
            self._note_sizes(message)
        elif message.kind == "enter":
            return self._enter(message)
        elif message.kind == "leave" and message.call_key in self._open:
            return self._leave(message)
        return None

    def _group_calls(self) -> None:
        """Apply a recording's rules to the calls so far. A save stays the same as it grows."""
        saves = [each for each in self.saves if not each.calls.acts]
        save_of: dict[tuple[int, int], TrialSave] = {}
        for calls in (each for a in self.attempts for each in saves_of(a) if each.step):
            keys = [
                (act.log.description.pid, act.call.number)
                for act in calls.acts
                if act.log.description
            ]
            known = (self._save_of[key] for key in keys if key in self._save_of)
            save = next((each for each in known if each not in saves), None) or TrialSave(calls)
            save.calls = calls
            saves.append(save)
            save_of |= dict.fromkeys(keys, save)
        self.saves, self._save_of = sorted(saves, key=lambda each: each.step), save_of
        past_last_step = sum(each.calls.is_past_last_step for each in saves)
        self.has_unseen_steps |= past_last_step >= _SAVES_WITH_NO_STEP

    def _forget_steps(self, rank: int) -> None:
        self.steps = 0
        self._entered_steps.pop(rank, None)
        for key in [key for key in self.states if key[0] == rank]:
            del self.states[key]

    def _note_sizes(self, message: Message) -> None:
        sizes = self._sizes_by_step[message.step]
        for state in message.states:
            sizes |= {state.weights: state.weight_bytes, state.optimizer: state.optimizer_bytes}
        self._state_bytes = max(self._state_bytes, sum(sizes.values()))
        self._sizes_by_step.pop(message.step - 2, None)

    def _note_step(self, message: Message) -> None:
        self.pids[message.rank] = message.pid
        is_first_optimizer = all(state.slot == 0 for state in message.states)
        for each in self.saves:
            if message.step > each.step or (is_first_optimizer and message.step == each.step):
                each.left_by.add(message.rank)
        before = min(self._entered_steps.values(), default=-1)
        self._entered_steps[message.rank] = message.step
        has_moved_on = min(self._entered_steps.values()) > before
        if has_moved_on and all(each.is_complete for each in self.saves):
            self._step_to_look_at = message.step

    def _enter(self, message: Message) -> TrialSave | None:
        if message.source and name_in(self.folder, message.place) is None:
            return None
        save = self._save_of.get((message.pid, message.number))
        call = self._logs[message.pid].open_calls.get(message.number)
        if not save and call and call.role is Role.WAIT:
            save = next((each for each in self.saves if each.is_in_flight), None)
        if not save:
            return None
        write = Write(message.rank, message.place or "") if message.writes else None
        if write:
            save.writes.append(write)
        if message.saves or (write and message.in_background):  # An upload may come steps later.
            save.is_complete = False
        if message.saves and not message.in_background:
            save.left_by.discard(message.rank)
        save.open_waits += message.role is Role.WAIT
        self._open[message.call_key] = save, write
        return save

    def _leave(self, message: Message) -> TrialSave:
        save, write = self._open.pop(message.call_key)
        save.open_waits -= message.role is Role.WAIT
        save.ended_s = message.at_s
        if write:
            write.has_ended, write.size_bytes = True, message.size_bytes
        return save

    def _ended_saves(self) -> list[TrialSave]:
        """List those that every rank has left, or at the job's end that wrote as much as usual."""
        idle = [each for each in self.saves if not (each.is_complete or each.is_in_flight)]
        if self._has_ended:
            usual_writes = len(self.completed[-1].writes) if self.completed else 0
            return [each for each in idle if each.ended_writes >= usual_writes]
        return [each for each in idle if each.left_by >= self.pids.keys()]

    def _note_snapshot(self, snapshot: Snapshot) -> None:
        now, step = snapshot.files, self._step_to_look_at
        self._step_to_look_at = None
        for save in self._ended_saves():
            # In a bucket, a file that is written again looks as it did.
            names = (name_in(self.folder, write.place) for write in save.writes)
            rewritten = {name: now[name] for name in names if name and name in now}
            self._settle(save, now, self.changed_files(now) | rewritten)
        if step is not None:
            self._look_for_unseen_save(step, snapshot)

    def _look_for_unseen_save(self, step: int, snapshot: Snapshot) -> None:
        """Notice a save by a route that the probe does not know, from the files that it left."""
        changed, save = self.changed_files(snapshot.files), None
        if step and sum(file.size_bytes for file in changed.values()) >= self._least_bytes:
            if max(changed, key=lambda name: changed[name].size_bytes) in snapshot.being_written:
                self._writes_beside_steps = True
                return
            calls = SaveCalls(self.attempts[-1], step)
            save = TrialSave(calls, is_written_beside_steps=self._writes_beside_steps)
            self.saves.append(save)
        self._settle(save, snapshot.files, changed)

    def _settle(self, save: TrialSave | None, now: Listing, changed: Listing) -> None:
        self._listing = now
        for each in self.saves:
            each.follow_renames(now)
        if save:
            save.files |= changed
            save.is_complete = True
