"""Decide what a drill runs, and where: anew, or after an outside launcher's restart."""

from dataclasses import dataclass, replace
from typing import Protocol

from ckptbench.commands.drill.journal import Journal, find_attempt
from ckptbench.commands.drill.schedule import asks_for_fault, scheduled
from ckptbench.errors import UsageError
from ckptbench.planning.cases import Capacity, CasePlan, Planner
from ckptbench.planning.request import Request
from ckptbench.runner.launching import most_ranks
from ckptbench.runner.observer import Observer
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.specs.strategies import SYNC
from ckptbench.transfer.coordinator_store import coordinator_store, refusing, unless_stalled


@dataclass
class Setup:
    plan: CasePlan
    journal: Journal
    run_folder: str | None = None
    """The existing run folder in which the drill goes on, if any."""
    case_folder: str | None = None

    def take_up(self, job_names: set[str]) -> None:
        """Go on from an earlier attempt of this job, if there was one."""
        target = self.plan.target
        with coordinator_store(target, TransferSettings()) as store, refusing(target):
            found = unless_stalled(store, lambda: find_attempt(store, job_names, self.run_folder))
        if found:
            self.run_folder, self.journal = found
            # Which code runs is the command's decision alone.
            config = replace(self.journal.config, engine=self.plan.config.engine)
            self.plan = replace(self.plan, config=config, work=self.journal.work)
        else:
            self.journal.job_names = sorted(job_names)


class Draft(Protocol):
    """A drill before the hosts are known. Its constructor checks all that it can without them."""

    ranks: int | None

    def on(self, capacity: Capacity) -> Setup: ...


class Fresh:
    def __init__(self, request: Request, observer: Observer) -> None:
        if "from_step" in request.settings:
            raise UsageError("--from-step needs --resume LOCATION")
        self.ranks, self._with_fault = most_ranks(request), asks_for_fault(request.settings)
        settings = {"strategy": (SYNC.name,), **request.settings}
        self._planner = Planner(replace(request, settings=settings), drill=True)
        draft = self._planner.plan(Capacity.likely())
        for notice in draft.notices:
            observer.notice(notice)
        scheduled(replace(draft.cases[0].config, crash_rank=None))

    def on(self, capacity: Capacity) -> Setup:
        [plan] = self._planner.plan(capacity).cases
        plan = replace(plan, config=scheduled(plan.config, with_fault=self._with_fault))
        return Setup(plan, Journal(config=plan.config, work=plan.work))
