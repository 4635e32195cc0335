import math
import random
import shlex
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptbench.analysis.caseruns import case_runs
from ckptbench.commands.advise.advice import advise
from ckptbench.commands.advise.cluster import Cluster, forecast, goodput
from ckptbench.commands.advise.page import recommendation
from ckptbench.commands.advise.scaling import rate_bounds
from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.request import parse_request, run_options
from tests.support.results import (
    like_the_test,
    make_case,
    make_result,
    on_hosts,
    refreshed,
    timed,
    write,
)

DAY_S = 86_400


def sized(name, hosts, save_s, filesystem="lustre", **settings):
    """1 GB and 2 ranks on each host."""
    settings |= {"id": f"{name}-r{2 * hosts}", "ranks": 2 * hosts, "target": name}
    result = timed(save_s, save_s, **settings)
    result.cases[0].storage.filesystem = filesystem
    result.cases[0].payload_bytes *= hosts
    refreshed(result.cases[0])
    return on_hosts(result, hosts)


def test_a_sync_case_follows_youngs_formula():
    cluster = like_the_test(2, mtbf_s=DAY_S, restart_time_s=100)
    choice = advise(case_runs([timed(30, 20)]), cluster).choices[0]
    interval_s = math.sqrt(2 * 30 * DAY_S)
    lost = 30 / interval_s + (interval_s / 2 + 120) / DAY_S
    assert choice.best == choice.worst and choice.ceiling
    assert choice.best.interval_s == pytest.approx(interval_s)
    assert choice.best.lost_gpu_hours_per_day == pytest.approx(lost * 48, rel=0.03)


def test_an_async_interval_is_never_shorter_than_its_save_which_a_failure_loses():
    results = [timed(500, 20, stall_s=0.5, strategy="async")]
    best = (
        advise(case_runs(results), like_the_test(2, mtbf_s=DAY_S, restart_time_s=0)).choices[0].best
    )
    assert best.interval_s == pytest.approx(500)
    assert best.goodput == pytest.approx(1 - 0.5 / 500 - (250 + 20 + 500) / DAY_S, abs=1e-4)


def test_no_winner_is_named_until_more_hosts_part_the_bounds():
    results = [sized("fast", 1, 1.0), sized("slow", 1, 8.0)]
    advice = advise(case_runs(results), like_the_test(64))
    assert advice.winner is None
    assert (advice.choices[0].best.save_s, advice.choices[0].worst.save_s) == (1, 32)
    advice = advise(case_runs([*results, sized("slow", 8, 64.0)]), like_the_test(64))
    assert advice.winner == "fast-r2" and advice.choices[1].measured_hosts == [1, 8]


def test_equal_cases_have_no_winner():
    assert (
        advise(case_runs([sized("a", 1, 10), sized("b", 1, 10.5)]), like_the_test(2)).winner is None
    )


@pytest.mark.parametrize(("spread", "winner"), [(1.02, "a"), (1.6, None)])
def test_a_lead_within_the_noise_of_the_iterations_names_no_winner(spread, winner):
    def measured(name, median_s):
        saves = [median_s * spread**power for power in (-1, -0.5, 0, 0.5, 1)]
        return make_result(make_case(saves, saves, id=name, target=name))

    advice = advise(case_runs([measured("a", 10), measured("b", 13)]), like_the_test(2))
    assert (advice.winner, advice.break_even) == (winner, None)


@given(st.sets(st.integers(1, 64), min_size=1), st.integers(1, 500), st.floats(1, 200))
def test_the_bounds_hold_the_rate_of_a_store_with_a_limit(measured, ranks, limit):
    low, high = rate_bounds({size: min(size, limit) for size in measured}, ranks)
    assert low - 1e-9 <= min(ranks, limit) <= high + 1e-9


def simulated_goodput(rng, mtbf_s, plan, restart_s, failures=20_000):
    """Walk through the time between each two failures, with none of the forecast's algebra."""
    kept_s = wall_s = 0.0
    for _ in range(failures):
        up_s = rng.expovariate(1 / mtbf_s)
        wall_s += up_s
        now_s = restart_s + plan.load_s
        while (now_s := now_s + plan.interval_s) + plan.save_s <= up_s:
            kept_s += plan.interval_s
            now_s += plan.cost_s
    return kept_s / wall_s


@pytest.mark.parametrize(
    ("mtbf_s", "cost_s", "save_s", "load_s"),
    [(DAY_S, 30, 30, 20), (14_400, 2400, 2400, 1800), (7200, 2, 900, 600), (3600, 60, 300, 100)],
)
def test_the_goodput_is_that_of_simulated_failures_to_within_a_point(
    mtbf_s, cost_s, save_s, load_s
):
    plan = forecast(Cluster(gpus=1, mtbf_s=mtbf_s), cost_s, save_s, load_s)
    assert plan.goodput == pytest.approx(
        simulated_goodput(random.Random(0), mtbf_s, plan, 600), abs=0.01
    )


@pytest.mark.thorough
def test_the_goodput_is_that_of_a_real_drill(cli):
    schedule = ("--steps", 80, "--save-every", 4, "--crash-at", 42, "--step-time", "0.4")
    [case] = cli("drill", "--size-per-rank", "64MiB", *schedule, "--json").json["cases"]
    drill, save_s = case["drill"], case["summary"]["stall_s"]["mean"]
    recovery_s, interval_s = drill["faults"][0]["recovery_s"], drill["useful_s"] / 20
    expected = goodput(drill["wall_s"], interval_s, save_s, save_s, recovery_s)
    assert drill["goodput"] == pytest.approx(expected, abs=0.02)


def of_a_model(stall_s=0.1, recorded=True, **options):
    """A result whose sizes are those of a real plan."""
    [plan] = (
        Planner(parse_request({"strategy": "async", **options}, run_options()))
        .plan(Capacity())
        .cases
    )
    result = timed(10.0, 10.0, stall_s)
    [case] = result.cases
    case.config, case.payload_bytes, case.parameters = plan.config, plan.work.payload_bytes(), 1
    case.full_size = plan.full_size if recorded else None
    for sample in (*case.saves, *case.loads):
        for part in sample.ranks:
            files = plan.work.files_of if sample in case.loads else plan.work.written_by
            part.payload_bytes = sum(file.payload_bytes for file in files(part.rank))
        if sample in case.loads:
            sample.needed_bytes = sum(part.payload_bytes for part in sample.ranks)
    refreshed(case)
    return case_runs([result])


@pytest.mark.parametrize(("scale", "recorded"), [(0.03, True), (0.001, True), (0.001, False)])
def test_a_scaled_subset_has_its_models_own_size(scale, recorded):
    runs = of_a_model(
        workload="llama3-70b", world_size=512, ranks=2, scale=scale, recorded=recorded
    )
    advice = advise(runs, Cluster(gpus=512, gpus_per_host=2))
    assert advice.choices[0].checkpoint_size_bytes == 14 * 70_553_706_496
    assert len(advice.caveats) == 3


@pytest.mark.parametrize(("layout", "stall_s", "loaded"), [("ddp", 1, 1024), ("fsdp", 2 / 1024, 1)])
def test_each_replica_copies_and_loads_all_of_its_state(layout, stall_s, loaded):
    runs = of_a_model(1.0, workload="llama-tiny", engine="dcp", layout=layout)
    [choice] = advise(runs, Cluster(gpus=1024, gpus_per_host=2)).choices
    assert choice.best.cost_s == pytest.approx(stall_s, rel=0.01)
    assert choice.worst.load_s == pytest.approx(10 * max(loaded / 2, 1), rel=0.01)


def test_one_writer_gains_nothing_from_more_hosts():
    runs = of_a_model(workload="llama-tiny", layout="rank0", strategy="sync")
    assert advise(runs, Cluster(gpus=1024, gpus_per_host=2)).choices[0].best.save_s >= 10


def test_fewer_hosts_with_more_gpus_each_move_less():
    runs = case_runs([sized("a", 1, 1.0)])
    usual, dense = (advise(runs, like_the_test(64, gpus_per_host=n)).choices[0] for n in (2, 8))
    assert (usual.gpus_per_host, usual.best.save_s, dense.best.save_s) == (2, 1, 4)


def test_a_quoted_limit_decides_and_a_break_even_is_where_it_starts_to():
    runs = case_runs([sized("fast", 1, 1.0), sized("slow", 1, 8.0)])
    even = advise(runs, like_the_test(64)).break_even
    assert (even.store, even.mb_s) == ("fast", pytest.approx(32 * 125))
    assert even.command.startswith(
        "srun --nodes=5 --ntasks-per-node=2 ckptbench run --target fast="
    )
    for rate, winner in ((4.5e9, "fast-r2"), (3.9e9, None)):
        advice = advise(runs, like_the_test(64, store_limit=(("FAST", rate),), gpu_price=2))
        assert advice.winner == winner
    plan = advice.choices[0].worst
    assert plan.cost_per_month == pytest.approx((1 - plan.goodput) * 64 * 730 * 2)


@pytest.mark.parametrize("strategies", [("async", "async-process"), ("staged",)], ids=str)
def test_a_tie_of_strategies_and_noise_in_a_snapshot_hide_no_stores_lead(strategies):
    results = [
        timed(save_s, save_s, stall_s, id=f"{name}-{strategy}", target=name, strategy=strategy)
        for name, save_s, stall_s in (("a", 10, 0.12), ("b", 20, 0.06))
        for strategy in strategies
    ]
    for result in results:
        result.cases[0].location = f"/{result.cases[0].config.target}"
    assert advise(case_runs(results), like_the_test(2)).winner.startswith("a-")


@pytest.mark.parametrize("option", [("--mtbf", "24"), ("--checkpoint-size", "500")], ids=str)
def test_a_bare_number_that_is_too_small_to_be_meant_is_refused(cli, option):
    write(cli.folder / "r.json", timed())
    assert "give its unit" in cli("advise", "r.json", "--gpus", 8, *option, code=2).errors[0]
    cluster = ("--gpus", 8, "--gpus-per-host", 8, "--checkpoint-size", "1GB")
    cli("advise", "r.json", *cluster, option[0], "86400000")


def test_no_store_leads_where_the_job_gets_nowhere():
    runs = case_runs([sized("fast", 1, 1.0), sized("slow", 1, 8.0)])
    advice = advise(runs, like_the_test(64, mtbf_s=24))
    assert (advice.winner, advice.break_even) == (None, None)
    assert recommendation(advice).startswith("No winner: with a failure every 24 s")


def test_one_hosts_disk_is_never_recommended_for_several_hosts():
    disk, shared = sized("disk", 1, 0.01, "ext4"), sized("nfs", 1, 8.0, "nfs4")
    advice = advise(case_runs([disk, shared]), like_the_test(128))
    assert [choice.store for choice in advice.choices] == ["nfs"]
    assert "a host that dies" in advice.left_out["disk-r2"]
    assert advise(case_runs([disk, shared]), like_the_test(2)).winner == "disk-r2"

    each_hosts_own = sized("own", 2, 8.0, node_local=True)
    advice = advise(case_runs([disk, each_hosts_own]), like_the_test(128))
    assert (advice.winner, advice.break_even) == (None, None)
    assert recommendation(advice).startswith("No store can be recommended for 64 hosts")


def test_a_disk_that_several_hosts_have_shared_is_not_local():
    runs = case_runs([sized("exported", hosts, 1.0, "xfs") for hosts in (1, 2)])
    assert advise(runs, like_the_test(128)).unshared_by_hosts is None


@pytest.mark.parametrize(("gpus", "on_a_host", "stall_s"), [(2, 2, 1), (64, 64, 32), (64, 8, 4)])
def test_the_ranks_of_a_host_share_its_staging_disk(gpus, on_a_host, stall_s):
    """Two ranks staged 1 GB in a second, and each GPU of the job has as much as one of them."""
    runs = case_runs([sized("a", 1, 10.0, stall_s=1.0, strategy="staged")])
    [choice] = advise(runs, like_the_test(gpus, gpus_per_host=on_a_host)).choices
    assert choice.best.cost_s == pytest.approx(stall_s)


def test_noise_in_the_loads_picks_no_strategy():
    loads = {"async": 100, "async-process": 400}
    results = [timed(10, s, 0.1, id=name, strategy=name) for name, s in loads.items()]
    advice = advise(case_runs(results), like_the_test(2))
    assert advice.winner is None and len({each.best.load_s for each in advice.choices}) == 1


@pytest.mark.parametrize(
    "work",
    [
        {"size_per_rank": "16MiB"},
        {"workload": "llama3-70b", "scale": 1e-4},
        {"workload": "llama3-70b", "scale": 1e-3, "world_size": 512},
        {"workload": "llama-tiny"},
        {"workload": "mlperf-70b", "scale": 1e-3, "ranks": 2},
    ],
    ids=str,
)
def test_the_command_that_settles_it_loads_each_host_as_the_job_would(cli, work):
    [plan] = (
        Planner(parse_request(work | {"strategy": "sync"}, run_options())).plan(Capacity()).cases
    )
    results = [sized("fast", 1, 0.01), sized("slow", 1, 0.08)]
    for [case] in (result.cases for result in results):
        case.config = replace(plan.config, target=case.config.target)
        case.options, case.full_size = plan.chosen, plan.full_size
        case.payload_bytes, case.parameters = plan.work.payload_bytes(), plan.work.parameters()
        refreshed(case)
    even = advise(case_runs(results), like_the_test(128, checkpoint_size_bytes=10**12)).break_even
    words = shlex.split(even.command)
    options = words[words.index("run") + 1 :]
    [planned] = cli("plan", *options, "--ranks", 2 * even.hosts, "--json").json["cases"]
    assert planned["payload_bytes"] == pytest.approx(10**12 * even.hosts / 64, rel=0.1)
    assert planned["payload_bytes"] * planned["config"]["iterations"] >= 0.9 * 10**12


def test_the_result_of_that_command_settles_it():
    larger = sized("fast", 8, 1.0, size_per_rank_bytes=2**29)
    runs = case_runs([sized("fast", 1, 1.0), sized("slow", 1, 8.0), larger])
    advice = advise(runs, like_the_test(64))
    assert advice.winner == "fast-r16" and advice.choices[0].measured_hosts == [1, 8]


def test_stores_whose_ranges_are_wide_are_not_called_close():
    advice = advise(case_runs([sized("a", 1, 10), sized("b", 1, 10.5)]), like_the_test(64))
    assert recommendation(advice).startswith("No winner: the ranges of a and b overlap")
