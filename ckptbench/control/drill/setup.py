"""Decide what a drill runs, and where: anew, from a kept checkpoint, or after a restart."""

from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from ckptbench.control.drill.journal import Journal, Source, find_attempt, read_journal
from ckptbench.control.locating import case_folder, find_checkpoint
from ckptbench.control.marker import read_marker
from ckptbench.control.observer import Observer
from ckptbench.control.patience import patiently
from ckptbench.control.runfolder import leader_store, refusing
from ckptbench.errors import UsageError
from ckptbench.launch.launcher import Launcher
from ckptbench.measure.checkpoints import Checkpoints
from ckptbench.planning.cases import Capacity, CasePlan, Planner, case_id, on_target, sweep
from ckptbench.planning.config import Config
from ckptbench.planning.drill import HANG_TIMEOUT_S, scheduled
from ckptbench.planning.option import option_name
from ckptbench.planning.request import Request
from ckptbench.planning.targets import Target, locate, resolve_targets
from ckptbench.planning.workloads.kinds import SHAPING_FIELDS

_OF_THE_DATA = ("ranks", "engine", "seed", "data", *SHAPING_FIELDS)


@dataclass
class Setup:
    plan: CasePlan
    journal: Journal
    run_folder: str | None = None
    """An existing one, to go on in."""
    case_folder: str | None = None


class Preparer:
    """Checks all that it can before any rank starts."""

    def __init__(self, request: Request, observer: Observer) -> None:
        given = {"strategy": ("sync",), **request.settings}
        if given.get("fault") == "hang":
            given.setdefault("hang_timeout_s", HANG_TIMEOUT_S)
        self._place, self._from_step = given.pop("resume", None), given.pop("from_step", None)
        self._request, self._observer = request, observer
        if (
            len(sweep(given)[0]) > 1
            or len(request.invocation.target) > 1
            or len(given.get("backend", ())) > 1
        ):
            raise UsageError("a drill is one case, so it takes no list and one target")
        if self._place is None and self._from_step is not None:
            raise UsageError("--from-step needs --resume LOCATION")
        self._kept = self._from_kept() if self._place else None
        self._planner = (
            None if self._kept else Planner(replace(request, settings=given), drill=True)
        )
        if self._planner:
            draft = self._planner.plan(Capacity())
            for notice in draft.notices:
                observer.notice(notice)
            scheduled(structs.replace(draft.cases[0].config, crash_rank=None))

    @property
    def ranks(self) -> int | None:
        return (
            self._kept.plan.config.ranks
            if self._kept
            else self._request.settings.get("ranks", [None])[0]
        )

    def prepare(self, capacity: Capacity, launcher: Launcher) -> Setup:
        if self._kept:
            setup = self._kept
            config = setup.plan.config
            config = structs.replace(config, device=capacity.device(config.device))
            capacity.check(config.ranks)
            setup.plan, setup.journal.config = replace(setup.plan, config=config), config
        else:
            assert self._planner
            [plan] = self._planner.plan(capacity).cases
            plan = replace(plan, config=scheduled(plan.config))
            setup = Setup(plan, Journal(config=plan.config, work=plan.work))
        if launcher.restarted and not setup.plan.target.sandbox:
            self._take_up(setup, launcher.job_names())
        return setup

    def _take_up(self, setup: Setup, job_names: set[str]) -> None:
        with leader_store(setup.plan.target, Config()) as store, refusing(setup.plan.target):
            found = patiently(store, lambda: find_attempt(store, job_names, setup.run_folder))
        if found:
            setup.run_folder, setup.journal = found
            setup.plan = replace(setup.plan, config=setup.journal.config, work=setup.journal.work)
        else:
            setup.journal.job_names = sorted(job_names)

    def _from_kept(self) -> Setup:
        location, step = case_folder(locate(self._place, self._request), self._from_step)
        run, name = location.parent()
        target, run_folder = run.parent()
        with leader_store(target, Config()) as store, refusing(location):
            marker = patiently(store, lambda: read_marker(store, run_folder))
            journal = patiently(store, lambda: read_journal(store, run_folder))
            if step is not None or journal is None:
                with leader_store(location, Config()) as inner:
                    inside, manifest = patiently(
                        inner, lambda: find_checkpoint(inner, step, self._observer)
                    )
                    patiently(inner, lambda: Checkpoints(inner, inside).audit(manifest))
                if inside:
                    raise UsageError(
                        f"--resume takes a case's folder: {location.child(inside).shown}"
                    )
                journal = Journal(config=manifest.config, work=manifest.work)
        if step is not None:
            elsewhere = self._request.invocation.target
            target = resolve_targets(self._request)[0] if elsewhere else target
            fresh: dict[str, Any] = {"crash_at": (), "keep_data": False}
            journal.config, journal.source = (
                structs.replace(journal.config, **fresh),
                Source(location.shown, step),
            )
            return self._overridden(journal, target)
        if marker is None:
            raise UsageError(
                f"{location.shown} is in no run folder of ckptbench's, so nothing is written "
                "there; --from-step N starts a new run from it"
            )
        if marker.live:
            raise UsageError(f"{location.shown} is in use by process {marker.pid} on {marker.host}")
        journal = Journal(
            config=journal.config,
            work=journal.work,
            source=journal.source,
            fired=journal.fired,
            attempts=journal.attempts,
        )
        return replace(self._overridden(journal, target), run_folder=run_folder, case_folder=name)

    def _overridden(self, journal: Journal, target: Target) -> Setup:
        """The kept settings hold, unless the command gives others that leave the data alone."""
        [given], kept = sweep(self._request.settings)[0], journal.config
        for field in _OF_THE_DATA:
            if given.get(field, getattr(kept, field)) != getattr(kept, field):
                raise UsageError(
                    f"--{option_name(field)} differs from the checkpoint's, which is "
                    f"{getattr(kept, field)}"
                )
        changes = {k: v for k, v in given.items() if k not in ("resume", "from_step", "workload")}
        if kept.steps is None and "steps" not in given:
            raise UsageError("this checkpoint is no drill's, so say how far to train: --steps N")
        if target.backend != kept.backend:
            changes.setdefault("part_size_bytes", 0)
        config = structs.replace(
            kept,
            **{
                "inject": (),
                "staging_dir": None,
                "device": "auto" if kept.device == "cuda" else "cpu",
            }
            | changes,
        )
        named = structs.replace(target, name=target.name or kept.target)
        journal.config = config = scheduled(on_target(config, named, journal.work))
        if journal.source and journal.source.step > (config.steps or 0):
            raise UsageError(f"--from-step {journal.source.step} is past --steps {config.steps}")
        return Setup(CasePlan(case_id(config, []), config, named, journal.work), journal)
