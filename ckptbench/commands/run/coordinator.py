"""`run`: check every case, then measure them one after another, or in turns."""

from contextlib import suppress

from ckptbench.analysis.comparison.rounds import in_turn
from ckptbench.analysis.schema import Result
from ckptbench.errors import CkptbenchError
from ckptbench.launch.launcher import Launcher
from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.request import Request
from ckptbench.runner.launching import most_ranks
from ckptbench.runner.observer import Observer
from ckptbench.runner.runner import Runner


def run(request: Request, observer: Observer, launcher: Launcher) -> Result:
    """Measure a sweep. Raises for bad input; whatever goes wrong after that is in the result."""
    planner = Planner(request)
    draft = planner.plan(Capacity.likely(launcher.size))
    for notice in draft.notices:
        observer.notice(notice)
    with Runner("run", request, observer, launcher) as runner:
        runner.start_fleet(most_ranks(request))
        for plan in draft.cases:  # The targets are probed while the agents load torch.
            with suppress(CkptbenchError):  # Each case of that target is refused with it.
                runner.open_target(plan)
        plans = runner.admit_all(planner.plan(runner.capacity()).cases)
        runner.expected_cases *= request.invocation.rounds
        for number in range(request.invocation.rounds):
            failed = [p for p in in_turn(plans, number) if runner.measure(p).status != "ok"]
            plans = [plan for plan in plans if plan not in failed]
    return runner.result
