"""Judge a restart, by setting its state beside those that the job had before the fault."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptbench.analysis.schema import Outcome
from ckptbench.commands.drill.job.history import History
from ckptbench.commands.drill.job.messages import State
from ckptbench.commands.drill.job.resizing import whole_states, without_moments
from ckptbench.commands.drill.job.restart import Restart
from ckptbench.commands.drill.job.trialsave import TrialSave

Earlier = Sequence[tuple[int, State]]
Past = Mapping[tuple[int, int], Earlier]


class Verdict(NamedTuple):
    outcome: Outcome
    step: int | None = None
    """The step whose weights it came back with."""
    flaw: str = ""
    """What is wrong with a wrong state."""
    lacks_optimizer: bool = False
    rank: int = 0
    """The first with a wrong state."""
    is_compared: bool = True
    """On another number of ranks, some kinds of shards cannot be joined."""


def judge_whole_tensors(before: History, restart: Restart) -> Verdict:
    """Judge a restart whose ranks hold other shards than those before."""
    earlier = whole_states({key: [state for _, state in own] for key, own in before.states.items()})
    later = whole_states(restart.states)
    if not (earlier and later):
        read = [
            each
            for each in before.completed
            if any(f"{name}/".startswith(f"{each.name}/") for name in restart.loaded)
        ]
        return (
            Verdict("resumed", read[-1].step, is_compared=False)
            if read
            else Verdict("started-over", 0)
        )
    if not all(own[-1].optimizer for each in (earlier, later) for own in each.values()):
        earlier, later = (
            {s: without_moments(own) for s, own in each.items()} for each in (earlier, later)
        )
    first = min(rank for rank, _ in before.states)
    steps = {slot: [step for step, _ in before.states[first, slot]] for slot in earlier}
    past = {(0, slot): list(zip(steps[slot], own, strict=False)) for slot, own in earlier.items()}
    return judge(before, replace(restart, states={(0, s): own for s, own in later.items()}), past)


def judge(before: History, restart: Restart, past: Past | None = None) -> Verdict:
    """`past` takes the place of the history's own states."""
    if restart.error:
        return Verdict("cannot-start")
    saved_at = {each.step for each in before.saves}
    by_key = {
        key: _judge_one(
            _earlier_of(past or before.states, key, states[0]),
            states,
            saved_at,
            has_applied=restart.has_applied,
        )
        for key, states in sorted(restart.states.items())
    }
    verdicts = list(by_key.values())
    for (rank, _), each in by_key.items():
        if each.outcome == "wrong-state":
            return each._replace(rank=rank)
    if all(each.outcome == "started-over" for each in verdicts):
        if read := _checkpoint_read(before, restart):
            return Verdict("wrong-state", flaw=f"it reads {read}, but trains from fresh weights")
        return verdicts[0]
    # Each optimizer of a rank has its own count of steps, so ranks are compared by their first.
    steps = {each.step for (_, slot), each in by_key.items() if slot == 0}
    if len(steps) > 1:
        return Verdict("wrong-state", flaw="its ranks come back from different steps")
    if any(each.outcome == "started-over" for each in verdicts):
        return Verdict("wrong-state", flaw="only a part of its model is restored")
    return verdicts[0]


def is_a_loss(verdict: Verdict, before: History, owed: Sequence[TrialSave]) -> bool:
    """Tell whether the job came back with less than the newest checkpoint that it had completed."""
    if verdict.outcome in ("cannot-start", "wrong-state"):
        return True
    if not owed:
        return False
    used = checkpoint_of(verdict.step, before)
    if not verdict.step:
        return True
    return used is not None and used.step < owed[-1].step


def checkpoint_of(step: int | None, before: History) -> TrialSave | None:
    """Find the checkpoint with a step's state. A thread may have begun to save it steps later."""
    saves = [each for each in before.saves if each in before.completed or not each.is_complete]
    return next((each for each in saves if step and each.step >= step), None)


def _checkpoint_read(before: History, restart: Restart) -> str | None:
    """Name a completed checkpoint that the job has read with no error."""
    for name in () if restart.has_failed_to_load else restart.loaded:
        if any(name in (each.name, *each.parts) for each in before.completed):
            return name
    return None


def _earlier_of(past: Past, key: tuple[int, int], state: State) -> Earlier:
    """Find an optimizer's past. After a resume, a rank's optimizers may step in another order."""
    own = past.get(key, [])
    of_its_rank = [each for (rank, _), each in past.items() if rank == key[0]]
    for earlier in (own, *of_its_rank):
        if any(each.sums == state.sums for _, each in earlier):
            return earlier
    return own


def _resumed_at(
    earlier: Earlier, states: Sequence[State], saved_at: set[int], *, has_applied: bool
) -> int | None:
    """Find the step from which the job goes on, if it got there faster than by training.

    States are counted, and not steps, since a step that overflows in fp16 changes nothing.
    """
    steps_with: dict[tuple[str, str], list[int]] = defaultdict(list)
    for step, each in earlier:
        steps_with[each.sums].append(step)
    in_order = list(steps_with)
    # A job may make an empty step before it loads, to give its optimizer a state.
    for changes, sums in enumerate(dict.fromkeys(each.sums for each in states)):
        if sums not in in_order:
            continue
        saves = [step for step in steps_with[sums] if step in saved_at]
        is_loaded = has_applied and bool(saves) and not changes
        if is_loaded or in_order.index(sums) > changes:
            return saves[-1] if saves else steps_with[sums][0]
    return None


def _judge_one(
    earlier: Earlier, states: Sequence[State], saved_at: set[int], *, has_applied: bool
) -> Verdict:
    first = states[0]
    if step := _resumed_at(earlier, states, saved_at, has_applied=has_applied):
        return Verdict("resumed", step)
    same_weights = [step for step, each in earlier if each.weights == first.weights]
    if same_weights and first.weights != earlier[0][1].weights:
        lack = "an optimizer state that it never had" if first.has_moments else "a fresh optimizer"
        flaw = f"it has the weights of step {same_weights[-1]:,}, but {lack}"
        return Verdict("wrong-state", same_weights[-1], flaw, lacks_optimizer=True)
    is_as_at_first = bool(earlier) and earlier[0][1].optimizer == first.optimizer
    if (first.has_moments and not is_as_at_first) or (has_applied and not same_weights):
        return Verdict("wrong-state", flaw="its weights are those of no step before the fault")
    return Verdict("started-over", 0)
