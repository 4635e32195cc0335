"""What jobs on GPUs do, imitated on a CPU, and steps that vary by themselves."""

import random
import statistics
import sys

import pytest

from ckptbench.commands.record.page import answer
from tests.commands.record.test_figures import Rank, case_of
from tests.support.gpuhabits import habit_job
from tests.support.jobs import recorded


def on_a_gpu():
    rank = Rank()
    rank.log.identity.device = "cuda"
    return rank


@pytest.mark.parametrize("steps_ahead", [1, 3])
def test_a_save_is_not_charged_with_the_steps_that_the_gpu_had_yet_to_run(steps_ahead):
    rank = on_a_gpu()
    rank.train(20)
    for number in range(4):
        rank.call(0.75 * steps_ahead + 0.25)
        if number < 3:
            rank.train(steps_ahead, each_s=0.25)
            rank.train(20)
    case = case_of(rank)
    assert [(save.stall_s, save.save_s) for save in case.saves] == [(0.25, 0.25)] * 4
    assert [save.lost_s for save in case.saves] == [0.25, 0.25, 0.25, None]
    assert case.saves[0].recorded.phases == {"writing": 0.25}


LENGTHS = {
    "even": lambda rng: rng.uniform(0.05, 0.45),
    "skewed": lambda rng: rng.lognormvariate(-1.6, 0.6),
    "a few long": lambda rng: 1.0 if rng.random() < 0.1 else 0.2,
}


def mean_loss_s(seed, length_s, slowdown_s=0.0, saves=12, make=Rank):
    rng, rank = random.Random(seed), make()
    for number in range(saves + 1):
        for _ in range(10):
            rank.train(1, each_s=length_s(rng))
        if number < saves:
            rank.call(0.01)
            rank.now += slowdown_s
    return statistics.fmean(save.lost_s for save in case_of(rank).saves)


@pytest.mark.parametrize("make", [Rank, on_a_gpu])
@pytest.mark.parametrize("lengths", LENGTHS)
def test_steps_that_vary_by_themselves_are_no_cost_of_the_saves(lengths, make):
    losses_s = [mean_loss_s(seed, LENGTHS[lengths], make=make) for seed in range(60)]
    assert sum(loss_s == pytest.approx(0.01) for loss_s in losses_s) >= 57


@pytest.mark.parametrize(("slowdown_s", "saves"), [(3.0, 4), (0.15, 60)])
def test_a_slowdown_counts_if_it_stands_out_at_one_save_or_over_many(slowdown_s, saves):
    losses_s = [mean_loss_s(seed, LENGTHS["even"], slowdown_s, saves) for seed in range(10)]
    assert statistics.fmean(losses_s) == pytest.approx(slowdown_s + 0.01, rel=0.1)


def test_saves_after_the_last_step_that_was_seen_are_told_apart():
    rank = Rank()
    rank.train(3)
    for _ in range(4):
        rank.now += 9
        rank.call(1)
    assert "waits 1 s at each checkpoint of 1 GiB, which is 10% of" in answer(case_of(rank))


@pytest.mark.parametrize("habit", ["steps-in-backward", "graph", "overflows"])
def test_each_step_is_counted_and_each_save_stalls_training(cli, habit):
    _, case = recorded(cli, sys.executable, habit_job(cli), "out", habit)
    assert [save["step"] for save in case["saves"]] == [4, 8, 12]
    assert (case["job"]["steps"], case["config"]["strategy"]) == (14, "sync")
    assert all(save["stall_s"] >= 0.05 for save in case["saves"])
    assert case["parameters"] == 2 * 256 * 256


def test_a_dummy_step_hides_no_resume_and_is_not_counted(cli):
    command = (sys.executable, habit_job(cli), "out", "dummy-step")
    recorded(cli, *command)
    _, case = recorded(cli, *command)
    assert (len(case["loads"]), case["job"]["steps"]) == (1, 2)
