import math
import random
from datetime import UTC, datetime

import pytest

from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.figures.drop import find_drop
from ckptbench.analysis.schema import Case, Save, Slice
from ckptbench.commands.advise.advice import advise
from ckptbench.commands.gate.budgets import BUDGET
from ckptbench.commands.gate.judge import judge
from ckptbench.commands.gate.rules import Rules
from ckptbench.planning.config import Config
from ckptbench.report.phrases import answer
from tests.support.results import like_the_test, make_case, make_result

TRIALS = 1000


def case_of(times):
    saves = [Save(step=n, stall_s=each, save_s=each) for n, each in enumerate(times, 1)]
    return Case(id="case", config=Config(), payload_bytes=10**9, saves=saves)


def noisy(rng, times, spread, outliers=0.0):
    return [t * math.exp(rng.gauss(0, spread)) * (1 + (rng.random() < outliers)) for t in times]


@pytest.mark.parametrize("saves", [5, 12, 40, 200])
@pytest.mark.parametrize(("spread", "outliers"), [(0.1, 0), (0.3, 0), (0.05, 0.05)])
def test_a_flat_noisy_run_seldom_has_a_drop(saves, spread, outliers):
    rng = random.Random(0)
    cases = (case_of(noisy(rng, [1] * saves, spread, outliers)) for _ in range(TRIALS))
    assert sum(bool(find_drop(case)) for case in cases) <= 0.01 * TRIALS


@pytest.mark.parametrize("fast", [6, 10, 20, 30, 34])
def test_a_fall_of_30_percent_under_10_percent_of_noise_is_found(fast):
    rng, times = random.Random(0), [1] * fast + [1 / 0.7] * (40 - fast)
    drops = [find_drop(case_of(noisy(rng, times, 0.1))) for _ in range(TRIALS)]
    assert sum(map(bool, drops)) >= 0.95 * TRIALS


def test_a_dip_that_passes_and_a_rise_are_no_drop():
    for times in ([1] * 20 + [4] * 12 + [1] * 4, [4] * 10 + [1] * 10):
        assert find_drop(case_of(times)) is None


def test_a_drop_leads_the_answer_is_no_noise_and_fails_the_budgets_that_its_saves_break():
    result = make_result(make_case([1 / 0.15] * 14 + [20] + [1 / 0.03] * 7))
    [case] = result.cases
    drop = case.summary.drop
    assert (drop.from_step, drop.after_bytes) == (15, 14 * 10**9)
    assert (drop.before_mb_s, drop.after_mb_s) == pytest.approx((150, 30))
    assert answer(case).startswith(
        "The steady throughput of saves is 30 MB/s: it fell from 150 MB/s"
    )
    assert [warning.code for warning in case.warnings] == ["throughput-drop"]
    for budget, code in (
        ("save_mb_s>=50", 1),
        ("save_s<=10s", 1),
        ("save_max_s<=33s", 1),
        ("save_p95_s<=34s", 0),
        ("steady_save_mb_s>=31", 1),
        ("steady_save_mb_s>=29", 0),
    ):
        assert judge([result], Rules(budget=(BUDGET.parse(budget),))).exit_code == code, budget
    assert advise(case_runs([result]), like_the_test(2)).choices[
        0
    ].measured_save_mb_s == pytest.approx(30)


def test_the_worst_save_of_any_run_breaks_its_budget():
    results = [make_result(make_case([1, 1, worst, 1, 1])) for worst in (1, 1, 9)]
    for name, code in (("save_max_s", 1), ("stall_p95_s", 1), ("load_max_s", 0), ("save_s", 0)):
        assert judge(results, Rules(budget=(BUDGET.parse(f"{name}<=2s"),))).exit_code == code


@pytest.mark.parametrize(("late_bytes", "found"), [(25_000_000, True), (100_000, False)])
def test_a_drop_within_one_long_save_is_found_but_a_tail_of_small_files_is_none(late_bytes, found):
    sizes = [100_000_000] * 20 + [late_bytes] * 40
    case = make_case([60], ranks=1)
    case.payload_bytes = sum(sizes)
    case.started_at = case.saves[0].started_at = datetime(2026, 1, 31, tzinfo=UTC)
    case.series = [Slice(start_s=n, duration_s=1, written_bytes=s) for n, s in enumerate(sizes)]
    drop = find_drop(case)
    figures = drop and (drop.after_s, drop.after_bytes, drop.before_mb_s, drop.after_mb_s)
    assert figures == ((20, 2 * 10**9, 100, 25) if found else None)
