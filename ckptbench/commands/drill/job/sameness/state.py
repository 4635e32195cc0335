"""Compare all but the batches: hyperparameters, generators, untrained tensors, and the weights."""

import base64
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptbench.commands.drill.job.messages import State, StepInputs, UntrainedTensor
from ckptbench.commands.drill.job.sameness.findings import Findings
from ckptbench.commands.drill.job.sameness.turns import Lineup, Pair, Turn
from ckptbench.probe.stacks.advice import Problem

_SCHEDULED = ("lr", "betas", "momentum", "weight_decay", "eps")
"""An optimizer may derive its other values from the gradients, and so from their noise."""
_MOST_NOISE = 0.05
"""Weights may differ by this share of their change since the checkpoint."""


class Closeness(NamedTuple):
    steps: int = 0
    """How many steps' results were compared."""
    within: float | None = None
    """The largest difference among the sampled weights, or `None` if all were bit for bit."""


def compare_hyperparameters(lineup: Lineup, findings: Findings) -> None:
    pairs = lineup.pairs
    for step, before, after in pairs:
        is_exact = before.start.sums == after.start.sums
        for key, was, now in _changed_values(before.inputs, after.inputs):
            if is_exact or key in _SCHEDULED:
                name = "learning rate" if key == "lr" else key
                what = f"From step {step:,} its {name} {_contrast(now, was)}"
                is_scheduled = len({_rate(turn) for turn in lineup.reference}) > 1 and key == "lr"
                # The first step's rate comes from the load or the job's code, and no scheduler.
                is_by_scheduler = is_scheduled and step > pairs[0].step
                why = ": the scheduler is not restored." if is_by_scheduler else "."
                return findings.add("hyperparameters", step, what + why, Problem.LOSES_SCHEDULE)
    step, before, after = pairs[0]
    for earlier, later in zip(before.inputs.forecasts, after.inputs.forecasts, strict=False):
        for power, (was_due, due) in enumerate(zip(earlier, later, strict=False)):
            if not _are_equal([was_due], [due]):
                what = (
                    f"Its scheduler is not restored: within {2**power:,} of its steps the learning "
                    f"rate will be {due:.6g}, where it would have been {was_due:.6g}."
                )
                return findings.add("hyperparameters", step, what, Problem.LOSES_SCHEDULE)
    # A load restores the rate itself, so a lost schedule shows only in the second step.
    has_forecast = before.inputs.forecasts and after.inputs.forecasts
    if not before.inputs.hyperparameters or not (pairs[-1].step > step or has_forecast):
        findings.unchecked.add("hyperparameters")
    return None


def used_generators(lineup: Lineup) -> list[str]:
    """Name those that training draws from. No job need restore the others."""
    runs = (lineup.reference, lineup.resumed)
    return [
        name
        for name in lineup.resumed[0].inputs.generators
        if any(len({turn.inputs.generators.get(name) for turn in run} - {None}) > 1 for run in runs)
    ]


def compare_generators(lineup: Lineup, findings: Findings) -> None:
    used = used_generators(lineup)
    for step, before, after in lineup.pairs:
        earlier, later = before.inputs.generators, after.inputs.generators
        if lost := [name for name in used if earlier.get(name, later[name]) != later[name]]:
            what = f"From step {step:,} it draws other random numbers from {' and '.join(lost)}."
            return findings.add("random-state", step, what, Problem.LOSES_RANDOM_STATE)
    if not lineup.resumed[0].inputs.generators:
        findings.unchecked.add("random-state")
    return None


def compare_scale(lineup: Lineup, findings: Findings) -> None:
    step, before, after = lineup.pairs[0]
    was, now = before.inputs.scale, after.inputs.scale
    if was and now and was != now:
        what = f"At step {step:,} its loss scale {_contrast([now], [was])}."
        findings.add("grad-scaler", step, what, Problem.LOSES_SCALE)


def compare_untrained(lineup: Lineup, findings: Findings) -> None:
    """Only the first step counts, since later values follow from the weights and their noise."""
    step, before, after = lineup.pairs[0]
    if before.inputs.tensors is None or after.inputs.tensors is None:
        findings.unchecked |= {"buffers", "other-modules"}
        return
    history = [_by_name(turn.inputs.tensors) for turn in lineup.reference if turn.inputs.tensors]
    earlier, later = _by_name(before.inputs.tensors), _by_name(after.inputs.tensors)
    used = {_key(each) for each in before.inputs.tensors if each.is_used}
    saw_a_forward = before.inputs.is_after_forward or after.inputs.is_after_forward
    for key in (key for key in earlier if key in later and _differ(earlier[key], later[key])):
        role, owner, name = key
        changes = any(_differ(each[key], earlier[key]) for each in history if key in each)
        if role == "buffer" and saw_a_forward and findings.has("data", "random-state"):
            findings.unchecked.add("buffers")
        elif role == "buffer" or (role == "frozen" and not changes):
            thing = "buffer" if role == "buffer" else "frozen parameter"
            what = f"At step {step:,} its {thing} {name} has other values than it had."
            findings.add("buffers", step, what, Problem.LOSES_BUFFERS)
        elif changes or key in used:
            what = (
                f"At step {step:,} a module that it does not train, such as an EMA or a target "
                f"network, has other values than it had: {name} of its {owner}."
            )
            findings.add("other-modules", step, what, Problem.LOSES_MODULES)


def compare_weights(lineup: Lineup, findings: Findings) -> Closeness:
    """Other inputs explain other weights, and leave those unchecked."""
    if lineup.weights_step is not None:
        what = (
            f"Its checkpoint of step {lineup.step:,} holds the weights of step "
            f"{lineup.weights_step:,}: they were written while training went on."
        )
        findings.add("weights", lineup.step + 1, what, Problem.SAVES_LIVE_TENSORS)
        return Closeness()
    steps, within = set[int](), None
    for step, start, before, after in _results(lineup.pairs):
        if before.weights != after.weights:
            initial, was, now = map(_values, (start, before, after))
            errors = [abs(a - b) for a, b in zip(was, now, strict=False) if _are_numbers(a, b)]
            change = sum(
                abs(a - b) for a, b in zip(was, initial, strict=False) if _are_numbers(a, b)
            )
            has_new_nan = any(
                math.isfinite(a) != math.isfinite(b) for a, b in zip(was, now, strict=False)
            )
            if has_new_nan or sum(errors) > _MOST_NOISE * change:
                if findings.found:
                    findings.unchecked.add("weights")
                else:
                    findings.add("weights", step, _other_weights(step, sum(errors), change), None)
                return Closeness()
            within = max([within or 0.0, *errors])
        steps.add(step)
    if not steps:
        findings.unchecked.add("weights")
    return Closeness(len(steps), within)


def _results(pairs: Sequence[Pair]) -> Iterator[tuple[int, State, State, State]]:
    """Yield each optimizer's state at the checkpoint, with what both runs have made of it."""
    starts: dict[int, State] = {}
    last_steps: dict[int, int] = {}
    for step, before, after in pairs:
        slot = before.start.slot
        if slot in starts:
            yield last_steps[slot], starts[slot], before.start, after.start
        starts.setdefault(slot, before.start)
        last_steps[slot] = step
        was = next((each for each in before.results if each.slot == slot), None)
        now = next((each for each in after.results if each.slot == after.start.slot), None)
        if was and now:
            yield step, starts[slot], was, now


def _other_weights(step: int, error: float, change: float) -> str:
    share = (
        f"by {error / change:.0%} of their change since the checkpoint"
        if error and change
        else "widely"
    )
    return (
        f"After step {step:,} its weights differ {share}, although all inputs that can be seen "
        "are the same. Some other state is lost, such as a counter or a generator of its own."
    )


def _values(state: State) -> Sequence[float]:
    return array("f", base64.b64decode(state.sample))


def _are_numbers(*values: float) -> bool:
    return all(map(math.isfinite, values))


def _rate(turn: Turn) -> object:
    return turn.start.slot == 0 and str([group.get("lr") for group in turn.inputs.hyperparameters])


def _changed_values(
    before: StepInputs, after: StepInputs
) -> Iterator[tuple[str, list[float] | str, list[float] | str]]:
    for earlier, later in zip(before.hyperparameters, after.hyperparameters, strict=False):
        for key in sorted(earlier.keys() & later.keys(), key=lambda key: (key != "lr", key)):
            if not _are_equal(earlier[key], later[key]):
                yield key, earlier[key], later[key]


def _are_equal(one: list[float] | str, other: list[float] | str) -> bool:
    """A load may turn a number into a 32-bit tensor."""
    if isinstance(one, str) or isinstance(other, str) or len(one) != len(other):
        return one == other
    pairs = zip(one, other, strict=True)
    return all(math.isclose(a, b, rel_tol=2e-7) or math.isnan(a + b) for a, b in pairs)


def _contrast(now: list[float] | str, was: list[float] | str) -> str:
    if isinstance(now, str) or isinstance(was, str):
        return "has changed"
    for digits in (6, 9):
        texts = [", ".join(f"{number:.{digits}g}" for number in each) for each in (now, was)]
        if texts[0] != texts[1]:
            break
    return f"is {texts[0]} instead of {texts[1]}"


def _key(tensor: UntrainedTensor) -> tuple[str, str, str]:
    return tensor.role, tensor.owner, tensor.name


def _by_name(tensors: Sequence[UntrainedTensor]) -> dict[tuple[str, str, str], list[str]]:
    digests = defaultdict(list)
    for tensor in tensors:
        digests[_key(tensor)].append(tensor.digest)
    return digests


def _differ(earlier: list[str], later: list[str]) -> bool:
    """One run may hold a spare copy of a module, which the garbage collector has yet to free."""
    if len(earlier) == len(later):
        return sorted(earlier) != sorted(later)
    return set(earlier).isdisjoint(later)
