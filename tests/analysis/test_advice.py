import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptbench.analysis.advice import Cluster, advise
from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.scaling import rate_bounds
from tests.support.results import on_hosts, refreshed, timed

DAY_S = 86_400


def sized(name, hosts, save_s):
    """1 GB and 2 ranks on each host."""
    result = timed(save_s, save_s, id=f"{name}-r{2 * hosts}", ranks=2 * hosts, target=name)
    result.cases[0].payload_bytes *= hosts
    refreshed(result.cases[0])
    return on_hosts(result, hosts)


def test_a_sync_case_follows_youngs_formula():
    cluster = Cluster(gpus=2, mtbf_s=DAY_S, restart_time_s=100)
    choice = advise(case_runs([timed(30, 20)]), cluster).choices[0]
    interval_s = math.sqrt(2 * 30 * DAY_S)
    lost = 30 / interval_s + (interval_s / 2 + 120) / DAY_S
    assert choice.best == choice.worst and choice.ceiling
    assert choice.best.interval_s == pytest.approx(interval_s)
    assert choice.best.lost_gpu_hours_per_day == pytest.approx(lost * 48)


def test_an_async_interval_is_never_shorter_than_its_save_which_a_failure_loses():
    results = [timed(500, 20, stall_s=0.5, strategy="async")]
    best = (
        advise(case_runs(results), Cluster(gpus=2, mtbf_s=DAY_S, restart_time_s=0)).choices[0].best
    )
    assert best.interval_s == pytest.approx(500)
    assert best.goodput == pytest.approx(1 - 0.5 / 500 - (250 + 20 + 500) / DAY_S)


def test_no_winner_is_named_until_more_hosts_part_the_bounds():
    results = [sized("fast", 1, 1.0), sized("slow", 1, 8.0)]
    advice = advise(case_runs(results), Cluster(gpus=64))
    assert advice.winner is None
    assert (advice.choices[0].best.save_s, advice.choices[0].worst.save_s) == (1, 32)
    advice = advise(case_runs([*results, sized("slow", 8, 64.0)]), Cluster(gpus=64))
    assert advice.winner == "fast-r2" and advice.choices[1].measured_hosts == [1, 8]


def test_equal_cases_have_no_winner():
    assert (
        advise(case_runs([sized("a", 1, 10), sized("b", 1, 10.5)]), Cluster(gpus=2)).winner is None
    )


@given(st.sets(st.integers(1, 64), min_size=1), st.integers(1, 500), st.floats(1, 200))
def test_the_bounds_hold_the_rate_of_a_store_with_a_limit(measured, ranks, limit):
    low, high = rate_bounds({size: min(size, limit) for size in measured}, ranks)
    assert low - 1e-9 <= min(ranks, limit) <= high + 1e-9
