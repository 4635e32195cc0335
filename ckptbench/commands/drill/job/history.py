"""What a job has done since its start: its steps, its states and its checkpoints."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from ckptbench.commands.drill.job.checkpoint import Checkpoint, Write, pattern_of
from ckptbench.commands.drill.job.folder import Listing, TrialFolder
from ckptbench.commands.drill.job.messages import Identity, Message, State
from ckptbench.probe.call import SYNCING, Role
from ckptbench.probe.stacks import DEEPSPEED, MEGATRON

_LEAST_SHARE_OF_WEIGHTS = 0.25
_LEAST_SHARE_OF_LARGEST = 0.6
"""A smaller save, such as the best model's weights alone, is not one to resume from."""
_SMALL_SAVES_TO_COUNT = 3
"""After as many saves with no room for the optimizer's state, they are taken for all it has."""
_LEAST_PAUSE_S, _REPEATS_WITH_NO_STEP = 0.05, 3
_COMMITTED_BY_THE_TRAINER = (MEGATRON.name, DEEPSPEED.name)
"""Their background saves end with a call of the training loop, and not with their last file."""


class History:
    def __init__(self, folder: TrialFolder, being_written: Callable[[], set[str]]) -> None:
        self._folder, self._being_written = folder, being_written
        self.steps = 0
        self.pids: dict[int, int] = {}
        """Each rank's training process."""
        self.identity: Identity | None = None
        self.stacks: set[str] = set()
        self.traits: dict[str, str] = {}
        self.states: dict[tuple[int, int], list[tuple[int, State]]] = defaultdict(list)
        """By rank and slot, each state with its step."""
        self.saves: list[Checkpoint] = []
        """All of them, large or small."""
        self.listing: Listing = {}
        """The folder, as it was when no save was last in progress."""
        self.weight_bytes = 0
        self._state_bytes = 0
        """The weights and the optimizers' states of all ranks, with replicas counted once."""
        self._sizes_by_step: dict[int, dict[str, int]] = defaultdict(dict)
        self.has_unseen_steps = False
        self._repeats: Counter[object] = Counter()
        self._began_s: dict[int, float] = {}
        self._ended_s: dict[int, float] = {}
        self._has_ended = False
        self._writes_beside_steps = False
        self._entered_steps: dict[int, int] = {}
        self._calls: dict[tuple[int, int], tuple[Checkpoint, Write | None]] = {}

    @property
    def completed(self) -> list[Checkpoint]:
        ended = [each for each in self.saves if each.is_complete and not each.has_failed]
        ended = [each for each in ended if each.size_bytes >= self._least_bytes]
        largest = max((each.size_bytes for each in ended), default=0)
        may_save_more = len(ended) < _SMALL_SAVES_TO_COUNT and not self._has_ended
        if may_save_more and largest < _LEAST_SHARE_OF_LARGEST * self._state_bytes:
            return []
        # The largest may be a checkpoint together with its copy as the best one.
        least = min(_LEAST_SHARE_OF_LARGEST * largest, self._state_bytes)
        return [each for each in ended if each.size_bytes >= least]

    @property
    def owed(self) -> list[Checkpoint]:
        """The checkpoints that the job may count on.

        It learns of a background save's end only when it asks, as it does before the next one.
        """
        return [c for c in self.completed if not c.in_background or c is not self.saves[-1]]

    def note(self, message: Message) -> Checkpoint | None:
        """Take a message in. Returns the checkpoint to which its call belongs."""
        for state in message.states:
            self.states[message.rank, state.slot].append((message.step, state))
            self.weight_bytes = max(self.weight_bytes, state.weight_bytes)
        checkpoint = None
        if message.kind == "step":
            self._note_step(message)
        elif message.kind == "stepped":
            self.steps = max(self.steps, message.step)
            # A compiled optimizer shows only after its step, which is too late for a fingerprint.
            self.has_unseen_steps |= message.rank not in self.pids
            self._note_sizes(message)
        elif message.kind == "dummy-steps":
            self._forget_steps(message.rank)
        elif message.kind == "enter" and self.steps:
            checkpoint = self._enter(message)
        elif message.kind == "leave" and message.call_key in self._calls:
            checkpoint = self._leave(message)
        self._complete(each for each in self.saves if each.left_by >= self.pids.keys())
        return checkpoint

    def note_own_exit(self) -> None:
        """Count the last save of a job that ended by itself, if it wrote as much as usual."""
        self._has_ended = True
        usual_writes = len(self.completed[-1].writes) if self.completed else 0
        self._complete(each for each in self.saves if each.ended_writes >= usual_writes)
        for each in self.saves:
            each.in_background = False

    def changed_files(self) -> tuple[Listing, Listing]:
        """List the folder. Returns all its files, and those written since `listing`."""
        now, known = self._folder.listing(), set(self.listing.values())
        return now, {name: file for name, file in now.items() if file not in known}

    @property
    def _least_bytes(self) -> float:
        return max(_LEAST_SHARE_OF_WEIGHTS * self.weight_bytes, 1)

    def _forget_steps(self, rank: int) -> None:
        self.steps = 0
        self._entered_steps.pop(rank, None)
        for key in [key for key in self.states if key[0] == rank]:
            del self.states[key]

    def _note_repeat(self, message: Message) -> None:
        """Steps are unseen if a rank keeps saving the same tensors, with pauses between."""
        key = message.pid, message.step, pattern_of(message.place or ""), message.layouts
        paused_s = self._began_s[message.pid] - self._ended_s.get(message.pid, 0.0)
        self._ended_s[message.pid] = message.at_s
        self._repeats[key] += paused_s > _LEAST_PAUSE_S or not self._repeats[key]
        self.has_unseen_steps |= self._repeats[key] >= _REPEATS_WITH_NO_STEP

    def _note_sizes(self, message: Message) -> None:
        sizes = self._sizes_by_step[message.step]
        for state in message.states:
            sizes |= {state.weights: state.weight_bytes, state.optimizer: state.optimizer_bytes}
        self._state_bytes = max(self._state_bytes, sum(sizes.values()))
        self._sizes_by_step.pop(message.step - 2, None)

    def _note_step(self, message: Message) -> None:
        self.pids[message.rank], self.identity = message.pid, message.identity
        is_first_optimizer = all(state.slot == 0 for state in message.states)
        for each in self.saves:
            if message.step > each.step or (is_first_optimizer and message.step == each.step):
                each.left_by.add(message.rank)
        before = min(self._entered_steps.values(), default=-1)
        self._entered_steps[message.rank] = message.step
        has_moved_on = min(self._entered_steps.values()) > before
        if has_moved_on and all(each.is_complete for each in self.saves):
            self._look_for_unseen_save(message.step)

    def _look_for_unseen_save(self, step: int) -> None:
        """Notice a save by a route that the probe does not know, from the files that it left."""
        now, changed = self.changed_files()
        if step and sum(file.size_bytes for file in changed.values()) >= self._least_bytes:
            largest = max(changed, key=lambda name: changed[name].size_bytes)
            if largest in map(self._folder.name_of, self._being_written()):
                self._writes_beside_steps = True
                return
            self.saves.append(Checkpoint(step, in_background=self._writes_beside_steps))
            self._settle(self.saves[-1], now, changed)
        else:
            self._settle(None, now, changed)

    def _enter(self, message: Message) -> Checkpoint | None:
        if message.source and self._folder.name_of(message.place) is None:
            return None
        checkpoint = self._checkpoint_of(message)
        if not checkpoint:
            return None
        write = Write(message.rank, message.place or "") if message.writes else None
        if write:
            checkpoint.writes.append(write)
            checkpoint.is_complete &= not message.in_background  # An upload may come steps later.
        if message.saves:
            if message.is_outermost:
                self._began_s[message.pid] = message.at_s
            self.stacks.add(message.stack)
            checkpoint.in_background |= message.in_background
            checkpoint.is_complete = False
            if not message.in_background:
                checkpoint.left_by.discard(message.rank)
        checkpoint.open_calls += 1
        self._calls[message.call_key] = checkpoint, write
        return checkpoint

    def _checkpoint_of(self, message: Message) -> Checkpoint | None:
        newest = self.saves[-1] if self.saves else None
        if message.in_background or message.role is Role.WAIT:
            if in_flight := [each for each in self.saves if each.is_in_flight]:
                return in_flight[0]
            # The job's own thread writes one file after another, while the steps go on.
            # A save that wrote nothing has left its files to that thread.
            if newest and (newest.in_background or not (newest.writes or newest.files)):
                is_repeat = newest.has_written_like(message.rank, message.place or "")
                if not (message.saves and is_repeat):
                    return newest
        elif found := [each for each in self.saves if each.step == message.step]:
            return found[-1]
        if not (message.saves or message.writes):
            return None
        self.saves.append(Checkpoint(message.step or self.steps))
        return self.saves[-1]

    def _leave(self, message: Message) -> Checkpoint:
        checkpoint, write = self._calls.pop(message.call_key)
        checkpoint.open_calls -= 1
        checkpoint.ended_s = message.at_s
        self.traits |= message.traits
        checkpoint.has_failed |= message.has_failed and message.saves
        checkpoint.has_synced |= message.phase == SYNCING
        if write:
            write.has_ended, write.size_bytes = True, message.size_bytes
        if not message.is_outermost:
            return checkpoint
        if message.saves and not message.in_background:
            self._note_repeat(message)
        if message.saves and message.is_pending:
            checkpoint.pending += 1
            checkpoint.in_background = True
            checkpoint.needs_trainer |= not self.stacks.isdisjoint(_COMMITTED_BY_THE_TRAINER)
        elif message.role is Role.WAIT and message.completes and checkpoint.pending:
            checkpoint.pending -= 1
        elif message.saves and message.in_background and message.stack != DEEPSPEED.name:
            # It may end before the call that started it. A thread of the job's own has none.
            checkpoint.pending -= bool(checkpoint.pending > 0 or checkpoint.open_calls)
        if not checkpoint.open_calls:  # No call is left that could own such an early end.
            checkpoint.pending = max(checkpoint.pending, 0)
        return checkpoint

    def _complete(self, candidates: Iterable[Checkpoint]) -> None:
        for each in list(candidates):
            if not (each.is_complete or each.is_in_flight):
                now, changed = self.changed_files()
                # In a bucket, a file that is written again looks as it did.
                names = (self._folder.name_of(write.place) for write in each.writes)
                changed |= {name: now[name] for name in names if name and name in now}
                self._settle(each, now, changed)

    def _settle(self, checkpoint: Checkpoint | None, now: Listing, changed: Listing) -> None:
        self.listing = now
        for each in self.saves:
            each.follow_renames(now)
        if checkpoint:
            checkpoint.files |= changed
            checkpoint.is_complete = True
