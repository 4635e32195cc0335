"""Compare a restart with the interrupted run on every rank, from their histories alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ckptbench.analysis.schema import ComparedStep
from ckptbench.commands.drill.job.history import History
from ckptbench.commands.drill.job.sameness import state
from ckptbench.commands.drill.job.sameness.batches import compare_batches
from ckptbench.commands.drill.job.sameness.findings import Findings, Found
from ckptbench.commands.drill.job.sameness.turns import Lineup, Turn, line_up, turns_of
from ckptbench.probe.stacks.advice import Problem
from ckptbench.specs.drill import DIFFERENCE_KINDS, DifferenceKind


@dataclass
class Comparison:
    found: list[tuple[int, Found]] = field(default_factory=list)
    """Each after the first rank that shows it."""
    unchecked: list[DifferenceKind] = field(default_factory=list)
    closeness: state.Closeness = field(default_factory=state.Closeness)
    steps: list[ComparedStep] = field(default_factory=list)
    ranks: int | None = None
    """Those of a restart with other shards."""


def compare(before: History, after: History, step: int, *, is_reproducible: bool) -> Comparison:
    """`step` is the one whose weights the job came back with."""
    lineups = [line_up(before, after, rank, step) for rank in sorted(after.pids)]
    lined_up = [each for each in lineups if each]
    unchecked = set() if lined_up and all(lineups) else set(DIFFERENCE_KINDS)
    found: dict[tuple[DifferenceKind, Problem | None], tuple[int, Found]] = {}
    closenesses = []
    for lineup in lined_up:
        findings = Findings()
        # With the weights of a later step, a checkpoint has that step's buffers and counters too.
        if lineup.weights_step is None:
            state.compare_hyperparameters(lineup, findings)
            state.compare_generators(lineup, findings)
            compare_batches(lineup, findings, is_reproducible=is_reproducible)
            state.compare_scale(lineup, findings)
            state.compare_untrained(lineup, findings)
        else:
            findings.unchecked |= {*DIFFERENCE_KINDS}
        closenesses.append(state.compare_weights(lineup, findings))
        unchecked |= findings.unchecked
        for each in findings.found:
            found.setdefault((each.kind, each.problem), (lineup.rank, each))
    if shared := _shared_generator(lined_up):
        found["random-state", Problem.LOSES_RANDOM_STATE] = shared
    if len({kind for kind, _ in found}) > 1 and ("weights", None) in found:
        del found["weights", None]  # Gradients carry one rank's difference to all.
        unchecked.add("weights")
    kinds = {kind for kind, _ in found}
    deviations = [each.within for each in closenesses if each.within is not None]
    return Comparison(
        sorted(found.values(), key=lambda each: DIFFERENCE_KINDS.index(each[1].kind)),
        [kind for kind in DIFFERENCE_KINDS if kind in unchecked - kinds],
        state.Closeness(
            min((e.steps for e in closenesses), default=0), max(deviations, default=None)
        ),
        _side_by_side(lined_up[0]) if lined_up else [],
    )


def compare_across_sizes(before: History, after: History, step: int) -> Comparison:
    """On another number of ranks, only what all ranks share can be the same."""
    reference, resumed = turns_of(before, min(before.pids)), turns_of(after, min(after.pids))
    starts = [at for at, turn in enumerate(reference) if turn.steps_done == step]
    first = next((at for at in starts if reference[at].inputs.follows_a_save), None)
    if first is None or not resumed:
        return Comparison(unchecked=list(DIFFERENCE_KINDS))
    lineup, findings = Lineup(0, reference, first, resumed, step), Findings()
    state.compare_hyperparameters(lineup, findings)
    state.compare_scale(lineup, findings)
    unchecked = findings.unchecked | {"data", "random-state", "buffers", "other-modules", "weights"}
    return Comparison(
        [(0, each) for each in findings.found],
        [kind for kind in DIFFERENCE_KINDS if kind in unchecked],
        steps=_side_by_side(lineup),
        ranks=len(after.pids),
    )


def _shared_generator(lineups: Sequence[Lineup]) -> tuple[int, Found] | None:
    """Find two ranks that drew different numbers before, as one rank's saved state undoes."""
    for name in dict.fromkeys(name for each in lineups for name in state.used_generators(each)):
        first_with: dict[str | None, tuple[int, str | None]] = {}
        for lineup in lineups:
            step, before, after = lineup.pairs[0]
            was, now = before.inputs.generators.get(name), after.inputs.generators.get(name)
            other, others_was = first_with.setdefault(now, (lineup.rank, was))
            if now and was != others_was:
                what = (
                    f"From step {step:,} ranks {other} and {lineup.rank} draw the same random "
                    f"numbers from {name}, where each had its own."
                )
                return lineup.rank, Found("random-state", step, what, Problem.SHARES_RANDOM_STATE)
    return None


def _side_by_side(lineup: Lineup) -> list[ComparedStep]:
    firsts = {pair.step: pair for pair in reversed(lineup.pairs)}
    return [
        ComparedStep(
            step=step,
            learning_rates=(_learning_rate(before), _learning_rate(after)),
            losses=(_finite(before.inputs.loss), _finite(after.inputs.loss)),
        )
        for step, before, after in reversed(firsts.values())
    ]


def _learning_rate(turn: Turn) -> float | None:
    rate = turn.inputs.hyperparameters[0].get("lr") if turn.inputs.hyperparameters else None
    return _finite(rate[0]) if isinstance(rate, list) else None


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
