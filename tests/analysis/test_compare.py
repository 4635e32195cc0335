import random

import pytest

from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.comparison.compare import compare
from ckptbench.errors import UsageError
from ckptbench.report.conclusions import sentences
from tests.support.results import failed, make_case, make_result, timed


def test_only_differing_settings_are_shown_and_the_conclusion_is_one_line():
    results = [timed(id="a"), timed(1.05, stall_s=0.1, id="b", strategy="async")]
    comparison = compare(case_runs(results))
    assert [row.settings for row in comparison.rows] == [{"strategy": s} for s in ("sync", "async")]
    assert comparison.rows[1].figures["save_s"].ratio == pytest.approx(1.05)
    assert sentences(comparison.conclusions) == [
        "Strategy: async stalls least (10.0× ahead of sync); no clear difference in save or load."
    ]


def test_the_interval_holds_the_true_ratio_about_95_times_in_100():
    rng, held = random.Random(1), 0
    for _ in range(400):
        cases = [make_case([s * rng.lognormvariate(0, 0.1) for _ in range(10)]) for s in (1, 2)]
        figure = compare(case_runs(map(make_result, cases)), ["save_s"]).rows[1].figures["save_s"]
        held += figure.low <= 2 <= figure.high
    assert 0.93 <= held / 400 <= 0.995


def test_a_smaller_payload_is_not_faster_for_that():
    small = timed(0.5, 0.25, id="small")
    small.cases[0].payload_bytes //= 2
    comparison = compare(case_runs([timed(), small]))
    assert comparison.rows[1].figures["save_s"].ratio == pytest.approx(1)
    assert not any(comparison.leads.values())


def test_repeated_runs_can_show_a_small_lead():
    results = [
        timed(s * x, id=name) for name, s in (("a", 1), ("b", 1.08)) for x in (0.99, 1, 1.01)
    ]
    assert compare(case_runs(results), pool=True).leads["save_s"].name == "a"
    assert compare(case_runs([results[1], results[4]])).leads["save_s"] is None


def test_a_failed_case_is_left_out_with_its_cause():
    with pytest.raises(UsageError, match="the disk is full"):
        compare(case_runs([timed(), failed(timed(id="b"))]))


def test_a_winner_that_is_not_durable_is_called_that():
    volatile = timed(0.1, id="b")
    volatile.cases[0].storage.durability = "none"
    assert (
        "but its saves are not durable"
        in sentences(compare(case_runs([timed(), volatile])).conclusions)[0]
    )


@pytest.mark.parametrize("usual_s", [2.0, 1.6], ids=["level medians", "the better median"])
def test_a_store_with_one_very_slow_save_is_behind_by_total_time(usual_s):
    saves = (usual_s, usual_s, 16 - 4 * usual_s, usual_s, usual_s)
    cases = make_case((2,) * 5, id="a", target="a"), make_case(saves, id="b", target="b")
    comparison = compare(case_runs([make_result(*cases)]))
    [said] = sentences(comparison.conclusions)
    assert said.startswith("Store: a saves fastest in total time (1.60× ahead of b)")
    assert comparison.leads["save_s"].name == "a"


def test_a_repeated_sweep_that_got_slower_in_every_case_has_one_winner():
    before, after = (
        make_result(*(timed(seconds, id=way, strategy=way).cases[0] for way in ("sync", "async")))
        for seconds in (1, 3)
    )
    first, _ = sentences(compare(case_runs([before, after])).conclusions)
    assert first.startswith(f"Run: {before.run_id} saves fastest (3.00× ahead of {after.run_id})")


def test_a_store_that_fsspec_writes_serially_loses_no_comparison_of_saves():
    serial = timed(8.0, 1.0, id="b", target="other", backend="fsspec")
    comparison = compare(case_runs([timed(1.0, 4.0, id="a", target="aws", backend="s3"), serial]))
    assert {c.metric for c in comparison.conclusions if c.leader} == {"load_s"}
