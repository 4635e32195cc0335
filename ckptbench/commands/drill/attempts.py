"""Run a drill's attempts, one after each failure, and keep its account."""

from dataclasses import replace
from functools import partial

import msgspec
from msgspec import structs

from ckptbench.analysis.schema import Case, Drill, Fault
from ckptbench.checkpoints.kept import lost
from ckptbench.commands.drill.journal import Journal, write_journal
from ckptbench.commands.drill.preemption import Grace, settle
from ckptbench.commands.drill.recovery import Recovery
from ckptbench.errors import CkptbenchError, DataError, RankError
from ckptbench.launch.assignment import (
    Assignment,
    Firing,
    Milestone,
    Preemption,
    RankReport,
    Stepped,
    seating_of,
)
from ckptbench.launch.fleet import Fleet
from ckptbench.options.injection import Injection
from ckptbench.redaction import redact
from ckptbench.runner.case_builder import CaseBuilder
from ckptbench.runner.observer import Observer
from ckptbench.runner.ranks import run_ranks
from ckptbench.runner.runfolder import RunFolder
from ckptbench.transfer.coordinator_store import unless_stalled
from ckptbench.transfer.injector import PAUSED

DRILL_ENTRY = "ckptbench.rank.drill:main"


class Attempts:
    def __init__(
        self,
        case: Case,
        assignment: Assignment,
        journal: Journal,
        folder: RunFolder,
        observer: Observer,
    ) -> None:
        self._case, self._assignment, self._journal = case, assignment, journal
        self._folder, self._observer, self._timeline = folder, observer, journal.timeline
        self.drill = case.drill = case.drill or Drill()
        key = f"{folder.name}/{assignment.location.parent()[1]}"
        self._recovery = Recovery(folder.store, key, observer.notice)
        newest_kept = max(folder.kept_before, default=0)
        self._recovery.expect(newest_kept)
        if case.saves and not self.drill.corrupt:  # An outside launcher has restarted the command.
            self._recovery.expect(case.saves[-1].step)
        if older := [step for step in folder.lost_before if step != newest_kept]:
            self.drill.corrupt.append(str(lost(assignment.location.shown, older)))
        self._milestone = ""
        self._grace: Grace | None = None
        self._timeline.resume_clock()

    def attempt(self, fleet: Fleet) -> CkptbenchError | None:
        """Train to the end. If the ranks fail in a way that a restart may cure, return why."""
        self._journal.attempts += 1
        self.write_journal()
        while True:
            assignment = self._next_job(fleet)
            builder = CaseBuilder(self._case, assignment.round, self._observer)
            try:
                hear = partial(self._hear, assignment, fleet, builder)
                run_ranks(DRILL_ENTRY, assignment, fleet, hear, builder.hear)
            except CkptbenchError as error:
                if error.exit_code == RankError.exit_code:
                    ending = self._grace.ending() if self._grace else None
                    cause = RankError(ending) if ending else error
                    self.note_fault(cause)
                    return cause
                was_resuming = (
                    self._milestone == "ready" and assignment.resume_step in assignment.retained
                )
                if not (error.exit_code == DataError.exit_code and was_resuming):
                    raise
                self._set_aside(assignment.resume_step or 0, error)
            else:
                return None

    def survey(self) -> list[int]:
        drill = self.drill
        steps = unless_stalled(
            self._folder.store, lambda: self._recovery.survey(drill.faults, drill.corrupt)
        )
        settle(self._case, drill)
        return steps

    def note_fault(self, error: BaseException) -> None:
        config, planned = self._case.config, self._timeline.fired_s is not None
        fault = Fault(step=self.drill.final_step + 1, planned=planned, error=redact(str(error)))
        if self._grace:
            fault = structs.replace(self._grace.fault, error=fault.error)
            self._grace = None
            self._timeline.fired_s = None  # The job's end is no surprise, and is not searched for.
        elif planned:
            fault.step, fault.rank = self._journal.fired[-1], config.crash_rank
            fault.kind, fault.when = config.fault, config.when
        self._timeline.fail(fault)
        self.drill.faults.append(fault)
        self._observer.event(f"step {fault.step}: {error}")

    def write_journal(self) -> None:
        store = self._folder.store
        unless_stalled(store, lambda: write_journal(store, self._folder.name, self._journal))

    def _set_aside(self, step: int, error: CkptbenchError) -> None:
        told = unless_stalled(self._folder.store, lambda: self._recovery.set_aside(step, error))
        self.drill.corrupt.append(told)

    def _next_job(self, fleet: Fleet) -> Assignment:
        config, source = self._case.config, self._journal.source
        fleet.environment()  # Once the agents are up, a dead rank's last request has landed.
        retained = self.survey()
        source_step = source.step if source else None
        step = retained[-1] if retained else source_step
        unfired = (each for each in config.crash_at if each not in self._journal.fired)
        crash_at = next((each for each in unfired if each > (step or 0)), None)
        pauses = []
        if crash_at and config.when == "mid-save" and not config.engine_spec.owns_io:
            pauses.append(Injection(PAUSED, config.crash_rank or 0, crash_at))
        self._milestone = ""
        return structs.replace(
            self._assignment,
            config=replace(config, inject=(*config.inject, *pauses)),
            seating=seating_of(fleet.hosts_of(config.ranks)),
            shift=self._journal.attempts - 1,
            elapsed_s=self._case.elapsed_s,
            retained=retained,
            resume_step=step,
            source=None if retained else self._assignment.source,
            crash_at=crash_at,
            has_own_strategy=self._journal.has_own_strategy,
        )

    def _hear(
        self, assignment: Assignment, fleet: Fleet, builder: CaseBuilder, body: bytes
    ) -> None:
        report, drill = msgspec.json.decode(body, type=RankReport), self.drill
        if isinstance(report, Firing):
            self._timeline.fire()
            self._journal.fired.append(assignment.crash_at or 0)
            if grace_s := assignment.config.grace_s:
                self._grace = Grace(assignment.crash_at or 0, grace_s)
                fleet.preempt(grace_s)
        elif isinstance(report, Preemption):
            if self._grace:
                self._grace.hear(report)
            if report.name == "done":
                raise RankError(f"the ranks got SIGTERM, and left after saving step {report.step}")
        elif isinstance(report, Stepped):
            drill.final_step = report.step
            self._timeline.step_seconds[report.step] = report.seconds
        elif isinstance(report, Milestone):
            self._milestone = report.name
            self._journal.has_own_strategy = report.has_own_strategy
            self._reach(report.name, assignment.resume_step or 0)
        else:
            waiting = [fault for fault in drill.faults if fault.resumed_from_step is None]
            if report.load and waiting:
                waiting[-1].load_s = report.load.load_s
            if report.save:
                self._recovery.expect(report.save.step)
            builder.add_verified(report, assignment)

    def _reach(self, milestone: str, step: int) -> None:
        drill = self.drill
        if milestone == "ready":
            self._timeline.ready(drill.faults[-1] if drill.faults else None)
        elif milestone == "training":
            self._timeline.train(drill, step)
            if step or drill.faults:
                self._observer.event(f"resumed from step {step}")
        elif milestone == "trained":
            self._timeline.end(drill)
        else:
            drill.verified = True
            settle(self._case, drill)
