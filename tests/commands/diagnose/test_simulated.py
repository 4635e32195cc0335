"""The curve, the ladder, the sizing and the search, on storage whose true limits are known."""

import random

import pytest

from ckptbench.commands.diagnose.coordinator import diagnose_in
from ckptbench.commands.diagnose.curve import Curve
from ckptbench.commands.diagnose.ladder import Ladder
from ckptbench.commands.diagnose.page import page
from ckptbench.commands.diagnose.settings import tunables_of
from ckptbench.commands.diagnose.sizing import Sizing
from ckptbench.errors import DataError
from ckptbench.units import MB, MIB
from tests.support.simulatedlab import HEARTBEAT_S, Simulation, Storage

seeded = pytest.mark.parametrize("seed", range(5))


def diagnosed(storage, **options):
    simulation = Simulation(storage, **options)
    diagnosis = diagnose_in(simulation.lab)
    assert simulation.now_s <= diagnosis.time_limit_s + HEARTBEAT_S
    return simulation, diagnosis


def limits(diagnosis):
    return {diagnosis.save.limit, diagnosis.load.limit}


def traced(storage, **options):
    lab = Simulation(storage, **options).lab
    start = tunables_of(lab.experiments.start.config)
    curve = Curve(lab, start)
    curve.trace()
    return curve, Sizing(lab, curve), start


@pytest.mark.parametrize("knee", [1, 8, 32, 128])
def test_the_curve_bends_where_the_connections_fill_the_total_cap(knee):
    curve, _, _ = traced(Storage(connection_rate=5 * MB, total_rate=knee * 5 * MB), concurrency=2)
    assert curve.knee() == knee
    assert curve.rate_at(knee) == pytest.approx(knee * 5 * MB)


def test_a_fair_trial_has_a_part_for_each_connection_that_helps():
    _, sizing, start = traced(Storage(connection_rate=50 * MB, total_rate=400 * MB), concurrency=2)
    assert sizing.fair_bytes(start) == 2 * 32 * MIB
    assert sizing.fair_bytes(start | {"concurrency": 32}) == 8 * 32 * MIB


def test_smaller_parts_stand_in_where_a_fair_trial_would_take_too_long():
    _, sizing, given = traced(Storage(connection_rate=2 * MB), concurrency=2)
    start = sizing.scaled_down(given, 4 * MB)
    assert start == given | {"part_size_bytes": 8 * MIB}
    assert sizing.scaled_up(start | {"concurrency": 4}, start, given) == given | {"concurrency": 4}


def test_a_slow_engines_trial_is_sized_to_fill_the_longest_trial():
    """The second pilot is about seven times as large as the first."""
    storage = Storage(engine_rate=10 * MB, engine_fixed_s=2.0)
    lab = Simulation(storage, engine="dcp", client="boto3", time_limit_s=1200).lab
    start = tunables_of(lab.experiments.start.config)
    curve = Curve(lab, start)
    curve.trace()
    fitting_bytes = (lab.longest_s - 2.0) * 10 * MB
    ladder = Ladder(lab, curve, start, 1.2 * fitting_bytes)
    assert ladder.size_bytes == pytest.approx(fitting_bytes, rel=0.02)


@seeded
def test_a_total_cap_is_named_and_measured(seed):
    cap = random.Random(seed).uniform(20, 900) * MB
    _, found = diagnosed(Storage(total_rate=cap, noise=0.03), seed=seed, concurrency=2**seed)
    assert limits(found) == {"total-bandwidth"}
    for rung in found.save.evidence.ladder:
        assert rung.mb_s == pytest.approx(cap / MB, rel=0.1)


@seeded
def test_a_cap_on_each_connection_is_named_and_the_search_reaches_the_total_cap(seed):
    draw = random.Random(seed).uniform
    rate = draw(5, 30) * MB
    storage = Storage(connection_rate=rate, total_rate=draw(10, 30) * rate, noise=0.03)
    simulation, found = diagnosed(storage, seed=seed, concurrency=2)
    assert limits(found) == {"per-connection"}
    for phase, finding in found.findings.items():
        true_rate = simulation.true_rate(phase, finding.settings)
        assert true_rate > 0.85 * storage.total_rate
        assert finding.gain == pytest.approx(true_rate / (2 * rate), rel=0.15)


@seeded
def test_latency_is_named_and_met_with_more_requests(seed):
    storage = Storage(latency_s=random.Random(seed).uniform(0.01, 0.1), noise=0.03)
    _, found = diagnosed(storage, seed=seed, workload="kb", concurrency=4)
    assert limits(found) == {"latency"} and found.save.settings["concurrency"] == 256


@seeded
def test_a_busy_client_is_named_and_replaced(seed):
    pytest.importorskip("obstore")
    storage = Storage(request_cpu_s=0.002, noise=0.03)
    _, found = diagnosed(storage, seed=seed, workload="kb", concurrency=4, client="boto3")
    assert limits(found) == {"client-cpu"} and found.save.settings["client"] != "boto3"


@seeded
def test_a_slow_engine_is_named_and_gets_more_threads(seed):
    storage = Storage(total_rate=500 * MB, engine_rate=50 * MB, noise=0.03)
    _, found = diagnosed(storage, seed=seed, engine="dcp", client="boto3")
    assert limits(found) == {"engine"} and found.save.settings["dcp_threads"] == 8
    assert [rung.name for rung in found.save.evidence.ladder] == ["storage", "client", "engine"]
    assert found.save.evidence.engine_cost.value == pytest.approx(10, rel=0.15)


@pytest.mark.parametrize(("size", "is_blamed"), [("256KiB", True), ("1GiB", False)])
def test_an_engines_fixed_time_is_blamed_only_if_it_matters_at_full_size(size, is_blamed):
    storage = Storage(total_rate=30 * MB, engine_fixed_s=2)
    _, found = diagnosed(storage, engine="torch", client="boto3", size_per_rank=size)
    assert (found.save.limit == "engine") == is_blamed and not found.save.confirmed


def test_saves_and_loads_have_their_own_limits():
    storage = Storage(total_rate=200 * MB, connection_rate=10 * MB, load_connection_rate=200 * MB)
    _, found = diagnosed(storage, concurrency=4)
    assert (found.save.limit, found.load.limit) == ("per-connection", "total-bandwidth")
    assert found.save.confirmed and not found.load.confirmed


@pytest.mark.parametrize(("field", "cap"), [("host_rate", "host"), ("total_rate", "store")])
def test_several_hosts_tell_whose_cap_it_is(field, cap):
    _, found = diagnosed(Storage(**{field: 100 * MB}, noise=0.03), hosts=4)
    assert (found.save.cap, found.load.cap) == (cap, cap)


@pytest.mark.parametrize(("noise", "most_false"), [(0.03, 0), (0.1, 2)])
def test_noise_alone_confirms_no_gain_beyond_the_intervals_error_rate(noise, most_false):
    storage, findings = Storage(total_rate=200 * MB, noise=noise), []
    for seed in range(20):
        findings += diagnosed(storage, seed=seed, concurrency=8)[1].findings.values()
    assert sum(bool(finding.confirmed) for finding in findings) <= most_false


@pytest.mark.parametrize("credit_s", range(10, 130, 10))
def test_more_connections_are_not_promised_once_the_burst_credit_is_spent(credit_s):
    storage = Storage(connection_rate=10 * MB, credit_s=credit_s, rate_without_credit=6 * MB)
    _, found = diagnosed(storage, concurrency=1)
    assert limits(found) <= {"total-bandwidth", "unclear"} and not found.save.confirmed
    assert all(point.mb_s < 9 for point in found.save.evidence.curve)


def test_settings_that_the_store_refuses_are_left_out():
    _, found = diagnosed(Storage(connection_rate=10 * MB, most_connections=20), concurrency=2)
    assert found.save.confirmed and found.save.settings["concurrency"] <= 20


def test_trials_stay_within_what_the_hosts_admit():
    simulation, found = diagnosed(Storage(total_rate=200 * MB, most_bytes=100 * MIB))
    assert 0 < found.ladder_bytes <= simulation.lab.most_bytes <= 100 * MIB


def test_a_store_that_hardly_moves_gets_no_answer():
    _, found = diagnosed(Storage(connection_rate=1e3), time_limit_s=5)
    assert (found.save.limit, found.save.doubt) == ("unclear", "the time ran out")


def test_wrong_data_ends_the_diagnosis():
    with pytest.raises(DataError):
        diagnosed(Storage(corrupts=True))


def test_one_number_of_requests_is_called_yours():
    simulation, found = diagnosed(Storage(latency_s=0.01), size_per_rank="256KiB", concurrency=32)
    said = str(list(page(simulation.result, found)))
    assert "with your settings (lean, 1 in flight)" in said and "'1 (yours)'" in said
    assert "no more are in flight with --concurrency 32" in said
