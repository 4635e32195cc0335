"""`restore`: find a kept checkpoint, then load and verify it. It never writes there."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from msgspec import structs

from ckptbench.analysis.schema import Result
from ckptbench.control import preflight
from ckptbench.control.execute import execute, new_case
from ckptbench.control.launching import most_ranks
from ckptbench.control.locating import case_folder, find_checkpoint
from ckptbench.control.observer import Observer
from ckptbench.control.outcome import failing, new_result, recording
from ckptbench.control.patience import patiently
from ckptbench.control.runfolder import leader_store, refusing
from ckptbench.control.sharing import prove_shared
from ckptbench.errors import UsageError
from ckptbench.launch.launcher import Launcher
from ckptbench.measure.checkpoints import Checkpoints, step_folder
from ckptbench.measure.job import Job
from ckptbench.measure.manifest import MANIFEST, Manifest
from ckptbench.planning.cases import Capacity, CasePlan, case_id, on_target, sweep
from ckptbench.planning.config import DIVIDING_FIELDS, DRILL_FIELDS, Config
from ckptbench.planning.methods import RESHARDING_ENGINES, data_files
from ckptbench.planning.needs import needs_of
from ckptbench.planning.request import READER_FIELDS, Request
from ckptbench.planning.targets import Target, locate
from ckptbench.planning.tuning import default_concurrency
from ckptbench.planning.workloads.kinds import AnyWork, described
from ckptbench.planning.workloads.model import ModelWork


def restore(place: str, request: Request, observer: Observer, launcher: Launcher) -> Result:
    location, step = case_folder(locate(place, request), request.settings.get("from_step"))
    result = new_result("restore", request)
    timeout = {k: v for k, v in request.settings.items() if k == "hang_timeout_s"}
    with (
        recording(result),
        ExitStack() as stack,
        leader_store(location, Config(**timeout)) as store,
    ):
        with refusing(location):
            folder, manifest = patiently(store, lambda: find_checkpoint(store, step, observer))
        location = location.child(folder) if folder else location
        fleet = stack.enter_context(launcher.fleet(most_ranks(request) or manifest.work.ranks))
        result.environment = fleet.environment()
        plans = _plan(manifest, location, request, preflight.capacity_of(fleet, launcher, request))
        proof = f"{step_folder(manifest.step)}/{MANIFEST}"
        prove_shared(fleet, plans[0].config, location, proof, may_write=False)
        for number, plan in enumerate(plans, start=1):
            config, case = plan.config, new_case(plan)
            case.location, case.kept = location.shown, True
            case.files = data_files(manifest.config, manifest.work)
            result.cases.append(case)
            observer.case_started(case, number, len(plans), config.iterations)
            with failing(case, observer):
                needs = needs_of(structs.replace(config, strategy="sync"), plan.work)
                preflight.check_hosts(config, needs, fleet)
                patiently(store, lambda: Checkpoints(store, folder).audit(manifest))
                saved = None if plan.work == manifest.work else manifest.work
                job = Job(
                    config=config,
                    location=location,
                    work=plan.work,
                    restore_step=manifest.step,
                    saved=saved,
                    hosts=fleet.hosts_of(config.ranks),
                    shift=1,
                )
                execute(case, job, fleet, observer)
    return result


def _plan(
    manifest: Manifest, location: Target, request: Request, capacity: Capacity
) -> list[CasePlan]:
    given: dict[str, Any] = {field: getattr(Config(), field) for field in READER_FIELDS}
    given["concurrency"] = default_concurrency(location.backend)
    given |= {"iterations": 1, "warmup": 0, "keep_last": None, "inject": (), "calibrate": False}
    given |= {field: getattr(Config(), field) for field in DRILL_FIELDS}
    points, swept = sweep(request.settings)
    plans = []
    for point in points:
        point.pop("from_step", None)
        config = structs.replace(manifest.config, **(given | point))
        capacity.check(config.ranks)
        work = _divided(manifest, config, point.keys())
        config = structs.replace(described(config, work), device=capacity.device(config.device))
        config = structs.replace(on_target(config, location, work), staging_dir=None)
        plans.append(CasePlan(case_id(config, swept), config, location, work))
    return plans


def _divided(manifest: Manifest, config: Config, given: Collection[str]) -> AnyWork:
    """The saved tensors, divided among the ranks that load them."""
    saved = manifest.work
    if all(getattr(config, f) == getattr(manifest.config, f) for f in ("ranks", *DIVIDING_FIELDS)):
        return saved
    refusal = f"this checkpoint of {saved.ranks} ranks cannot be resharded"
    if not isinstance(saved, ModelWork) or saved.is_subset:
        raise UsageError(
            f"{refusal}: each rank has tensors of its own, and no part of a whole model"
        )
    if config.engine not in RESHARDING_ENGINES:
        raise UsageError(
            f"{refusal}: only {', '.join(RESHARDING_ENGINES)} can, and not {config.engine}"
        )
    try:
        return saved.divided_as(config)
    except UsageError:  # The saved degrees do not fit these ranks, so only the given ones hold.
        dropped = {field: None for field in DIVIDING_FIELDS[1:] if field not in given}
        return saved.divided_as(structs.replace(config, **dropped))
