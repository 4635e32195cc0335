"""Conclusions from seeded results whose truth is known."""

import itertools
import math
import random

import pytest

from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.comparison.axes import labels_of
from ckptbench.analysis.comparison.compare import compare
from ckptbench.analysis.comparison.conclusions import conclude
from ckptbench.analysis.figures.metrics import COMPARED
from ckptbench.report.conclusions import sentences
from tests.support.results import make_case, make_result, timed

TRIALS = 200


def sweep(rng, slowness, spread=0.05, **axes):
    """`slowness` gives a case's true time from its settings."""

    def times(seconds):
        luck = rng.gauss(0, 0.04)
        outliers = (2 if rng.random() < 0.05 else 1 for _ in range(5))
        return [seconds * each * math.exp(luck + rng.gauss(0, spread)) for each in outliers]

    cases = []
    for values in itertools.product(*axes.values()):
        settings = dict(zip(axes, values, strict=True))
        saves = times(slowness(**settings))
        stalls = times(0.02) if settings.get("strategy") == "async" else saves
        loads = times(slowness(**settings) / 2)
        cases.append(make_case(saves, loads, stalls, id="-".join(values), **settings))
    return conclude([[run] for run in case_runs([make_result(*cases)])], COMPARED)


def about(conclusions, setting="target", metric="save_s"):
    [found] = (c for c in conclusions if (c.setting, c.metric) == (setting, metric))
    return found


def trials(slowness, **axes):
    rng = random.Random(0)
    return [sweep(rng, slowness, **axes) for _ in range(TRIALS)]


BOTH = {"target": ("a", "b"), "strategy": ("sync", "async")}


def test_a_store_that_is_half_as_fast_again_is_always_named():
    for found in trials(lambda target, strategy: 1.5 if target == "b" else 1, **BOTH):
        assert about(found).leader == about(found, metric="load_s").leader == "a"
        assert about(found).ratio == pytest.approx(1.5, rel=0.4)
        assert about(found, "strategy", "stall_s").leader == "async"


@pytest.mark.parametrize("spread", [0.05, 0.3])
@pytest.mark.parametrize("axes", [BOTH, {"target": ("a", "b")}, BOTH | {"engine": ("x", "y", "z")}])
def test_a_tie_seldom_gets_a_winner(axes, spread):
    named = [about(each).leader for each in trials(lambda **_: 1, spread=spread, **axes)]
    assert named.count(None) >= 0.95 * TRIALS


def test_a_winner_that_changes_with_the_engine_is_never_named_for_all():
    def slowness(target, engine):
        return 1 if (target == "a") == (engine == "torch") else 1.5

    found = [about(each) for each in trials(slowness, target=("a", "b"), engine=("torch", "dcp"))]
    assert {each.leader for each in found} == {None}
    right = [[part.leader for part in each.parts] == ["a", "b"] for each in found]
    assert sum(right) >= 0.93 * TRIALS


def said(slowness, **axes):
    return sentences(sweep(random.Random(0), slowness, 0.001, **axes))


def test_each_setting_gets_a_sentence():
    store, strategy = said(lambda target, strategy: 8 if target == "b" else 1, **BOTH)
    assert (
        store.startswith("Store: a saves fastest (") and "× ahead of b) and loads fastest" in store
    )
    assert strategy.startswith("Strategy: async stalls least (")
    assert strategy.endswith("ahead of sync); no clear difference in save or load.")
    [store] = said(lambda target: 8 if target == "c" else 1, target=("a", "b", "c"))
    assert store.startswith("Store: c is clearly behind in save, load and stall, and the others")


def test_cases_that_differ_in_two_settings_at_once_say_nothing_of_either():
    results = [
        timed(id="a", target="a", engine="torch"),
        timed(9.0, id="b", target="b", engine="dcp"),
    ]
    conclusions = compare(case_runs(results)).conclusions
    assert {each.setting for each in conclusions} == {"case"}
    assert "several settings at once" in sentences(conclusions)[0]


def test_labels_hold_what_differs_and_not_what_follows_from_it():
    results = [
        timed(id=f"{target}{ranks}", target=target, backend=backend, concurrency=count, ranks=ranks)
        for target, backend, count in (("nfs", "local", 16), ("vendor-a", "s3", 32))
        for ranks in (1, 8)
    ]
    assert labels_of(case_runs(results))[1:3] == ["nfs, 8 ranks", "vendor-a, 1 rank"]


def test_two_folders_of_one_name_are_told_apart_by_their_paths():
    results = timed(), timed(3.0)
    for result, path in zip(results, ("/mnt/a", "/mnt/b"), strict=True):
        result.cases[0].location = f"{path}/ckptbench-1/case"
    assert about(compare(case_runs(results)).conclusions).leader == "/mnt/a"
