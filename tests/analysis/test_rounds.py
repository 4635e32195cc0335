"""Cases that were measured in turns are compared round by round."""

import math
import random

from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.comparison.compare import compare
from ckptbench.analysis.comparison.rounds import in_turn
from tests.support.results import make_case, make_result


def measured_in_turns(rng, slowdown, drift, rounds=6):
    """Store b is slower by that much, while the storage's speed drifts by that factor."""
    times, turn, phase = {"a": [], "b": []}, 0, rng.uniform(0, 2 * math.pi)
    for number in range(rounds):
        for name in in_turn("ab", number):
            level = drift ** (0.5 * math.sin(phase + turn / 4)) * (slowdown if name == "b" else 1)
            times[name] += [level * math.exp(rng.gauss(0, 0.02)) for _ in range(2)]
            turn += 1
    cases = [make_case(each, each, id=name, target=name) for name, each in times.items()]
    for case in cases:
        for samples in (case.saves, case.loads):
            for index, sample in enumerate(samples):
                sample.round = index // 2 + 1
    return compare(case_runs([make_result(*cases)]))


def winners(slowdown, drift):
    rng = random.Random(1)
    comparisons = [measured_in_turns(rng, slowdown, drift) for _ in range(100)]
    assert all(each.paired for each in comparisons)
    return [c.leader for each in comparisons for c in each.conclusions if c.metric == "save_s"]


def test_equal_stores_tie_under_a_drift_of_twice():
    assert winners(1, 2) == [None] * 100


def test_a_lead_smaller_than_the_drift_is_found():
    assert winners(1.15, 2).count("a") >= 90


def test_the_ratio_and_its_interval_are_those_within_rounds():
    figure = measured_in_turns(random.Random(2), 1.5, 2).rows[1].figures["save_s"]
    assert 1.3 < figure.low < 1.5 < figure.high < 1.7
