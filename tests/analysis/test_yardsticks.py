"""The ceiling and one stream, beside a comparison."""

import pytest

from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.comparison.compare import compare
from ckptbench.analysis.schema import OneStream
from ckptbench.report.conclusions import opening
from tests.support.results import make_case, make_result, on_hosts


def case(target, seconds, stream_mb_s=None, **settings):
    name = f"{target}-{settings.get('engine', 'native')}"
    made = make_case([seconds] * 5, [seconds] * 5, id=name, target=target, **settings)
    made.one_stream = stream_mb_s and OneStream(save_mb_s=stream_mb_s, load_mb_s=stream_mb_s)
    return made


def said(*cases):
    runs = case_runs([make_result(*cases)])
    comparison = compare(runs)
    return comparison, [block.text for block in opening(comparison, runs)]


def test_the_ceiling_wins_nothing_and_a_framework_gets_a_share_of_it():
    comparison, lines = said(case("a", 1), case("a", 16, engine="dcp"))
    assert lines[0] == "DCP gets 6% of the best save throughput of this storage, and 6% for loads."
    assert comparison.conclusions == [] and set(comparison.leads.values()) == {None}


def test_the_frameworks_store_is_named_where_the_ceilings_is_another():
    cases = case("a", 1), case("b", 3), case("a", 16, engine="dcp"), case("b", 8, engine="dcp")
    comparison, lines = said(*cases)
    assert {each.leader for each in comparison.conclusions} == {"b"}
    assert lines[0].startswith("Store: b saves fastest (2.00× ahead of a)")
    assert lines[1] == "That holds for DCP."


def test_both_winners_are_named_where_one_stream_reverses_them():
    comparison, lines = said(case("a", 2, 5, concurrency=32), case("b", 5, 30, concurrency=32))
    assert lines[0] == (
        "Store: a is 2.50× faster with 32 requests in flight; b is 6.00× faster for one stream, as "
        "Trainer, Lightning and DCP write by default."
    )
    [saves] = [each for each in comparison.conclusions if each.metric == "save_s"]
    assert (saves.leader, saves.one_stream_leader) == ("a", "b")


@pytest.mark.parametrize(
    ("rates", "ending"),
    [((30, 5), "and for one stream too."), ((30, 28), "it is not clear."), ((0, 0), "may differ.")],
)
def test_a_lead_says_what_it_holds_for(rates, ending):
    _, lines = said(case("a", 2, rates[0] or None), case("b", 5, rates[1] or None))
    assert lines[0].startswith("Store: a") and lines[1].endswith(ending)


def test_a_lead_for_one_stream_within_the_trials_own_spread_names_no_store():
    steady, noisy = case("a", 2, 20), case("b", 2, 30)
    noisy.one_stream.save_spread = noisy.one_stream.load_spread = 2.0
    comparison, _ = said(steady, noisy)
    assert {each.one_stream_leader for each in comparison.conclusions} == {None}


def test_two_stores_are_not_called_level_where_the_client_was_the_limit():
    cases = case("a", 2), case("b", 2)
    assert "no clear difference" in said(*cases)[1][0]
    on_hosts(make_result(cases[0]), 1)
    for info in cases[0].ranks:
        info.cpus = 2
    for sample in (*cases[0].saves, *cases[0].loads):
        for part in sample.ranks:
            part.cpu_s, part.idle_cores = 0.3 * part.done_s, 0.01
    comparison, lines = said(*cases)
    assert all(each.is_client_bound for each in comparison.conclusions)
    assert lines[0].startswith(
        "Store: the client was the bottleneck, which hides any difference in save"
    )
