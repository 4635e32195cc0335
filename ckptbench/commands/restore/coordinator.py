"""`restore`: find a kept checkpoint, then load and verify it. It never writes there."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import structs

from ckptbench.analysis.schema import Result
from ckptbench.checkpoints.kept import folder_id, lost
from ckptbench.checkpoints.lookup import Found, case_folder, find_all, find_checkpoint, is_ours
from ckptbench.checkpoints.manifest import MANIFEST, Manifest
from ckptbench.checkpoints.steps import Checkpoints, step_folder
from ckptbench.commands.restore.existing.coordinator import restore_existing
from ckptbench.errors import UsageError
from ckptbench.launch.launcher import Launcher
from ckptbench.options.option import option_name
from ckptbench.planning.cases import Capacity, CasePlan, case_id, described, on_target, sweep
from ckptbench.planning.clients import readers_client
from ckptbench.planning.config import READER_FIELDS, Config
from ckptbench.planning.enginecode import EngineChoice, choose_reader
from ckptbench.planning.methods import data_files
from ckptbench.planning.needs import needs_of
from ckptbench.planning.repeat import reach_options, schedule_options, setting_options
from ckptbench.planning.request import Request
from ckptbench.planning.targets import Target, locate
from ckptbench.planning.tuning import default_concurrency
from ckptbench.runner import preflight
from ckptbench.runner.launching import most_ranks
from ckptbench.runner.observer import Observer
from ckptbench.runner.runner import Runner
from ckptbench.runner.shared_storage_check import prove_shared
from ckptbench.specs.drill import DrillOptions
from ckptbench.specs.engines import ENGINES
from ckptbench.specs.schedule import Sampling
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.transfer.coordinator_store import (
    be_patient,
    coordinator_store,
    refusing,
    unless_stalled,
)
from ckptbench.transfer.store import OpenStore
from ckptbench.workloads.kinds import AnyWork
from ckptbench.workloads.model import ModelWork
from ckptbench.workloads.shape import DIVIDING_FIELDS
from ckptbench.workloads.sharedout import SharedOutWork


def restore(place: str, request: Request, observer: Observer, launcher: Launcher) -> Result:
    location = locate(place, request)
    timeout = {name: value for name, value in request.settings.items() if name == "hang_timeout_s"}
    settings = TransferSettings(**timeout)
    with Runner("restore", request, observer, launcher) as runner:
        restore_from = _restore_kept if _is_kept(location, settings) else restore_existing
        restore_from(location, settings, request, runner)
    return runner.result


def _is_kept(location: Target, settings: TransferSettings) -> bool:
    with coordinator_store(case_folder(location, None)[0], settings) as store, refusing(location):
        return unless_stalled(store, lambda: is_ours(store))


def _restore_kept(
    given: Target, settings: TransferSettings, request: Request, runner: Runner
) -> None:
    if unused := [name for name in ("read_as", "most_traffic_bytes") if name in request.settings]:
        raise UsageError(f"--{option_name(unused[0])} is for files that ckptbench did not write")
    location, step = case_folder(given, request.settings.get("from_step"))
    with coordinator_store(location, settings) as store:
        with refusing(location):
            folder, manifests, lost_steps = unless_stalled(
                store, lambda: _find(store, step, request, runner.observer)
            )
            storage = unless_stalled(store, store.backend.describe)
        be_patient(store)
        manifest, steps = manifests[-1], [each.step for each in manifests]
        engine = choose_reader(manifest.config.engine, request.settings.get("engine"))
        location = location.child(folder) if folder else location
        runner.start_fleet(most_ranks(request) or manifest.work.ranks)
        plans = _plan(manifest, engine, location, request, runner.capacity())
        proof = f"{step_folder(manifest.step)}/{MANIFEST}"
        prove_shared(runner.fleet, plans[0].config, location, proof, may_write=False)
        runner.expected_cases = len(plans)
        for plan in plans:
            with runner.running(plan, plan.config.iterations * len(steps)) as case:
                case.location, case.kept, case.storage = location.shown, True, storage
                case.options = (case.options or {}) | reach_options(location, storage.endpoint)
                case.folder_id = unless_stalled(store, lambda: folder_id(store, folder))
                case.files = data_files(manifest.config, manifest.work) or len(manifest.files)
                needs = needs_of(plan.config, plan.work, saves=False)
                preflight.check_hosts(plan.config, needs, runner.fleet)
                for each in manifests:
                    unless_stalled(store, partial(Checkpoints(store, folder).audit, each))
                saved = None if plan.work == manifest.work else manifest.work
                job = runner.assignment(plan, location, restore_steps=steps, saved=saved, shift=1)
                runner.execute(case, job)
                if lost_steps:
                    raise lost(location.shown, lost_steps)


def _find(store: OpenStore, step: int | None, request: Request, observer: Observer) -> Found:
    find = find_all if request.settings.get("all_steps") else find_checkpoint
    return find(store, step, observer.notice)


def _plan(
    manifest: Manifest, engine: EngineChoice, location: Target, request: Request, capacity: Capacity
) -> list[CasePlan]:
    saved_with = manifest.config.without(Sampling, DrillOptions)
    given: dict[str, Any] = {field: getattr(Config(), field) for field in READER_FIELDS}
    given |= {"engine": engine.name, "iterations": 1, "warmup": 0}
    given |= {"adapts": False, "load_concurrency": None, "load_part_size_bytes": None}
    if manifest.config.stream:
        given["device"] = "cpu"
    applied = ("engine", "from_step", "all_steps")
    points, swept = sweep(
        {name: value for name, value in request.settings.items() if name not in applied}
    )
    plans: dict[str, CasePlan] = {}
    for point in points:
        config = replace(saved_with, **(given | point))
        client = config.client or readers_client(config, location)
        concurrency = point.get("concurrency") or default_concurrency(location.kind, client)
        config = replace(config, client=client, concurrency=concurrency)
        capacity.check(config.ranks)
        work = _divided(manifest, config, point.keys())
        config = replace(described(config, work), device=capacity.device(config.device))
        config = replace(config, whole_job=isinstance(work, SharedOutWork))
        config = _for_loading(replace(config, staging_dir=None), location, work)
        name = case_id(config, swept)
        chosen = setting_options(point) | schedule_options(request.invocation)
        named = structs.replace(location, name=config.target)
        plans.setdefault(name, CasePlan(name, config, named, work, engine.code, chosen=chosen))
    return list(plans.values())


def _for_loading(config: Config, location: Target, work: AnyWork) -> Config:
    """Fit the settings to the location. Only an engine that needs paths gets a staging folder."""
    config = on_target(config, location, work)
    needs_paths = config.engine_spec.owns_io and not location.kind.is_file_system
    return config if needs_paths else replace(config, staging_dir=None)


def _divided(manifest: Manifest, config: Config, given: Collection[str]) -> AnyWork:
    """Divide the saved tensors among the ranks that load them."""
    saved = manifest.work
    dividing = ("ranks", *DIVIDING_FIELDS)
    if all(getattr(config, field) == getattr(manifest.config, field) for field in dividing):
        return saved
    if config.stream and not any(field in given for field in DIVIDING_FIELDS):
        return SharedOutWork.of(saved, config.ranks)
    refusal = f"this checkpoint of {saved.ranks} ranks cannot be resharded"
    if config.stream:
        raise UsageError(
            f"{refusal}: it was streamed, so other --ranks can only share its files out"
        )
    if not isinstance(saved, ModelWork) or saved.is_subset:
        raise UsageError(
            f"{refusal}: each rank has tensors of its own, and no part of a whole model"
        )
    if not config.engine_spec.reshards:
        able = (engine.name for engine in ENGINES.values() if engine.reshards)
        raise UsageError(f"{refusal}: only {', '.join(able)} can, and not {config.engine}")
    try:
        return saved.divided_as(config)
    except UsageError:  # The saved degrees do not fit these ranks, so only the given ones hold.
        dropped: dict[str, Any] = {
            field: None for field in DIVIDING_FIELDS[1:] if field not in given
        }
        return saved.divided_as(replace(config, **dropped))
