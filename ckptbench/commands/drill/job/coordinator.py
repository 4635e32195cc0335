"""Coordinate a drill of the user's job: each fault in a fresh folder, and one case for all."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from msgspec import structs

from ckptbench.analysis.resultfile import cut_short
from ckptbench.analysis.schema import Case, Drill, Environment, Fault, Result, SkippedFault
from ckptbench.commands.drill.job import page
from ckptbench.commands.drill.job.crashpoints.explorer import Explorer
from ckptbench.commands.drill.job.faults import (
    JobCommand,
    PlannedFault,
    SkippedError,
    allowed_kinds,
)
from ckptbench.commands.drill.job.folder import TrialFolder
from ckptbench.commands.drill.job.hosts.cluster import Cluster
from ckptbench.commands.drill.job.hosts.peers import Peer
from ckptbench.commands.drill.job.moments import IN_FOREGROUND
from ckptbench.commands.drill.job.trial import Trials
from ckptbench.errors import CommandError, DataError, UsageError
from ckptbench.planning.config import Config
from ckptbench.planning.request import Request
from ckptbench.planning.targets import resolve_targets
from ckptbench.redaction import redact
from ckptbench.runner import sandbox
from ckptbench.runner.failures import new_result, noting_failures, record_failure
from ckptbench.runner.observer import Observer
from ckptbench.runner.runfolder import RunFolder
from ckptbench.specs.drill import EVERY, LAST_FILE
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.specs.strategies import ASYNC, SYNC
from ckptbench.transfer.coordinator_store import coordinator_store
from ckptbench.version import __version__

_HANG_TIMEOUT_S = 600.0


def patience_s(request: Request) -> float:
    return float(request.settings.get("hang_timeout_s", _HANG_TIMEOUT_S))


def share_access(request: Request) -> None:
    """Let this host's part of the job reach the target as the drill does."""
    for target in (each for each in resolve_targets(request) if not each.sandbox):
        with coordinator_store(target, TransferSettings(backend=target.backend)) as store:
            store.backend.share_access()


def drill_job(
    command: JobCommand,
    faults: Sequence[PlannedFault],
    peers: list[Peer],
    request: Request,
    observer: Observer,
) -> Result:
    targets = resolve_targets(request)
    if len(targets) > 1:
        raise UsageError("a drill takes one target")
    [target], result = targets, new_result("drill", request)
    config = Config(
        backend=target.backend,
        target=target.name,
        sandbox=target.sandbox,
        workload="job",
        engine="unknown",
        fault=request.settings.get("fault"),
        when=request.settings.get("when"),
        allow=allowed_kinds(request),
        crash_rank=faults[0].rank,
        crash_at=request.settings.get("crash_at", ()),
        grace_s=faults[0].grace_s if faults[0].fault == "preempt" else None,
    )
    with noting_failures(result), ExitStack() as stack:
        if target.sandbox:
            target = stack.enter_context(sandbox.serve(target))
        folder = stack.enter_context(RunFolder(target, config, result.run_id, observer.notice))
        if folder.keeps_deleted and not request.invocation.allow_leftovers:
            raise UsageError(
                f"all that the job saves would stay in {target.shown}, and be billed, as "
                f"{folder.keeps_deleted}; --allow-leftovers accepts that"
            )
        folder.store.backend.share_access()
        in_bucket, timeout_s = not folder.store.file_system, patience_s(request)
        shared = Path.cwd() if in_bucket else Path(target.place, folder.name)
        cluster = stack.enter_context(closing(Cluster(command, shared, peers, timeout_s)))
        trials = Trials(cluster, timeout_s, config.allow, in_bucket=in_bucket)
        trials.has_another_command = command.again != command.first
        deadline_s = time.monotonic() + request.settings.get("time_limit_s", math.inf)
        _JobDrill(result, config, folder, trials, observer).run(faults, deadline_s)
    return result


class _JobDrill:
    def __init__(
        self, result: Result, config: Config, folder: RunFolder, trials: Trials, observer: Observer
    ) -> None:
        self._result, self._folder, self._trials, self._observer = result, folder, trials, observer
        self._drill, self._deadline_s = Drill(of_a_job=True), math.inf
        self._case = Case(
            id="job-drill",
            config=config,
            options=folder.options,
            started_at=datetime.now(UTC),
            location=folder.target.child(folder.name).shown,
            storage=folder.storage,
            payload_bytes=0,
            drill=self._drill,
        )

    def run(self, faults: Sequence[PlannedFault], deadline_s: float) -> None:
        case, drill, self._deadline_s = self._case, self._drill, deadline_s
        # Only the earlier trials show whether an optional fault applies, so the total may grow.
        total = sum(not plan.is_optional for plan in faults)
        applying = (plan for plan in faults if not plan.is_optional or self._applies(plan))
        try:
            for number, plan in enumerate(applying, 1):
                total += plan.is_optional
                self._observer.event(f"[{number}/{total}] {page.title(plan.fault, plan.when)}")
                self._try(plan)
                self._describe_the_job()
                self._observer.result_so_far(structs.replace(self._result, cases=[cut_short(case)]))
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, CommandError) and error.output:
                self._observer.notice(f"the job printed:\n{redact(error.output)}")
            record_failure(case, error)
            drill.ended_early = case.error
            raise
        finally:
            if drill.faults:
                self._result.cases.append(case)
                self._conclude()
        if not drill.faults:
            raise UsageError(f"no fault could be tried: {drill.skipped[0].why}")

    def _applies(self, plan: PlannedFault) -> bool:
        """A save of one file has no last one, and a job with no handler cannot use a notice."""
        if plan.when != LAST_FILE:
            return self._trials.handles_sigterm
        saves = [each for history in self._trials.histories for each in history.completed]
        can_capture = self._trials.is_guarded and bool(self._folder.store.file_system)
        return can_capture and any(len(each.files) > 1 for each in saves)

    def _try(self, plan: PlannedFault) -> None:
        if plan.when == "background" and self._saves_in_foreground:
            self._skip(plan, IN_FOREGROUND)
            return
        if self._drill.faults and time.monotonic() > self._deadline_s:
            self._skip(plan, "--time-limit had passed")
            return
        store, key = self._folder.store, f"{self._folder.name}/{plan.folder_name}"
        store.make_durable_folder(key)
        count = len(self._drill.faults)
        try:
            run = self._explore if plan.when in (EVERY, LAST_FILE) else self._run_trial
            run(plan, TrialFolder(store, key))
        except SkippedError as error:
            self._skip(plan, str(error))
        finally:
            self._folder.end_trial(key, keep=any(f.evidence for f in self._drill.faults[count:]))

    def _run_trial(self, plan: PlannedFault, folder: TrialFolder) -> None:
        try:
            fault = self._trials.run(plan, folder)
            unreached = self._trials.moment.unreached if self._trials.moment else None
        except SkippedError:
            if not plan.awaits_more_digits:
                raise
            self._folder.end_trial(folder.key, keep=False)
            self._folder.store.make_durable_folder(folder.key)
            fault = self._trials.run(plan._replace(awaits_more_digits=False), folder)
            unreached = "the job ends before its checkpoints' numbers gain a digit"
        if unreached:
            self._drill.skipped.append(
                SkippedFault(kind="kill", when=page.MORE_DIGITS, why=unreached)
            )
        if fault.has_failed and not self._folder.target.sandbox:
            fault.evidence = self._folder.store.backend.url(folder.key)
        self._drill.faults.append(fault)
        self._observer.event(f"  {fault.outcome}")

    def _explore(self, plan: PlannedFault, folder: TrialFolder) -> None:
        explorer = Explorer(self._trials, plan, folder, self._deadline_s, self._observer.event)
        faults: list[Fault] = self._drill.faults if plan.when == EVERY else []
        for fault in explorer.run():
            faults.append(fault)
        self._drill.skipped += explorer.skipped if plan.when == EVERY else []
        if plan.when == LAST_FILE:
            self._drill.faults += sorted(faults, key=lambda fault: not fault.evidence)[:1]
            if not (faults or plan.is_optional):
                raise SkippedError("none of a save's files has its final name before the last")

    def _skip(self, plan: PlannedFault, why: str) -> None:
        self._drill.skipped.append(SkippedFault(kind=plan.fault, when=plan.when, why=why))
        self._observer.event(f"  skipped, as {why}")

    @property
    def _saves_in_foreground(self) -> bool:
        saves = [each for history in self._trials.histories for each in history.saves]
        return bool(saves) and not any(each.in_background for each in saves)

    def _describe_the_job(self) -> None:
        history = next((each for each in self._trials.histories if each.identity), None)
        if not (history and history.identity):
            return
        case = self._case
        self._drill.hosts = len(self._trials.hosts) or 1
        self._drill.is_unguarded = not self._trials.is_guarded
        case.config = replace(
            case.config,
            engine=self._trials.advice.stack.name if history.stacks else "unknown",
            strategy=SYNC.name if self._saves_in_foreground else ASYNC.name,
            ranks=len(history.pids),
            device=history.identity.device,
        )
        if history.completed:
            usual = history.completed[0]
            case.payload_bytes, case.files = usual.size_bytes, len(usual.files)
        versions = {"ckptbench": __version__, **history.identity.versions}
        self._result.environment = Environment(launcher="the job's", versions=versions)

    def _conclude(self) -> None:
        case, drill = self._case, self._drill
        drill.restarts = sum(not fault.same_as for fault in drill.faults)
        case.kept = any(fault.evidence for fault in drill.faults)
        if any(fault.has_failed for fault in drill.faults):
            case.status, case.exit_code = "failed", DataError.exit_code
            case.error = page.failure(drill.faults)
        else:
            drill.verified = not drill.ended_early
