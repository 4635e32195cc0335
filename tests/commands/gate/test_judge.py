import math
import random

import pytest
from scipy import stats

from ckptbench.analysis import student
from ckptbench.analysis.figures.latency import bucket_of
from ckptbench.analysis.schema import CaseWarning, Requests
from ckptbench.commands.gate import slowdown
from ckptbench.commands.gate.budgets import BUDGET
from ckptbench.commands.gate.judge import judge
from ckptbench.commands.gate.rules import Rules
from ckptbench.errors import UsageError
from tests.support.needs import thorough
from tests.support.noise import alarm_rate, drifting_series, failures_in_a_row, noisy_run
from tests.support.results import failed, make_case, make_result, on_hosts, timed

STEADY = (0.99, 1.0, 1.01, 1.0, 0.98, 1.02)
NOISY = (0.7, 1.0, 1.3, 0.8, 1.2, 1.1)


def gate(candidate, history=(1.0,), pinned=None, **rules):
    baseline = [timed(each) if isinstance(each, float) else each for each in history]
    return judge([candidate], Rules(**rules), [baseline], pinned and [[pinned]])


def check(outcome, metric="save_s", against="history"):
    return next(c for c in outcome.checks if (c.metric, c.against) == (metric, against))


@pytest.mark.parametrize(
    ("slower", "candidates", "least", "most"),
    [(0, 1, 0, 0.06), (0.3, 1, 0.9, 1), (0.2, 3, 0.9, 1)],
)
def test_in_noise_it_seldom_cries_wolf_and_finds_real_slowdowns(slower, candidates, least, most):
    assert least <= alarm_rate(slower, candidates, trials=600 if slower else 2000) <= most


def test_storage_that_drifts_seldom_fails_and_a_slow_creep_still_does():
    rng = random.Random(0)
    alarms = [failures_in_a_row(drifting_series(rng, 30)) for _ in range(60)]
    assert sum(alarms) <= 0.07 * 60 * 20
    creeping = ([noisy_run(rng, 0.02 * max(n - 9, 0)) for n in range(30)] for _ in range(20))
    assert all(map(failures_in_a_row, creeping))


@pytest.mark.parametrize("freedom", [1, 2.5, 4, 19, 200, 5000])
def test_the_t_distribution_agrees_with_scipy(freedom):
    for t in (-4, -0.3, 0, 0.01, 1, 1.8, 2.5, 8, 40):
        assert student.tail(t, freedom) == pytest.approx(stats.t.sf(t, freedom), rel=1e-7)
    assert student.critical(0.002, freedom) == pytest.approx(stats.t.isf(0.002, freedom))


def test_without_drift_the_p_value_is_the_pooled_t_test_on_logs(monkeypatch):
    monkeypatch.setattr(slowdown, "DRIFT", 1e-9)
    outcome = judge([timed(1.4), timed(1.1)], Rules(), [[timed(each) for each in NOISY]])
    logs = [[math.log(x) for x in side] for side in ((1.4, 1.1), NOISY)]
    expected = stats.ttest_ind(*logs, alternative="greater").pvalue
    assert check(outcome).p_value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("history", "seconds", "verdict", "rule"),
    [
        (STEADY, 1.15, "regression", "t-test"),
        (STEADY, 1.08, "pass", "t-test"),
        (STEADY, 0.8, "improved", "t-test"),
        (NOISY, 1.3, "inconclusive", "t-test"),
        (NOISY, 0.8, "pass", "t-test"),
        ((1.0,) * 5, 1.11, "regression", "t-test"),
        (STEADY[:4], 1.24, "pass", "threshold"),
        (STEADY[:4], 1.26, "regression", "threshold"),
        ((1.0,), 1.25, "pass", "threshold"),
        ((1.0,), 0.7, "improved", "threshold"),
        ((0.002,) * 6, 0.006, "pass", "t-test"),
        ((0.002,), 0.006, "pass", "threshold"),
        ((3.0,) * 30 + (1.0,) * 20, 1.2, "regression", "t-test"),
    ],
)
def test_verdicts(history, seconds, verdict, rule):
    outcome = gate(timed(seconds), history)
    assert (check(outcome).verdict, check(outcome).rule, outcome.verdict) == (
        verdict,
        rule,
        verdict,
    )
    assert outcome.exit_code == (verdict == "regression")


def test_what_it_says_that_it_detects_is_where_it_starts_to_fail():
    row = check(gate(timed(), NOISY))
    edge = row.baseline * (1 + row.detectable)
    codes = [gate(timed(edge * x, stall_s=1.0), NOISY).exit_code for x in (0.99, 1.01)]
    assert codes == [0, 1]


def test_strict_and_a_given_threshold_fail_what_noise_would_excuse():
    assert gate(timed(1.4), NOISY).exit_code == 0
    assert gate(timed(1.4), NOISY, strict=True).exit_code == 1
    assert check(gate(timed(1.4), NOISY, max_slowdown=0.25)).verdict == "regression"


def test_a_pinned_reference_catches_creep():
    assert gate(timed(1.4), (1.35,)).exit_code == 0
    assert gate(timed(1.4), (1.35,), pinned=timed(1.0)).exit_code == 1


def test_rates_memory_and_latency_can_be_gated():
    assert check(gate(timed(2.0), metric=("save_mb_s",)), "save_mb_s").change == -0.5
    before, after = on_hosts(timed(), 1), on_hosts(timed(), 1)
    after.cases[0].summary.peak_host_bytes *= 2
    for result, bucket in ((before, 1000), (after, 1100)):
        result.cases[0].requests = [Requests(op="put", size_class="8MiB+", buckets={bucket: 9})]
    outcome = gate(after, [before], metric=("peak_host_bytes", "write_p99_s"))
    assert [c.verdict for c in outcome.checks] == ["regression"] * 2
    with pytest.raises(UsageError, match="none of these cases measured it"):
        gate(after, [before], metric=("peak_device_bytes",))


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("save_mb_s>=500", 0),
        ("save_mb_s > 1GB/s", 1),
        ("LOAD<=600ms", 0),
        ("case:stall_s<=0.9", 1),
    ],
)
def test_budgets_need_no_baseline(text, code):
    assert judge([timed()], Rules(budget=(BUDGET.parse(text),))).exit_code == code


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("save_mb_s", "in quotes"),
        ("save_mb_s>=1Gb/s", "bits a second"),
        ("save_s>=2", "less is better"),
        ("sav_s<=2", "did you mean 'save_s'"),
        ("other:save_s<=2", "fits no case"),
    ],
)
def test_a_budget_that_could_not_fail_is_refused(text, cause):
    with pytest.raises(UsageError, match=cause):
        judge([timed()], Rules(budget=(BUDGET.parse(text),)))


@pytest.mark.parametrize(
    "setting", [{"ranks": 4}, {"data": "zeros"}, {"fsync": False}, {"interval_s": 2.0}]
)
def test_other_work_is_incomparable_and_the_difference_is_named(setting):
    outcome = gate(timed(**setting))
    assert (outcome.verdict, outcome.exit_code) == ("incomparable", 2)
    assert [change.setting for change in outcome.checks[0].differences] == list(setting)


def test_a_new_id_alone_is_incomparable_and_so_are_more_hosts():
    assert gate(timed(id="other", ranks=4)).exit_code == 2
    assert gate(on_hosts(timed(), 2)).exit_code == 2


def test_tuning_is_shown_and_compared():
    outcome = gate(timed(2.0, concurrency=1))
    assert outcome.exit_code == 1
    assert [change.setting for change in outcome.differences["case"]] == ["concurrency"]


def test_a_vanished_case_fails_and_a_new_one_does_not():
    both = make_result(make_case(), make_case(id="other"))
    assert gate(timed(), [both]).verdict == "failed"
    assert gate(timed(), [both], case=("case",)).exit_code == 0
    assert [gate(both, strict=strict).exit_code for strict in (False, True)] == [0, 1]


def test_failed_and_unverified_results_fail_even_with_accept():
    unverified, stopped = timed(), timed()
    unverified.cases[0].loads[1].verified = False
    stopped.status = "interrupted"
    for result in (failed(timed()), unverified, stopped, failed(timed(ranks=4))):
        assert gate(result).exit_code == gate(result, accept="why").exit_code == 1


def test_failed_injected_and_own_runs_are_no_baseline():
    injected, candidate = timed(9.0), timed(2.0)
    injected.cases[0].warnings.append(CaseWarning(code="injected", message=""))
    outcome = gate(candidate, [1.0, failed(timed(9.0)), injected, candidate])
    assert (outcome.exit_code, check(outcome).baseline_runs) == (1, 1)
    with pytest.raises(UsageError, match="never its own baseline"):
        gate(candidate, [candidate])


def test_a_sandbox_is_refused():
    with pytest.raises(UsageError, match="--allow-sandbox"):
        gate(timed(sandbox=True))
    assert gate(timed(sandbox=True), [timed(sandbox=True)], allow_sandbox=True).exit_code == 0


def test_a_pass_tells_that_the_saves_were_not_durable():
    outcome = judge([timed(fsync=False)], Rules(budget=(BUDGET.parse("save_mb_s>=1"),)))
    assert outcome.exit_code == 0 and "not durable" in outcome.notes[0]


@pytest.mark.parametrize(("stall_s", "verdict"), [(0.008, "regression"), (0.0049, "pass")])
def test_a_gpus_stall_of_a_few_milliseconds_is_gated(stall_s, verdict):
    outcome = gate(timed(stall_s=stall_s), [timed(stall_s=0.004)], max_slowdown=0.1)
    assert check(outcome, "stall_s").verdict == verdict


@pytest.mark.parametrize(("usual_s", "verdict"), [(0.0002, "regression"), (0.00001, "pass")])
def test_a_request_latency_that_doubles_is_gated_unless_it_is_mere_microseconds(usual_s, verdict):
    def with_reads(seconds):
        result = timed()
        reads = Requests(op="read", size_class="", count=9, buckets={bucket_of(seconds): 9})
        result.cases[0].requests = [reads]
        return result

    outcome = gate(with_reads(2 * usual_s), [with_reads(usual_s)], metric=("read_p99_s",))
    assert check(outcome, "read_p99_s").verdict == verdict


def with_saves(*seconds):
    return make_result(make_case(seconds))


@pytest.mark.parametrize("history", [(2.0,), tuple(2 * each for each in STEADY)])
@pytest.mark.parametrize("saves", [(2, 2, 8, 2, 2), (2, 6, 2, 6, 2), (2, 4.5, 2) * 20])
def test_slow_saves_that_leave_the_median_alone_fail_by_their_total_time(history, saves):
    outcome = gate(with_saves(*saves), history)
    row = check(outcome)
    assert (outcome.exit_code, row.verdict, row.rule) == (1, "regression", "total")
    assert row.candidate == pytest.approx(sum(saves) / len(saves))
    assert gate(with_saves(*saves), history, max_slowdown=0.9).exit_code == 0


def test_a_brief_pause_and_a_spike_that_the_baseline_has_too_pass():
    assert gate(with_saves(0.05, 0.05, 0.3, 0.05, 0.05), (0.05,)).exit_code == 0
    assert gate(with_saves(2, 2, 11, 2, 2), [with_saves(2, 8, 2, 2, 2)]).exit_code == 0


@pytest.mark.parametrize("history", [1, thorough(10)])
def test_in_noise_the_total_time_adds_no_false_alarm_and_finds_a_neighbour(history):
    def rules_that_fail(worst_save):
        baseline = [noisy_run(rng, iterations=5) for _ in range(history)]
        outcome = judge([noisy_run(rng, 0, 5, worst_save)], Rules(), [baseline])
        return {each.rule for each in outcome.checks if each.fails}

    rng = random.Random(1)
    assert [rules_that_fail(1) for _ in range(1000)].count({"total"}) == 0
    assert sum(bool(rules_that_fail(4)) for _ in range(200)) >= 0.9 * 200
