import itertools

import pytest

from tests.support.command import TINY

SCHEDULE = ("--steps", 6, "--save-every", 2, "--crash-at", 5, "--fault", "preempt", "--json")


@pytest.mark.parametrize(
    ("engine", "strategy"),
    [
        ("native", "sync"),
        ("native", "async-process"),
        *(
            pytest.param(*pair, marks=pytest.mark.thorough)
            for pair in itertools.product(("native", "dcp"), ("async", "async-overlap", "staged"))
        ),
    ],
)
def test_a_save_within_the_notice_loses_no_step(cli, engine, strategy):
    [case] = cli("drill", *TINY, *SCHEDULE, "--engine", engine, "--strategy", strategy).json[
        "cases"
    ]
    [fault] = case["drill"]["faults"]
    assert fault["saved_in_time"] and 0 < fault["margin_s"] < 30
    assert (fault["resumed_from_step"], fault["steps_lost"]) == (5, 0)
    assert case["drill"]["verified"] and case["drill"]["largest_fit_bytes"] > case["payload_bytes"]


def test_a_missed_deadline_is_a_real_kill_and_resumes_from_the_checkpoint_before(cli):
    slow = ("--inject", "slow:rank=1,rate=0.25MB/s", "--grace", "0.5s")
    [case] = cli("drill", *TINY, *SCHEDULE, *slow).json["cases"]
    [fault] = case["drill"]["faults"]
    assert fault["saved_in_time"] is False and fault["margin_s"] < -0.5
    assert (fault["resumed_from_step"], fault["left"]["committed_steps"]) == (4, [2, 4])
    assert (
        case["drill"]["verified"] and case["drill"]["largest_fit_bytes"] < case["payload_bytes"] / 2
    )


def test_a_notice_goes_with_no_other_fault(cli):
    assert "--fault preempt" in cli("drill", "--fault", "kill", "--grace", "1s", code=2).stderr


def test_the_gate_fails_a_missed_deadline_and_holds_the_margin_to_a_budget(cli):
    cli("drill", *TINY, *SCHEDULE, "--grace", "1h", "-o", "met.json")
    cli("gate", "met.json", "--budget", "margin_s>=30min")
    assert "failed" in cli("gate", "met.json", "--budget", "margin_s>=1h", code=1).stdout

    slow = ("--inject", "slow:rank=1,rate=0.25MB/s", "--grace", "0.5s")
    cli("drill", *TINY, *SCHEDULE, *slow, "-o", "missed.json")
    said = cli("gate", "missed.json", "--budget", "recovery_s<=1h", code=1).stdout
    assert "no save committed within the notice of 500 ms, at step 5" in said
    checks = cli("gate", "missed.json", "--budget", "margin_s>=0", "--json", code=1).json["checks"]
    assert checks[-1]["verdict"] == "failed" and checks[-1]["candidate"] < 0
