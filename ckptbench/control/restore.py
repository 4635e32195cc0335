"""`restore`: find a kept checkpoint, then load and verify it. It never writes there."""

from collections.abc import Collection
from typing import Any

from msgspec import structs

from ckptbench.analysis.schema import Result
from ckptbench.backends.registry import open_store
from ckptbench.backends.store import Store
from ckptbench.control import preflight
from ckptbench.control.execute import execute, new_case
from ckptbench.control.observer import Observer
from ckptbench.control.outcome import failing, new_result, recording
from ckptbench.control.patience import patiently
from ckptbench.control.runfolder import LEADER_ATTEMPTS, refusing
from ckptbench.errors import DataError, UsageError
from ckptbench.launch.local import local_fleet
from ckptbench.measure.checkpoints import Checkpoints, step_of
from ckptbench.measure.job import Job
from ckptbench.measure.manifest import MANIFEST, Manifest
from ckptbench.planning.cases import Capacity, CasePlan, case_id, on_target, sweep
from ckptbench.planning.config import DIVIDING_FIELDS, Config
from ckptbench.planning.methods import RESHARDING_ENGINES, data_files
from ckptbench.planning.needs import needs_of
from ckptbench.planning.request import READER_FIELDS, Request
from ckptbench.planning.targets import Target, locate
from ckptbench.planning.workloads.kinds import AnyWork, described
from ckptbench.planning.workloads.model import ModelWork

_MOST_LISTED = 10


def restore(place: str, request: Request, observer: Observer) -> Result:
    location, step = _case_folder(locate(place, request), request.settings.get("from_step"))
    result = new_result("restore", request)
    timeout = {k: v for k, v in request.settings.items() if k == "hang_timeout_s"}
    with (
        recording(result),
        local_fleet() as fleet,
        open_store(location, Config(**timeout)) as store,
    ):
        store.backend.attempts = LEADER_ATTEMPTS
        with refusing(location):
            folder, manifest = patiently(store, lambda: _find(store, step, observer))
        location = location.child(folder) if folder else location
        result.environment = fleet.environment()
        capacity = preflight.capacity_of(result.environment, request.settings.get("device"))
        plans = _plan(manifest, location, request, capacity)
        for number, plan in enumerate(plans, start=1):
            config, case = plan.config, new_case(plan)
            case.location, case.kept = location.shown, True
            case.files = data_files(manifest.config, manifest.work)
            result.cases.append(case)
            observer.case_started(case, number, len(plans), config.iterations)
            with failing(case, observer):
                needs = needs_of(structs.replace(config, strategy="sync"), plan.work)
                preflight.check_memory(config, needs, result.environment)
                patiently(store, lambda: Checkpoints(store, folder).audit(manifest))
                saved = None if plan.work == manifest.work else manifest.work
                job = Job(
                    config=config,
                    location=location,
                    work=plan.work,
                    restore_step=manifest.step,
                    saved=saved,
                )
                execute(case, job, fleet, observer)
    return result


def _case_folder(location: Target, step: int | None) -> tuple[Target, int | None]:
    """People also give a step's folder, or its manifest."""
    if location.parent()[1] == MANIFEST:
        location = location.parent()[0]
    above, name = location.parent()
    if (named := step_of(name)) is None or above.place.endswith(":/"):
        return location, step
    if step not in (None, named):
        raise UsageError(f"--from-step {step} contradicts the location, which is step {named}")
    return above, named


def _find(store: Store, wanted: int | None, observer: Observer) -> tuple[str, Manifest]:
    folder = _only_case(store)
    checkpoints = Checkpoints(store, folder)
    steps = checkpoints.steps()
    if wanted is not None and wanted not in steps:
        held = ", ".join(map(str, steps[-_MOST_LISTED:]))
        raise UsageError(f"{store.backend.url(folder)} has no step {wanted}; the newest are {held}")
    for step in reversed(steps) if wanted is None else [wanted]:
        if checkpoints.is_committed(step):
            return folder, checkpoints.manifest(step)
        observer.notice(f"step {step} is passed over: it has no {MANIFEST}, so it never committed")
    raise DataError(f"{checkpoints.url(wanted or steps[-1])}/{MANIFEST} is missing")


def _only_case(store: Store) -> str:
    """The location itself, or the one case in it if it is a run's folder."""
    backend = store.backend
    if Checkpoints(store).steps():
        return ""
    cases = [name for name in backend.folders("")[:1000] if Checkpoints(store, name).steps()]
    if not cases:
        raise UsageError(
            f"there is no checkpoint in {backend.url('')}; give a case's location, which "
            "`run --keep-data` prints"
        )
    if len(cases) > 1:
        choices = "".join(f"\n  {backend.url(name)}" for name in cases[:_MOST_LISTED])
        raise UsageError(f"{backend.url('')} holds {len(cases)} cases; give one of them:{choices}")
    return cases[0]


def _plan(
    manifest: Manifest, location: Target, request: Request, capacity: Capacity
) -> list[CasePlan]:
    given: dict[str, Any] = {field: getattr(Config(), field) for field in READER_FIELDS}
    given |= {"iterations": 1, "warmup": 0, "keep_last": None, "staging_dir": None}
    points, swept = sweep(request.settings)
    plans = []
    for point in points:
        point.pop("from_step", None)
        config = structs.replace(manifest.config, **(given | point))
        work = _divided(manifest, config, point.keys())
        config = structs.replace(described(config, work), device=capacity.device(config.device))
        config = on_target(config, location, work)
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
