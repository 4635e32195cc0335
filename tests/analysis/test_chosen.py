"""A winner is named only among cases that agree in all else that their users chose."""

import pytest

from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.comparison.axes import labels_of
from ckptbench.analysis.comparison.compare import compare
from ckptbench.commands.advise.advice import advise
from ckptbench.commands.advise.page import recommendation
from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.repeat import target_options
from ckptbench.planning.request import parse_request, run_options
from ckptbench.report.conclusions import sentences
from tests.support.command import TINY
from tests.support.link import behind_link
from tests.support.results import like_the_test, make_case, make_result, on_hosts, refreshed, timed
from tests.support.servers import reach


def planned(seconds, stored=True, **options):
    """Results of the cases that these options plan. Release 1 `stored` no options."""
    plans = Planner(parse_request(options, run_options())).plan(Capacity()).cases
    cases = [make_case([seconds] * 4, [seconds] * 4, id=plan.id) for plan in plans]
    for case, plan in zip(cases, plans, strict=True):
        case.config, case.location = plan.config, f"{plan.target.place}/ckptbench-1/{plan.folder}"
        case.options = target_options(plan.target) | plan.chosen if stored else None
        case.payload_bytes = plan.work.payload_bytes()
        refreshed(case)
    return make_result(*cases)


def store_winners(*results):
    found = compare(case_runs(results)).conclusions
    return {each.leader for each in found if each.setting == "target" and each.metric == "save_s"}


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize(
    "tuning", [{"concurrency": 4}, {"part_size": "64MiB"}, {"client": "obstore"}], ids=str
)
def test_a_store_and_a_chosen_setting_that_differ_together_have_no_winner(tuning, stored):
    good = planned(2, stored, target="good=s3://good")
    bad = planned(1, stored, target="bad=s3://bad", **tuning)
    runs = case_runs([good, bad])
    assert store_winners(good, bad) == set()
    name = next(iter(tuning)).replace("_", "-")
    assert f"at once (store and {name})" in sentences(compare(runs).conclusions)[0]
    advice = advise(runs, like_the_test(2))
    assert (advice.winner, advice.break_even) == (None, None)
    assert f"(store and {name})" in recommendation(advice)


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize(
    ("on_folder", "on_bucket"),
    [
        ({}, {}),
        ({}, {"concurrency": 16}),
        ({"iterations": 9}, {}),
        ({}, {"client": "obstore"}),
        ({"direct": False}, {}),
    ],
    ids=str,
)
def test_what_followed_from_the_store_or_does_not_apply_hides_no_winner(
    on_folder, on_bucket, stored
):
    results = [
        planned(1, stored, target="nfs=/mnt/nfs", **on_folder),
        planned(2, stored, target="s3=s3://bucket", **on_bucket),
    ]
    assert store_winners(*results) == {"nfs"}
    assert advise(case_runs(results), like_the_test(2)).winner.startswith("nfs-")


def test_a_store_that_was_measured_otherwise_is_named_as_left_out():
    results = [
        planned(2, target="a=s3://a"),
        planned(4, target="b=s3://b"),
        planned(1, target="c=s3://c", concurrency=64),
    ]
    said = sentences(compare(case_runs(results)).conclusions)
    assert said[0].startswith("Store (without c, where other settings differ too): a saves fastest")


def test_a_store_that_had_more_hosts_is_no_winner():
    results = [
        on_hosts(timed(s, id=n, target=n, ranks=4), h) for n, s, h in (("a", 1, 4), ("b", 3, 1))
    ]
    assert store_winners(*results) == set()


@pytest.mark.parametrize("lead", [1.15, 1.21, 1.23, 1.26, 2])
def test_the_text_and_the_leads_follow_one_rule(lead):
    comparison = compare(case_runs([timed(id="a", target="a"), timed(lead, id="b", target="b")]))
    is_named = "a saves fastest" in sentences(comparison.conclusions)[0]
    assert is_named == bool(comparison.leads["save_s"]) == (lead > 1.2)


@pytest.mark.parametrize("name", ["cloudflare-r2", "x-r4-r2", "ckptbench-x"])
def test_a_targets_name_changes_no_figure(name):
    def forecasts(name):
        sizes = ((1, 2, 1), (1.5, 4, 2))
        results = [
            on_hosts(planned(s, target=f"{name}=/mnt/a", ranks=r, strategy="sync"), hosts)
            for s, r, hosts in sizes
        ]
        return [(c.best, c.worst) for c in advise(case_runs(results), like_the_test(64)).choices]

    assert len(forecasts(name)) == 1 and forecasts(name) == forecasts("plain")


def test_a_store_that_was_fast_only_at_first_does_not_lead():
    burst = make_case([1.0] * 12 + [6.0] * 8, id="burst", target="burst")
    steady = make_case([3.0] * 20, id="steady", target="steady")
    assert store_winners(make_result(burst, steady)) == {"steady"}


def test_advice_never_prefers_a_store_that_is_not_durable():
    memory, disk = (timed(s, s, id=name, target=name) for name, s in (("shm", 1), ("disk", 30)))
    memory.cases[0].storage.durability = "none"
    advice = advise(case_runs([memory, disk]), like_the_test(2))
    assert [choice.store for choice in advice.choices] == ["disk"] and "shm" in advice.left_out


def test_a_lead_in_loads_from_a_cache_is_called_that():
    cached = timed(1, 0.1, id="b", target="b")
    cached.cases[0].storage.cache = "uncontrolled"
    refreshed(cached.cases[0])
    [said] = sentences(compare(case_runs([timed(), cached])).conclusions)
    assert "b loads fastest (5.00× ahead of local), but its loads may come from memory" in said


def test_real_runs_remember_what_was_chosen(cli, s3):
    for name, concurrency in (("good", 1), ("bad", 4)):
        with behind_link(s3) as store:
            place = ("--target", f"{name}={s3.place}", *reach(store))
            cli("run", *place, *TINY, "--concurrency", concurrency, "-o", f"{name}.json")
    for command in (
        ("compare",),
        ("advise", "--gpus", 2, "--gpus-per-host", 2, "--checkpoint-size", "1GB"),
    ):
        said = cli(*command, "good.json", "bad.json").stdout
        assert "several settings at once (store and concurrency)" in said and "Choose" not in said


def test_a_command_between_the_phases_on_one_store_alone_confounds():
    good = planned(2, target="good=s3://good", strategy="sync")
    bad = planned(1, target="bad=s3://bad", strategy="sync")
    assert store_winners(good, bad) == {"bad"}
    good.cases[0].options["between"] = "..."
    assert store_winners(good, bad) == set()


def test_a_storage_option_tells_two_cases_of_one_store_apart():
    plain = planned(2, target="a=s3://a", strategy="sync")
    cold = planned(
        1, target="a=s3://a", strategy="sync", storage_option=["storage_class=GLACIER_IR"]
    )
    assert labels_of(case_runs([plain, cold]))[1] == "storage-option storage_class=GLACIER_IR"
