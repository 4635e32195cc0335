"""No setting wins on a metric that it cannot affect, however far the figures differ."""

import pytest

from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.comparison.compare import compare
from ckptbench.report.conclusions import sentences
from tests.support.results import make_result, timed

ASYNC, STAGED = {"strategy": "async"}, {"strategy": "staged"}
DCP = {"engine": "dcp"}


def winners(metric, shared, setting, values):
    """Compare two cases, of which the first is twice as fast in everything."""
    cases = [
        timed(4 * n, 2 * n, n, id=str(n), **shared, **{setting: value}).cases[0]
        for n, value in enumerate(values, 1)
    ]
    comparison = compare(case_runs([make_result(*cases)]), [metric])
    [conclusion] = comparison.conclusions
    assert conclusion.setting == setting
    return bool(conclusion.ratio), bool(comparison.leads[metric])


@pytest.mark.parametrize(
    ("shared", "setting", "values", "affected", "unaffected"),
    [
        ({}, "strategy", ("async", "sync"), "stall_s save_s", "load_s load_mb_s load_max_s"),
        ({}, "strategy", ("sync", "staged"), "load_s", ""),
        ({}, "interval_s", (1.0, 2.0), "save_s", "load_s"),
        ({}, "compute", ("idle", "train"), "save_s", "load_s"),
        ({"engine": "torch"}, "sync_in_stall", (False, True), "stall_s", "load_s"),
        ({"engine": "lightning"}, "save_last", (False, True), "save_s", "load_s"),
        (DCP, "dcp_plan_cache", (True, False), "save_s", "load_s"),
        (DCP, "dcp_stager", ("reused", "fresh"), "", "stall_s save_s load_s"),
        (DCP | ASYNC, "dcp_stager", ("reused", "fresh"), "stall_s", "load_s"),
        (DCP | ASYNC, "dcp_threads", (4, 1), "save_s load_s", "stall_s"),
        ({"engine": "safetensors"}, "safetensors_load", ("read", "mmap"), "load_s", "save_mb_s"),
        ({}, "target", ("a", "b"), "stall_s save_s load_s", ""),
        (ASYNC, "target", ("a", "b"), "save_s load_s", "stall_s stall_p95_s"),
        (ASYNC | {"interval_s": 1.0}, "target", ("a", "b"), "stall_s", ""),
        (ASYNC, "concurrency", (8, 4), "save_s", "stall_s"),
        (STAGED, "target", ("a", "b"), "save_s load_s", "stall_s"),
        (STAGED, "concurrency", (8, 4), "stall_s", ""),
    ],
    ids=str,
)
def test_a_setting_wins_only_what_it_can_affect(shared, setting, values, affected, unaffected):
    for metric in affected.split():
        assert winners(metric, shared, setting, values) == (True, True), metric
    for metric in unaffected.split():
        assert winners(metric, shared, setting, values) == (False, False), metric


def test_a_difference_that_the_setting_cannot_cause_is_called_noise():
    results = [timed(1, 1.02, id="a"), timed(1, 0.5, 0.1, id="b", **ASYNC)]
    [said] = sentences(compare(case_runs(results)).conclusions)
    assert "loads fastest" not in said and "load times differ by 2.04×, which is noise" in said


def test_among_three_strategies_only_the_staged_one_can_trail_in_loads():
    loads = {"sync": 1.0, "async": 0.5, "staged": 3.0}
    results = [timed(1, seconds, id=name, strategy=name) for name, seconds in loads.items()]
    [found] = compare(case_runs(results), ["load_s"]).conclusions
    assert (found.leader, found.behind) == (None, ["staged"])
