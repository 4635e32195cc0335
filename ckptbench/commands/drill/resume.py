"""`--resume`: go on with a kept drill in its place, or start a new one from a kept checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msgspec import structs

from ckptbench.checkpoints.lookup import case_folder, find_checkpoint
from ckptbench.checkpoints.marker import read_marker
from ckptbench.checkpoints.steps import Checkpoints
from ckptbench.commands.drill.journal import Journal, Source, read_journal
from ckptbench.commands.drill.schedule import asks_for_fault, scheduled
from ckptbench.commands.drill.setup import Setup
from ckptbench.errors import UsageError
from ckptbench.launch.assignment import Assignment
from ckptbench.options.option import option_name
from ckptbench.planning.cases import Capacity, CasePlan, case_id, on_target, sweep
from ckptbench.planning.config import Config
from ckptbench.planning.enginecode import choose_reader
from ckptbench.planning.repeat import Options, command, only_reach, setting_options
from ckptbench.planning.request import Request
from ckptbench.planning.targets import Target, locate, resolve_targets
from ckptbench.runner.observer import Observer
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.transfer.coordinator_store import coordinator_store, refusing, unless_stalled
from ckptbench.workloads.shape import SHAPING_FIELDS

_OF_THE_DATA = ("ranks", "seed", "data", *SHAPING_FIELDS)


class Resumed:
    def __init__(self, request: Request, observer: Observer) -> None:
        [given], _ = sweep(request.settings)
        place = locate(given.pop("resume"), request)
        location, step = case_folder(place, given.pop("from_step", None))
        if step is None:
            self._setup = _in_place(location, given, observer)
        else:
            journal = _of_checkpoint(location, step, observer)
            journal.config = replace(journal.config, crash_at=(), keep_data=False)
            journal.source = Source(location.shown, step)
            beside = location.parent()[0].parent()[0]
            target = resolve_targets(request)[0] if request.invocation.target else beside
            self._setup = _overridden(journal, given, target)
        self.ranks: int | None = self._setup.plan.config.ranks

    def on(self, capacity: Capacity) -> Setup:
        setup, config = self._setup, self._setup.plan.config
        capacity.check(config.ranks)
        setup.journal.config = replace(config, device=capacity.device(config.device))
        return replace(setup, plan=replace(setup.plan, config=setup.journal.config))


def resume_command(assignment: Assignment, of_target: Options) -> str:
    """Write the command that goes on with a drill. Its journal holds the other settings."""
    options = only_reach(of_target)
    if code := assignment.engine_code:
        options["engine"] = code.file or assignment.config.engine
    if assignment.config.staging_dir:
        options["staging-dir"] = assignment.config.staging_dir
    return command(["ckptbench", "drill", "--resume", assignment.location.shown], options)


def _in_place(location: Target, given: Mapping[str, Any], observer: Observer) -> Setup:
    run, name = location.parent()
    target, run_folder = run.parent()
    with coordinator_store(target, TransferSettings()) as store, refusing(location):
        marker = unless_stalled(store, lambda: read_marker(store, run_folder))
        kept = unless_stalled(store, lambda: read_journal(store, run_folder))
    kept = kept or _of_checkpoint(location, None, observer)
    if marker is None:
        raise UsageError(
            f"{location.shown} is in no run folder of ckptbench's, so nothing is written "
            "there; --from-step N starts a new run from it"
        )
    if marker.live:
        raise UsageError(f"{location.shown} is in use by process {marker.pid} on {marker.host}")
    return replace(
        _overridden(kept.reopened(), given, target), run_folder=run_folder, case_folder=name
    )


def _of_checkpoint(location: Target, step: int | None, observer: Observer) -> Journal:
    with coordinator_store(location, TransferSettings()) as store, refusing(location):
        inside, [manifest], _ = unless_stalled(
            store, lambda: find_checkpoint(store, step, observer.notice)
        )
        unless_stalled(store, lambda: Checkpoints(store, inside).audit(manifest))
    if inside:
        raise UsageError(f"--resume takes a case's folder: {location.child(inside).shown}")
    return Journal(config=manifest.config, work=manifest.work)


def _overridden(journal: Journal, given: Mapping[str, Any], target: Target) -> Setup:
    """Apply the command's settings to the kept ones. Those that decide the data must agree."""
    kept = journal.config
    if kept.stream:
        raise UsageError("a streamed checkpoint is no training state, so no drill can resume it")
    engine = choose_reader(kept.engine, given.get("engine"))
    for field in _OF_THE_DATA:
        held = getattr(kept, field)
        if given.get(field, held) != held:
            name = option_name(field)
            raise UsageError(f"--{name} differs from the checkpoint's, which is {held}")
    if kept.steps is None and "steps" not in given:
        raise UsageError("this checkpoint is no drill's, so say how far to train: --steps N")
    changes: dict[str, Any] = {
        "inject": (),
        "staging_dir": None,
        "duration_s": None,
        "phases": Config().phases,
        "device": "auto" if kept.device == "cuda" else "cpu",
    }
    if target.backend != kept.backend:
        changes["part_size_bytes"] = 0
    config = replace(kept, **{**changes, **given, "workload": kept.workload, "engine": engine.name})
    if asks_for_fault(given) and set(config.crash_at) <= set(journal.fired):
        raise UsageError("no fault is left to fire, so say in which step: --crash-at N")
    named = structs.replace(target, name=target.name or kept.target)
    journal.config = config = scheduled(on_target(config, named, journal.work))
    if journal.source and journal.source.step > (config.steps or 0):
        raise UsageError(f"--from-step {journal.source.step} is past --steps {config.steps}")
    name, chosen = case_id(config, []), setting_options(given)
    return Setup(CasePlan(name, config, named, journal.work, engine.code, chosen=chosen), journal)
