import random

import pytest

from ckptbench.analysis.figures.stragglers import scores, stragglers
from ckptbench.commands.report.formats import formats_of
from tests.support.command import TINY
from tests.support.results import make_case, make_result, on_hosts
from tests.support.servers import flags


def case_with(seconds, ranks=4, hosts=1, size=lambda rank: 1, field="done_s"):
    """`seconds(rank, step)` is how long each rank's save takes."""
    rng = random.Random(1)
    case = on_hosts(make_result(make_case([1] * 6, [], ranks=ranks)), hosts).cases[0]
    for save in case.saves:
        for part in save.ranks:
            part.done_s, part.stored_bytes = 1, size(part.rank)
            setattr(part, field, seconds(part.rank, save.step) * rng.uniform(0.9, 1.1))
    return case


def named(case):
    return [(each.phase, each.host, each.ranks, each.since_step) for each in stragglers(case)]


def test_a_rank_that_is_slow_again_and_again_is_named_with_its_cost():
    case = case_with(lambda rank, _: 4 if rank == 2 else 1)
    assert named(case) == [("save", None, [2], None)]
    assert stragglers(case)[0].cost_s == pytest.approx(3, rel=0.15)
    assert [round(score.save) for score in scores(case)] == [1, 1, 4, 1]


def test_more_bytes_one_bad_save_or_a_slow_spell_for_all_make_no_straggler():
    assert (
        named(case_with(lambda rank, _: 1 + 9 * (rank == 0), size=lambda r: 1 + 9 * (r == 0))) == []
    )
    assert named(case_with(lambda rank, step: 9 if (rank, step) == (1, 3) else 1)) == []
    assert named(case_with(lambda _, step: 9 if step > 3 else 1)) == []


def test_a_rank_that_falls_behind_its_own_earlier_saves_is_named():
    case = case_with(lambda rank, step: 3 if rank == 1 and step > 3 else 1)
    assert named(case) == [("save", None, [1], 4)]


def test_a_slow_host_is_named_once_and_a_slow_rank_does_not_blame_its_host():
    assert named(case_with(lambda rank, _: 1 + 3 * (rank % 2), hosts=2)) == [
        ("save", "host-1", [1, 3], None)
    ]
    assert named(case_with(lambda rank, _: 1 + 3 * (rank == 3), hosts=2)) == [
        ("save", None, [3], None)
    ]


def test_slow_steps_are_named():
    assert named(case_with(lambda rank, _: 1 + (rank == 0), field="step_s")) == [
        ("step", None, [0], None)
    ]


def test_a_result_of_1024_ranks_stays_small_and_names_its_one_straggler():
    case = case_with(lambda rank, _: 3 if rank == 777 else 1, ranks=1024, hosts=128)
    assert named(case) == [("save", None, [777], None)]
    sizes = {each.name: len(each.render([make_result(case)])) for each in formats_of("run")}
    assert sizes["json"] < 4e6 and sizes["html"] < 7e6 and sizes["md"] < 4e3


def test_one_slowed_rank_of_four_is_named(cli, target):
    options = (*flags(target), *TINY, "--ranks", 4, "--strategy", "async-process", "--json")
    slowed = ("--inject", "slow:rank=1,rate=500kB/s", "--iterations", 3)
    warnings = cli("run", *options, *slowed).json["cases"][0]["warnings"]
    assert ("straggler", [1]) in [(each["code"], each.get("ranks")) for each in warnings]
    assert "injected" in [each["code"] for each in warnings]


def test_an_injected_error_fails_its_step(cli):
    options = ("--inject", "error:rank=1,step=2", "--strategy", "async", "--json")
    [case] = cli("run", *TINY, *options, code=3).json["cases"]
    assert len(case["saves"]) == 1 and case["error"].startswith("rank 1: cannot write step-000002")
