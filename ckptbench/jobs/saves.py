"""Gather an attempt's calls into saves: all calls of all ranks between the same two steps."""

import math
import re
import statistics
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter

from ckptbench.jobs.attempts import Act, Attempt, Rank
from ckptbench.jobs.events import Command, CommandEnd, SlowWrite
from ckptbench.probe.call import COPYING, DELETING, Role
from ckptbench.probe.stacks import STACKS

# A thread that goes on within this time is still at the same checkpoint.
_MOST_PAUSE_S = 0.05
_STEPS_FOR_A_PAUSE = 10
_DIGITS = re.compile(r"\d+")

_Key = tuple[int, int]
"""The steps that were seen, and the number of the checkpoint among those with no step between."""
_Where = tuple[Rank, str | None]


@dataclass(eq=False)
class SaveCalls:
    """The calls that make one checkpoint or export."""

    attempt: Attempt
    step: int
    foreground: list[Act] = field(default_factory=list)
    background: list[Act] = field(default_factory=list)
    waits: list[Act] = field(default_factory=list)
    """Where training waited for its background part."""
    waits_for_previous: list[Act] = field(default_factory=list)
    completions: list[Act] = field(default_factory=list)
    """The waits that also committed it, whichever checkpoint they delayed."""
    slow_writes: list[tuple[Rank, SlowWrite]] = field(default_factory=list)
    commands: list[tuple[Command, CommandEnd | None]] = field(default_factory=list)
    """Those that the job started to copy it to another place."""
    is_cut_off: bool = False
    is_past_last_step: bool = False
    """The job has trained on since the last step that was seen."""

    @property
    def acts(self) -> list[Act]:
        acts = [*self.foreground, *self.background, *self.completions]
        return sorted(acts, key=lambda act: act.start)

    @property
    def stalls(self) -> list[Act]:
        return [*self.waits_for_previous, *self.foreground, *self.waits]

    @property
    def saves(self) -> list[Act]:
        return [act for act in self.acts if act.call.saves]

    @property
    def is_inferred(self) -> bool:
        return bool(self.slow_writes)

    @property
    def has_unknown_route(self) -> bool:
        """Nothing then shows that what was written is a model's state."""
        return self.is_inferred or all(map(_only_opens, self.saves))

    def final_path(self, path: str) -> str:
        """Follow one of its paths through its own renames."""
        for _, old, new in (change for act in self.acts for change in act.call.changes):
            if new and f"{path}/".startswith(f"{old}/"):
                path = new + path.removeprefix(old)
        return path

    @property
    def is_in_background(self) -> bool:
        return bool(self.background) or any(act.call.is_pending for act in self.foreground)

    @property
    def start(self) -> float:
        if self.is_inferred:
            return self.attempt.step_ends[self.step - 1]
        return self.acts[0].start

    @property
    def stall_start(self) -> float:
        """The end of the step before it, or with none the start of its first wait."""
        if 0 < self.step <= len(self.attempt.step_ends) and not self.is_past_last_step:
            return self.attempt.step_ends[self.step - 1]
        return min(act.start for act in (*self.stalls, *self.acts))

    @property
    def written_end(self) -> float:
        """When its last call ended that did more than delete."""
        if self.is_inferred:
            return self.attempt.step_ends[self.step]
        return max(act.end for act in self.acts if act.call.saves or not _only_deletes(act))

    @property
    def needs_training_loop(self) -> bool:
        """Whether its background work ends only when the training loop asks for that."""
        stacks = (
            name for act in self.foreground if act.call.is_pending for name in act.call.stacks
        )
        return any(STACKS[name].commits_in_training_loop for name in stacks)

    @property
    def awaited(self) -> list[Act]:
        """The calls that left work to the background, of which nothing has been seen since."""
        endings = self.completions if self.needs_training_loop else self.acts
        done = [act.rank for act in endings if _writes(act) and act not in self.foreground]
        awaited = []
        for act in self.foreground:
            if act.call.is_pending and act.rank in done:
                done.remove(act.rank)
            elif act.call.is_pending:
                awaited.append(act)
        return awaited


def _only_opens(act: Act) -> bool:
    return not STACKS[act.call.stack].calls


def _only_deletes(act: Act) -> bool:
    return DELETING in act.call.phases and not act.call.data_end


def _writes(act: Act) -> bool:
    return act.call.saves or act.call.completes is not None


def saves_of(attempt: Attempt) -> list[SaveCalls]:
    keys = dict(_keys_of_foreground(attempt))
    found: dict[_Key, SaveCalls] = {}
    for act, key in keys.items():
        if act.call.saves and key not in found:
            found[key] = SaveCalls(attempt, act.call.step)
    for act, key in keys.items():
        if key in found and act.call.role is not Role.WAIT:
            found[key].foreground.append(act)
    pending = _Pending(list(found.values()))
    _add_background(attempt, found, pending)
    _add_waits(attempt, keys, found, pending)
    _add_slow_writes(attempt, found)
    for checkpoint in found.values():
        if not checkpoint.has_unknown_route:  # The job may write anything else in that step.
            for acts in (checkpoint.foreground, checkpoint.background):
                acts[:] = (act for act in acts if not (act.call.saves and _only_opens(act)))
    if attempt.has_stepped and any(number for _, number in found):
        for checkpoint in found.values():
            checkpoint.is_past_last_step = checkpoint.step >= len(attempt.step_ends)
    for rank in attempt.ranks:
        for begun in rank.log.unfinished.values():
            latest = max((key for key in found if key[0] == begun.step), default=None)
            if latest and attempt.has_stepped:
                found[latest].is_cut_off = True
    return sorted(found.values(), key=lambda checkpoint: checkpoint.start)


def _keys_of_foreground(attempt: Attempt) -> Iterator[tuple[Act, _Key]]:
    roles = (Role.SAVE, Role.EXPORT, Role.BESIDE, Role.WAIT)
    acts = [act for act in attempt.acts if act.call.role in roles and not act.in_background]
    if attempt.has_stepped:
        last_step = len(attempt.step_ends)
        yield from ((act, (act.call.step, 0)) for act in acts if act.call.step != last_step)
        later = [act for act in acts if act.call.step == last_step]
        for number, group in enumerate(_split_at_unseen_steps(attempt, later)):
            yield from ((act, (last_step, number)) for act in group)
        return
    for rank in attempt.ranks:
        for number, group in enumerate(_split_at_repeats([a for a in acts if a.rank is rank])):
            yield from ((act, (0, number)) for act in group)


def _split_at_unseen_steps(attempt: Attempt, acts: list[Act]) -> list[list[Act]]:
    """Steps may stop being seen, as when they run in compiled code.

    A checkpoint then begins where the same tensors are saved again, after a step's time or more.
    """
    gaps_s = [end - start for start, end in pairwise(attempt.step_ends[-_STEPS_FOR_A_PAUSE:])]
    least_pause_s = max(_MOST_PAUSE_S, statistics.median_low(gaps_s or [0.0]) / 2)
    bursts: list[list[Act]] = []
    busy_until = -math.inf
    for act in acts:
        if act.start - busy_until > least_pause_s:
            bursts.append([])
        bursts[-1].append(act)
        busy_until = max(busy_until, act.end)
    groups = bursts[:1]
    for burst in bursts[1:]:
        if _contents(burst) & _contents(groups[-1]):
            groups.append(burst)
        else:
            groups[-1] += burst
    return groups


def _contents(acts: list[Act]) -> set[object]:
    """Describe what some calls save. The shards of one checkpoint differ in their layouts."""
    return {
        (act.rank, _DIGITS.sub("", act.call.place or ""), frozenset(act.call.layouts.values()))
        for act in acts
        if act.call.saves
    }


def _split_at_repeats(acts: list[Act]) -> list[list[Act]]:
    """With no steps to part them, a checkpoint begins where a name comes again, digits aside."""
    groups: list[list[Act]] = [[]]
    for act in acts:
        if _repeats(act, groups[-1]):
            earlier, leading = groups[-1], []
            while not earlier[-1].call.saves and _leads_into_a_save(earlier[-1]):
                leading.append(earlier.pop())
            groups.append(leading[::-1])
        groups[-1].append(act)
    return groups


def _leads_into_a_save(act: Act) -> bool:
    return act.call.role is Role.WAIT or COPYING in act.call.phases


def _repeats(act: Act, earlier: list[Act]) -> bool:
    names = {_DIGITS.sub("", each.call.place or "") for each in earlier if each.call.saves}
    return act.call.saves and _DIGITS.sub("", act.call.place or "") in names


class _Pending:
    """The calls that left work to the background, by their rank and their place."""

    def __init__(self, checkpoints: list[SaveCalls]) -> None:
        self._unclaimed: dict[_Where, deque[tuple[float, SaveCalls]]] = defaultdict(deque)
        self._all: dict[_Where, list[tuple[float, SaveCalls]]] = defaultdict(list)
        """Under the place `None`, it has all those of a rank."""
        for checkpoint in checkpoints:
            for act in (act for act in checkpoint.foreground if act.call.is_pending):
                self._unclaimed[act.rank, act.call.place].append((act.start, checkpoint))
                for place in {act.call.place, None}:
                    self._all[act.rank, place].append((act.start, checkpoint))

    def claim(self, act: Act, place: str | None) -> SaveCalls | None:
        """Find the oldest that this call has now written."""
        own = self._unclaimed.get((act.rank, place))
        return own.popleft()[1] if own and own[0][0] <= act.start else None

    def newest_before(self, act: Act) -> SaveCalls | None:
        own = self._all.get((act.rank, act.call.place), [])
        index = bisect_right(own, act.start, key=itemgetter(0))
        return own[index - 1][1] if index else None


def _add_background(attempt: Attempt, found: dict[_Key, SaveCalls], pending: _Pending) -> None:
    latest: dict[Rank, tuple[Act, SaveCalls]] = {}
    begun = sorted(((each.start, each) for each in found.values()), key=itemgetter(0))
    for act in attempt.acts:
        if not act.in_background or not (act.call.saves or act.call.role is Role.BESIDE):
            continue
        checkpoint = pending.claim(act, act.call.place) if act.call.saves else None
        if not checkpoint and act.rank in latest:
            previous, its_checkpoint = latest[act.rank]
            own = [each for each in its_checkpoint.background if each.rank is act.rank]
            if _goes_on(previous, act) and not _repeats(act, own):
                checkpoint = its_checkpoint
        if not checkpoint and act.call.saves:
            checkpoint = _left_to_a_thread(act, begun)
        if not checkpoint and act.call.saves:  # The job has started a thread of its own.
            step = act.call.step or attempt.step_at(act.start)
            is_counted = attempt.has_stepped and not _repeats_past_last_step(act, found)
            key = (step, 0 if is_counted else len(found))
            checkpoint = found.setdefault(key, SaveCalls(attempt, step))
        if checkpoint:
            checkpoint.background.append(act)
            latest[act.rank] = act, checkpoint


def _goes_on(previous: Act, act: Act) -> bool:
    """A thread writes a checkpoint's files one after another, and their paths have its number."""
    numbers = [_DIGITS.findall(each.call.place or "") for each in (previous, act)]
    is_alike = bool(act.call.place) and numbers[0] == numbers[1]
    return is_alike or act.start - previous.end < _MOST_PAUSE_S


def _left_to_a_thread(act: Act, begun: list[tuple[float, SaveCalls]]) -> SaveCalls | None:
    """Find the newest save before this call, if its own calls have written nothing."""
    index = bisect_right(begun, act.start, key=itemgetter(0))
    newest = begun[index - 1][1] if index else None
    is_empty = newest and not any(a.call.files or a.in_background for a in newest.acts)
    return newest if is_empty else None


def _repeats_past_last_step(act: Act, found: dict[_Key, SaveCalls]) -> bool:
    first = found.get((act.call.step, 0))
    if not first or act.call.step != len(first.attempt.step_ends):
        return False
    return bool(_contents([act]) & _contents(first.background))


def _add_waits(
    attempt: Attempt, keys: dict[Act, _Key], found: dict[_Key, SaveCalls], pending: _Pending
) -> None:
    made_at_once: set[str] = set()  # The waits that the job makes in a save's own step.
    for act in attempt.acts:
        if act.call.role is not Role.WAIT:
            continue
        owner = pending.claim(act, act.call.completes) if act.call.completes else None
        if owner:
            owner.completions.append(act)
        owner = owner or pending.newest_before(act)
        if not owner or act not in keys:
            continue
        here = found.get(keys[act])
        if here and here is not owner:
            here.waits_for_previous.append(act)
        elif act.call.step < len(attempt.step_ends):
            owner.waits.append(act)
            if here is owner:
                made_at_once.add(act.call.name)
        elif here is owner and act.call.name in made_at_once:
            # Any other wait after the last step delays no training.
            owner.waits.append(act)


def _add_slow_writes(attempt: Attempt, found: dict[_Key, SaveCalls]) -> None:
    for rank in attempt.ranks:
        for write in rank.log.writes:
            if write.step < len(attempt.step_ends):
                checkpoint = found.setdefault((write.step, 0), SaveCalls(attempt, write.step))
                if not checkpoint.acts:
                    checkpoint.slow_writes.append((rank, write))
