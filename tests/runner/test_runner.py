from ckptbench.launch.local import LocalLauncher
from ckptbench.planning.cases import Planner
from ckptbench.planning.request import parse_request, run_options
from ckptbench.runner.observer import Observer
from ckptbench.runner.runner import Runner
from tests.support.servers import contents


def test_cases_that_are_measured_in_turns_gather_the_samples_of_every_turn(local):
    options = {"workload": "gb", "size_per_rank": "64KiB", "iterations": 1, "step_time": 0}
    request = parse_request(options | {"target": local.place, "device": "cpu"}, run_options())
    with Runner("run", request, Observer(), LocalLauncher()) as runner:
        runner.start_fleet(None)
        for plan in 2 * runner.admit_all(Planner(request).plan(runner.capacity()).cases):
            runner.measure(plan)
    assert (runner.result.status, len(runner.result.cases), contents(local)) == ("ok", 2, {})
    for case in runner.result.cases:
        assert [save.warmup for save in case.saves] == [True, False, True, False]
        assert [load.step for load in case.verified_loads] == [2, 4]
        assert case.summary.save_s.count == 2
