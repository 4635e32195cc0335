"""Runs with the noise of real storage: 5% within a run, 5% between runs, 5% outliers of 2×."""

import math
import random
from datetime import UTC, datetime, timedelta

from ckptbench.analysis.schema import Case, Load, Save
from ckptbench.commands.gate.judge import judge
from ckptbench.commands.gate.rules import Rules
from ckptbench.planning.config import Config
from tests.support.results import make_result, timed

ITERATIONS = 10


def noisy_run(rng, slowdown=0.0, iterations=ITERATIONS, worst_save=1):
    """`worst_save` slows one save down, as a neighbour on the storage does."""

    def times(seconds):
        luck = rng.gauss(0, 0.05)
        return [
            seconds * math.exp(luck + rng.gauss(0, 0.05)) * (2 if rng.random() < 0.05 else 1)
            for _ in range(iterations)
        ]

    pairs = zip(times(0.5), times(2 * (1 + slowdown)), strict=True)
    saves = [Save(step=1, stall_s=stall_s, save_s=save_s) for stall_s, save_s in pairs]
    saves[1].save_s *= worst_save
    loads = [Load(step=1, load_s=load_s, verified=True) for load_s in times(1)]
    return make_result(Case(id="a", config=Config(), payload_bytes=1, saves=saves, loads=loads))


def alarm_rate(slowdown, candidates, trials, history=10, seed=1):
    """How often the gate fails at all, or with a slowdown of `save_s`, how often it names that."""
    rng, alarms = random.Random(seed), 0
    for _ in range(trials):
        baseline = [noisy_run(rng) for _ in range(history)]
        outcome = judge([noisy_run(rng, slowdown) for _ in range(candidates)], Rules(), [baseline])
        alarms += any(c.fails and (c.metric == "save_s" or not slowdown) for c in outcome.checks)
    return alarms / trials


def drifting_series(rng, count):
    """Unchanged runs whose level wanders by 7%. A plain t-test fails 13% of them."""
    level, series = rng.gauss(0, 0.07), []
    for _ in range(count):
        level = 0.85 * level + rng.gauss(0, 0.07 * math.sqrt(1 - 0.85**2))
        series.append(timed(*(math.exp(level + rng.gauss(0, 0.03)) for _ in range(3))))
    return series


def failures_in_a_row(series, history=10):
    """Gate each run after the first ones. As under `--record`, only a pass joins the history."""
    start = datetime(2026, 1, 1, tzinfo=UTC)
    for day, result in enumerate(series):
        result.started_at = (start + timedelta(day)).isoformat()
    baseline, failures = series[:history], 0
    for result in series[history:]:
        verdict = judge([result], Rules(), [baseline]).verdict
        failures += verdict == "regression"
        baseline += [result] * (verdict not in ("regression", "inconclusive"))
    return failures
