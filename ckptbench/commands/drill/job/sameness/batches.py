"""Compare the batches, and tell repeated or skipped ones from fresh random ones."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from ckptbench.commands.drill.job.sameness.findings import Findings
from ckptbench.commands.drill.job.sameness.turns import Lineup, Turn
from ckptbench.probe.stacks.advice import Problem
from ckptbench.units import counted

Mark = Callable[[Turn], Hashable | None]
"""Gives what identifies a turn's batch."""


def compare_batches(lineup: Lineup, findings: Findings, *, is_reproducible: bool) -> None:
    """`is_reproducible` says that two first starts of the job had the same batches."""
    marks = _marks(lineup)
    differing = [p for p in lineup.pairs if any(mark(p.before) != mark(p.after) for mark in marks)]
    if not marks:
        findings.unchecked.add("data")
    if not differing:
        return None
    step = differing[0].step
    # Noise and activations among the inputs match nowhere, so the first mark that does decides.
    for mark in (each for each in marks if len({*map(each, _own_turns(lineup))}) > 1):
        if (shift := _shift(lineup, mark, differing[0].after)) == 0:
            return _note_other_randomness(lineup, findings, step, mark)
        if shift is not None:
            return findings.add("data", step, _moved(step, shift), Problem.LOSES_DATA_PLACE)
    drawn = differing[0].before.inputs.drawn
    if drawn and differing[0].after.inputs.drawn and drawn.order != "random":
        if drawn.order == "fixed":
            return findings.add("data", step, _skipped_far(step), Problem.LOSES_DATA_PLACE)
        if not drawn.starts_an_epoch:
            what = (
                f"From step {step:,} it goes on with its epoch in another order, so it repeats "
                "some samples and skips others."
            )
            return findings.add("data", step, what, Problem.LOSES_DATA_PLACE)
    elif is_reproducible and not findings.has("random-state"):
        return findings.add("data", step, _skipped_far(step), Problem.LOSES_DATA_PLACE)
    else:  # Other random numbers may explain the batches, or hide a lost place in the data.
        findings.unchecked.add("data")
    what = f"From step {step:,} it draws other random batches."
    return findings.add("random-state", step, what, Problem.LOSES_RANDOM_STATE)


def _marks(lineup: Lineup) -> list[Mark]:
    """List the DataLoader's indices, and then the inputs of the forward passes, largest first.

    Those are counted from a step's end, since an evaluation or a warm-up may come before them.
    """
    first = lineup.pairs[0]
    turns = [turn for turn in (*_own_turns(lineup), first.after) if turn.inputs.batches]
    count = min((len(turn.inputs.batches) for turn in turns), default=0)
    count *= bool(first.before.inputs.batches and first.after.inputs.batches)
    places = sorted(range(-count, 0), key=lambda place: -first.before.inputs.batches[place][0])
    has_indices = first.before.inputs.drawn and first.after.inputs.drawn
    inputs: list[Mark] = [partial(_input_at, place) for place in places]
    if not has_indices or (inputs and _proves_the_same(lineup, inputs[0])):
        return inputs
    return [_indices, *inputs]


def _proves_the_same(lineup: Lineup, mark: Mark) -> bool:
    """A job that resumes on a slice of its dataset has the same batches under other indices."""
    varies = len({*map(mark, _own_turns(lineup))}) > 1
    return varies and all(mark(pair.before) == mark(pair.after) for pair in lineup.pairs)


def _own_turns(lineup: Lineup) -> list[Turn]:
    """List the reference's turns of the optimizer that steps first."""
    slot = lineup.reference[lineup.first].start.slot
    return [turn for turn in lineup.reference if turn.start.slot == slot]


def _indices(turn: Turn) -> str | None:
    return turn.inputs.drawn.indices if turn.inputs.drawn else None


def _input_at(place: int, turn: Turn) -> str | None:
    batches = turn.inputs.batches
    return batches[place][1] if len(batches) >= -place else None


def _shift(lineup: Lineup, mark: Mark, first_differing: Turn) -> int | None:
    """Find by how many steps the restart's batches are ahead of their place, or behind it."""
    turns = _own_turns(lineup)
    slot = lineup.resumed[0].start.slot
    resumed = [turn for turn in lineup.resumed if turn.start.slot == slot]
    earlier, due = [*map(mark, turns)], turns.index(lineup.reference[lineup.first])
    later = [*map(mark, resumed)]
    if _agree(earlier[due:], later):
        return 0
    # An epoch may end as it should, and only the next one begin at the wrong place.
    same = resumed.index(first_differing) if first_differing in resumed else 0
    due, later = due + same, later[same:]
    starts = [at for at in range(len(earlier)) if _agree(earlier[at:], later)]
    # A single match could be chance, if the job draws from a few batches.
    starts = [
        at
        for at in starts
        if min(len(earlier) - at, len(later)) > 1 or earlier.count(later[0]) == 1
    ]
    return min(
        (at - due for at in starts), key=lambda shift: (shift != -due, abs(shift)), default=None
    )


def _agree(earlier: Sequence[Hashable], later: Sequence[Hashable]) -> bool:
    pairs = [pair for pair in zip(earlier, later, strict=False) if pair != (None, None)]
    return bool(pairs) and all(one == other for one, other in pairs)


def _note_other_randomness(lineup: Lineup, findings: Findings, step: int, mark: Mark) -> None:
    """The samples are the same. If what the DataLoader made of them is not, it is augmented."""
    first = lineup.pairs[0]
    inputs = [each for each in _marks(lineup) if each is not _indices]
    if mark is _indices and inputs and inputs[0](first.before) != inputs[0](first.after):
        what = f"From step {step:,} it gets the same samples, with other random changes to them."
        findings.add("random-state", step, what, Problem.LOSES_RANDOM_STATE)


def _moved(step: int, shift: int) -> str:
    if shift > 0:
        return f"At step {step:,} it skips the batches of {counted(shift, 'step')}."
    first = max(step + shift, 1)
    return f"From step {step:,} it repeats the batches that it had from step {first:,} on."


def _skipped_far(step: int) -> str:
    return f"At step {step:,} it skips batches, and goes on with some that it had not reached."
