"""What a save costs a trainer. The command runs with a writer or a copy that is made slow."""

from tests.support.command import ONCE, TINY

SPOILT = "tests.support.slowed"


def case_of(cli, fault, *options):
    options = (*TINY, "--ranks", 1, "--iterations", 3, "--json", *options)
    return cli("run", *options, module=SPOILT, env={"SLOWED": fault}).json["cases"]


def test_a_writer_thread_that_holds_the_gil_shows_in_the_steps_and_not_in_the_stall(cli):
    [case] = case_of(cli, "gil", "--compute", "train", "--strategy", "async")
    summary = {name: case["summary"][f"{name}_s"]["median"] for name in ("stall", "lost")}
    assert summary["lost"] > summary["stall"] + 0.25
    assert all(save["busy_step_s"] > save["step_s"] for save in case["saves"])
    assert "idle-compute" not in {warning["code"] for warning in case["warnings"]}


def test_an_overlapped_copy_stalls_only_for_what_outlasts_the_step(cli):
    [short] = case_of(cli, "copy", "--strategy", "async-overlap")
    [long] = case_of(cli, "copy", "--strategy", "async-overlap", "--step-time", "1s")
    assert short["summary"]["stall_s"]["median"] > 0.4 > long["summary"]["stall_s"]["median"]
    assert long["saves"][0]["ranks"][0]["snapshot_s"] >= 0.5
    assert "idle-compute" in {warning["code"] for warning in long["warnings"]}


def test_training_for_an_interval_is_no_hang(cli):
    options = ("--compute", "train", "--interval", "4s", "--hang-timeout", 2, "--iterations", 1)
    [case] = cli("run", *TINY, *options, "--strategy", "sync", "--json").json["cases"]
    assert case["saves"][1]["lost_s"] == case["saves"][1]["stall_s"]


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
