"""`run`: check every case, then measure them one after another."""

import shutil
from collections import Counter
from contextlib import ExitStack

from ckptbench.analysis.schema import Result
from ckptbench.backends import sandbox
from ckptbench.control import preflight
from ckptbench.control.calibration import calibrate
from ckptbench.control.execute import execute, new_case
from ckptbench.control.launching import most_ranks
from ckptbench.control.observer import Observer
from ckptbench.control.outcome import failing, new_result, record_failure, recording
from ckptbench.control.runfolder import RunFolder
from ckptbench.errors import CkptbenchError
from ckptbench.launch.fleet import Fleet
from ckptbench.launch.launcher import Launcher
from ckptbench.measure.job import Job
from ckptbench.planning.cases import Capacity, CasePlan, Planner
from ckptbench.planning.needs import needs_of
from ckptbench.planning.request import Request


def run(request: Request, observer: Observer, launcher: Launcher) -> Result:
    """Raises for bad input. Whatever goes wrong after that is in the result."""
    planner = Planner(request)
    draft = planner.plan(Capacity.likely(launcher.size))
    result = new_result("run", request)
    for notice in draft.notices:
        observer.notice(notice)
    with recording(result), ExitStack() as stack:
        fleet = stack.enter_context(launcher.fleet(most_ranks(request)))
        # The targets are probed while the agent loads torch, which alone knows the GPUs.
        folders = _open_targets(draft.cases, result.run_id, stack, observer)
        result.environment = fleet.environment()
        capacity = preflight.capacity_of(fleet, launcher, request)
        admitted = _admit(planner.plan(capacity).cases, folders, fleet, result, observer)
        for number, (plan, folder) in enumerate(admitted, start=1):
            case = new_case(plan)
            result.cases.append(case)
            samples = plan.config.warmup + 2 * plan.config.iterations
            observer.case_started(case, number, len(admitted), samples)
            try:
                with failing(case, observer):
                    location = folder.add_case(plan.folder, case)
                    job = Job(
                        config=plan.config,
                        location=location,
                        work=plan.work,
                        scratch=plan.scratch(result.run_id),
                        hosts=fleet.hosts_of(plan.config.ranks),
                        own_folders=folder.own_folders(),
                    )
                    execute(case, job, fleet, observer)
                    if plan.config.calibrate:
                        calibrate(case, job, fleet)
            finally:
                observer.result_so_far(result)
            folder.settle(plan.folder)
    return result


def _open_targets(
    plans: list[CasePlan], run_id: str, stack: ExitStack, observer: Observer
) -> dict[str, RunFolder | CkptbenchError]:
    folders: dict[str, RunFolder | CkptbenchError] = {}
    for plan in {plan.target.name: plan for plan in plans}.values():
        target = plan.target
        try:
            if target.sandbox:
                server = sandbox.server_name(target.backend)
                observer.notice(f"starting a throw-away {server} server, which measures no cloud")
                target = stack.enter_context(sandbox.serve(target))
            folder = RunFolder(target, plan.config, run_id, observer)
            # Two names for one place would share a marker, and clean up each other's cases.
            twins = (f for f in folders.values() if isinstance(f, RunFolder) and f.is_at(target))
            folders[target.name] = next(twins, None) or stack.enter_context(folder)
        except CkptbenchError as error:
            folders[target.name] = error
    return folders


def _admit(
    plans: list[CasePlan],
    folders: dict[str, RunFolder | CkptbenchError],
    fleet: Fleet,
    result: Result,
    observer: Observer,
) -> list[tuple[CasePlan, RunFolder]]:
    """The cases that can run. The others enter the result as failed, before any starts."""
    admitted = []
    kept_bytes: Counter[str | None] = Counter()
    for plan in plans:
        folder = folders[plan.target.name]
        try:
            if isinstance(folder, CkptbenchError):
                raise folder
            needs = needs_of(plan.config, plan.work)
            preflight.check_hosts(plan.config, needs, fleet)
            folder.prove_shared(fleet, plan.config)
            preflight.check_staging(plan.config, needs, fleet)
            if plan.target.sandbox:
                scratch = sandbox.scratch_folder()
                preflight.check_space(needs, shutil.disk_usage(scratch).free, scratch)
            elif (free_bytes := folder.storage.free_bytes) is not None:
                mount = folder.storage.mount_point
                free_bytes *= (
                    len(set(fleet.hosts_of(plan.config.ranks))) if plan.config.node_local else 1
                )
                preflight.check_space(needs, free_bytes - kept_bytes[mount], plan.target.shown)
                kept_bytes[mount] += needs.space_bytes if plan.config.keep_data else 0
            admitted.append((plan, folder))
        except CkptbenchError as error:
            result.cases.append(new_case(plan))
            record_failure(result.cases[-1], error)
    for case in result.cases if admitted else ():
        observer.case_ended(case)
    return admitted
