"""What a save costs a trainer: on an injected clock, and in a command with one part made slow."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.support.command import ONCE, TINY

SPOILT = "tests.support.slowed"


def case_of(cli, fault, *options):
    options = (*TINY, "--ranks", 1, "--iterations", 3, "--json", *options)
    return cli("run", *options, module=SPOILT, env={"SLOWED": fault}).json["cases"]


class TimedModel:
    """A model whose work only moves its own clock on."""

    def __init__(self):
        self.now_s, self.pass_s = 0.0, 0.25

    def forward_and_backward(self, passes):
        self.wait(passes * self.pass_s)

    def update(self):
        self.wait(0.5)

    def wait(self, seconds):
        self.now_s += seconds


@pytest.fixture
def model():
    return TimedModel()


@pytest.fixture
def trainer(model, monkeypatch):
    """A trainer with a step time of 1 s, whose quiet steps have been timed."""
    from ckptbench.rank import trainer as module

    monkeypatch.setattr(module, "SmallTransformer", lambda _: model)
    bench = Mock(config=SimpleNamespace(compute="train", step_time_s=1.0))
    bench.link.working, bench.group.from_first = nullcontext, lambda value, _: value
    trainer = module.Trainer(bench, lambda: model.now_s)
    trainer.time_quiet_steps()
    return trainer


def test_the_passes_fill_the_step_time_and_a_wait_for_the_snapshot_is_not_counted(trainer, model):
    assert trainer.step() == trainer.step(lambda: model.wait(9)) == 1.5


def test_slower_steps_during_a_save_are_its_slowdown_alone(trainer, model):
    model.pass_s = 0.5
    for busy in (True, True, False):
        trainer.step(busy=busy)
    assert trainer.take_pace() == (1.5, 2.5, 2.0)
    assert trainer.take_pace() == (1.5, None, 0.0)


def test_faster_steps_during_a_save_are_no_gain(trainer, model):
    model.pass_s = 0.125
    trainer.step(busy=True)
    assert trainer.take_pace() == (1.5, 1.0, 0.0)


@pytest.mark.thorough
def test_a_writer_thread_that_holds_the_gil_shows_in_the_steps_and_not_in_the_stall(cli):
    [case] = case_of(cli, "gil", "--compute", "train", "--strategy", "async")
    summary = {name: case["summary"][f"{name}_s"]["median"] for name in ("stall", "lost")}
    assert summary["lost"] > summary["stall"]
    assert all(save["busy_step_s"] > save["step_s"] for save in case["saves"])
    assert "idle-compute" not in {warning["code"] for warning in case["warnings"]}


@pytest.mark.thorough
def test_an_overlapped_copy_stalls_only_for_what_outlasts_the_step(cli):
    [short] = case_of(cli, "copy", "--strategy", "async-overlap")
    [long] = case_of(cli, "copy", "--strategy", "async-overlap", "--step-time", "1s")
    assert short["summary"]["stall_s"]["median"] > long["summary"]["stall_s"]["median"]
    assert long["saves"][0]["ranks"][0]["snapshot_s"] >= 0.5
    assert "idle-compute" in {warning["code"] for warning in long["warnings"]}


@pytest.mark.thorough
def test_training_for_an_interval_is_no_hang(cli):
    options = ("--compute", "train", "--interval", "4s", "--hang-timeout", 2, "--iterations", 1)
    [case] = cli("run", *TINY, *options, "--strategy", "sync", "--json").json["cases"]
    assert case["saves"][1]["lost_s"] == case["saves"][1]["stall_s"]


@pytest.mark.thorough
def test_the_pass_that_changes_the_state_is_in_no_save(cli):
    slow = ("--inject", "slow:rank=0,rate=3MB/s", "--part-size", "16KiB", "--iterations", 2)
    [case] = case_of(cli, "step", "--strategy", "async", *slow)
    assert min(save["save_s"] for save in case["saves"][:-1]) < 0.5


def test_a_snapshot_that_ends_after_the_state_has_changed_fails_verification(cli):
    options = (*TINY, *ONCE, "--strategy", "async-overlap")
    done = cli("run", *options, module=SPOILT, env={"SLOWED": "late"}, code=4)
    assert "differs at byte" in done.stderr


def test_the_backward_pass_stays_on_the_trainers_thread():
    """On a GPU autograd would hand it to a thread of its own, whose time the save would get."""
    import torch

    from ckptbench.rank.state.training import SmallTransformer

    model, may_hand_over = SmallTransformer(None), []
    weight = next(model._model.parameters())
    weight.register_hook(lambda _: may_hand_over.append(torch._C._is_multithreading_enabled()))
    model.forward_and_backward(1)
    assert may_hand_over == [False]
