"""Say whether a resumed job is the same run, what that rests on, and what was not compared."""

import math
from collections.abc import Iterator, Sequence

from ckptbench.analysis.schema import ComparedStep, Fault, RunDifference
from ckptbench.report.document import Line, Table
from ckptbench.report.figures import NONE
from ckptbench.specs.drill import DIFFERENCE_KINDS
from ckptbench.units import counted

DIVERGES = "resumes, but not as the same run"
_ONLY_IN_THE_WEIGHTS = (
    "Other state, such as a counter of your own, is checked only by its effect on the weights."
)


def differences_in(faults: Sequence[Fault]) -> list[RunDifference]:
    """List each kind once, as the first fault that fails of it shows it."""
    compared = (fault for fault in faults if fault.outcome in ("resumed", "diverged"))
    found = sorted(
        (each for fault in compared for each in fault.differences), key=lambda d: d.is_allowed
    )
    firsts = {each.kind: each for each in reversed(found)}.values()
    return sorted(firsts, key=lambda each: (each.is_allowed, DIFFERENCE_KINDS.index(each.kind)))


def lines(
    faults: Sequence[Fault], *, has_headline: bool, has_failures: bool = False
) -> Iterator[Line]:
    """With `has_headline`, a divergence has been announced already."""
    resumed = [fault for fault in faults if fault.outcome in ("resumed", "diverged")]
    differences = differences_in(resumed)
    if not has_headline and any(not each.is_allowed for each in differences):
        yield Line("When it does resume, it trains differently.", "bad")
    elif resumed and not differences:
        proof = _proof(resumed)
        yield Line(
            f"Otherwise {proof[0].lower()}{proof[1:]}"
            if has_failures or not has_headline
            else proof
        )
    fixes = {""}
    for each in differences:
        rank = f" That is on rank {each.rank}." if each.rank and "ranks" not in each.what else ""
        if each.is_allowed:
            yield Line(f"Allowed ({each.kind}): {each.what}{rank}", "wary")
        else:
            yield Line(f"{each.what}{rank} ({each.kind})", "bad")
        if each.fix not in fixes:
            fixes.add(each.fix)
            yield Line(
                f"To {'make it exact' if each.is_allowed else 'fix that'}, {each.fix}.", "good"
            )
    if resumed:
        yield Line(_coverage(resumed, differences), "quiet")


def tables(faults: Sequence[Fault]) -> Iterator[Table]:
    differing = [fault for fault in faults if fault.differences and fault.compared]
    if fault := max(differing, key=lambda f: (f.has_failed, len(f.compared)), default=None):
        yield side_by_side(fault.compared)


def side_by_side(steps: Sequence[ComparedStep]) -> Table:
    rows = [(f"{e.step:,}", *map(_number, (*e.learning_rates, *e.losses))) for e in steps]
    return Table(("step", "learning rate before", "resumed", "loss before", "resumed"), rows)


def as_text(faults: Sequence[Fault]) -> Iterator[str]:
    yield from (line.text for line in lines(faults, has_headline=True))
    for each in (each for fault in faults if fault.differences for each in fault.compared):
        rates, losses = (
            " and ".join(map(_number, pair)) for pair in (each.learning_rates, each.losses)
        )
        yield f"Step {each.step:,}, before and resumed: learning rate {rates}, loss {losses}"


def _proof(resumed: Sequence[Fault]) -> str:
    steps = max(fault.matched_steps for fault in resumed)
    if not all(fault.is_state_compared for fault in resumed):
        return (
            "It loads its checkpoint and trains, but its shards could not be joined to check that."
        )
    if ranks := next(filter(None, (fault.resized_to for fault in resumed)), None):
        return f"On {counted(ranks, 'rank')} it has its checkpoint's whole weights."
    if not steps:
        return (
            "It restores its checkpoint's state. Whether it then trains the same was not checked, "
            "as it had made no whole step between that checkpoint and the fault."
        )
    deviations = [fault.weights_within for fault in resumed if fault.weights_within is not None]
    if not deviations:
        return f"It trains as it did before the fault, bit for bit over {counted(steps, 'step')}."
    bound = f"1e{math.ceil(math.log10(max(*deviations, 1e-12)))}"
    inputs = "" if "data" in _unchecked(resumed) else "the same inputs, and "
    return f"It goes on with {inputs}sampled weights within {bound} over {counted(steps, 'step')}."


def _unchecked(resumed: Sequence[Fault]) -> list[str]:
    return [kind for kind in DIFFERENCE_KINDS if all(kind in each.unchecked for each in resumed)]


def _coverage(resumed: Sequence[Fault], differences: Sequence[RunDifference]) -> str:
    unchecked = _unchecked(resumed)
    if any(fault.resized_to for fault in resumed):
        kinds = ", ".join(unchecked).replace("weights", "the weights after the next steps")
        return f"These cannot be compared across sizes: {kinds}."
    if "weights" in unchecked:
        why = "the run already differs" if differences else "no step followed the save"
        unchecked[unchecked.index("weights")] = f"the weights after the next steps, since {why}"
    said = (
        f"Not compared: {'; '.join(unchecked)}."
        if unchecked
        else "All kinds of state that the drill can see were compared."
    )
    return f"{said} {_ONLY_IN_THE_WEIGHTS}"


def _number(value: float | None) -> str:
    return NONE if value is None else f"{value:.6g}"
