"""Lead a drill from its first attempt to its end."""

from contextlib import ExitStack

from msgspec import structs

from ckptbench.analysis.schema import Case, Result
from ckptbench.backends import sandbox
from ckptbench.control import preflight
from ckptbench.control.drill.attempts import Attempts
from ckptbench.control.drill.resume import Resumed, resume_command
from ckptbench.control.drill.setup import Draft, Fresh, Setup
from ckptbench.control.execute import conclude, new_case
from ckptbench.control.marker import RUN_PREFIX
from ckptbench.control.observer import Observer
from ckptbench.control.outcome import failing, new_result, recording
from ckptbench.control.runfolder import RunFolder
from ckptbench.errors import DataError, RankError
from ckptbench.launch.fleet import Fleet
from ckptbench.launch.launcher import Launcher
from ckptbench.measure.job import Job
from ckptbench.planning.drill import as_drill
from ckptbench.planning.needs import needs_of
from ckptbench.planning.request import Request
from ckptbench.planning.targets import Target, locate
from ckptbench.units import counted


def drill(request: Request, observer: Observer, launcher: Launcher) -> Result:
    """Raises for bad input, and to hand a restart to the outside launcher."""
    return _Leader(request, observer, launcher).lead()


class _Leader:
    def __init__(self, request: Request, observer: Observer, launcher: Launcher) -> None:
        self._request, self._observer, self._launcher = request, observer, launcher
        kind = Resumed if "resume" in request.settings else Fresh
        self._draft: Draft = kind(as_drill(request), observer)
        self._result = new_result("drill", request)
        self._agents = ExitStack()
        self._folder: RunFolder | None = None

    def lead(self) -> Result:
        result = self._result
        with recording(result), ExitStack() as stack, self._agents:
            fleet = self._new_fleet(self._draft.ranks)
            result.environment = fleet.environment()
            capacity = preflight.capacity_of(fleet, self._launcher, self._request)
            setup = self._draft.on(capacity)
            if self._launcher.restarted and not setup.plan.target.sandbox:
                setup.take_up(self._launcher.job_names())
            if earlier := setup.journal.result:
                for field in earlier.__struct_fields__:
                    setattr(result, field, getattr(earlier, field))
                if setup.journal.ended:  # The launcher restarted a drill that has ended badly.
                    return result  # It takes on its case's end.
            self._lead_case(setup, fleet, stack)
        if self._folder and self._folder.handed_over:
            raise RankError("the drill ends this attempt, so that the launcher restarts the job")
        return result

    def _lead_case(self, setup: Setup, fleet: Fleet, stack: ExitStack) -> None:
        plan, journal, result, observer = setup.plan, setup.journal, self._result, self._observer
        config, needs = plan.config, needs_of(plan.config, plan.work)
        preflight.check_hosts(config, needs, fleet)
        preflight.check_staging(config, needs, fleet)
        target = (
            stack.enter_context(sandbox.serve(plan.target)) if plan.target.sandbox else plan.target
        )
        run_id = (setup.run_folder or result.run_id).removeprefix(RUN_PREFIX)
        folder = self._folder = stack.enter_context(
            RunFolder(target, config, run_id, observer, adopt=bool(setup.run_folder))
        )
        if not setup.run_folder:
            preflight.check_space(needs, folder.storage.free_bytes, target.shown)
        if not result.cases:
            folder.prove_shared(fleet, config)
            result.cases.append(new_case(plan))
        [case] = result.cases
        location = folder.add_case(setup.case_folder or plan.folder, case)
        job = Job(
            config=config, location=location, work=plan.work, scratch=plan.scratch(result.run_id)
        )
        if journal.source:
            job = structs.replace(job, source=locate(journal.source.location, self._request))
        journal.result = result if self._launcher.restarted else None
        attempts = Attempts(case, job, journal, folder, observer)
        observer.case_started(case, 1, 1, 0)
        try:
            with failing(case, observer):
                folder.spare = bool(setup.run_folder)
                self._attempt_all(attempts, case, fleet, folder, location)
                folder.spare = False
        finally:
            conclude(case)
            self._close_journal(attempts, setup, case, folder)

    def _attempt_all(
        self, attempts: Attempts, case: Case, fleet: Fleet, folder: RunFolder, location: Target
    ) -> None:
        launcher, config, drill = self._launcher, case.config, attempts.drill
        while error := attempts.attempt(fleet):
            outside = launcher.restarted
            if drill.restarts >= (config.max_restarts or 0) or (
                outside and launcher.restarts_left <= 0
            ):
                folder.spare = True
                attempts.survey()
                if not config.sandbox:
                    drill.resume_command = resume_command(location, config)
                raise RankError(
                    f"{error}; after {counted(drill.restarts, 'restart')} none is left"
                ) from error
            drill.restarts += 1
            if outside:
                folder.hand_over()
                return
            fleet = self._new_fleet(config.ranks)
        if drill.corrupt:
            raise DataError("\n".join(drill.corrupt))

    def _close_journal(
        self, attempts: Attempts, setup: Setup, case: Case, folder: RunFolder
    ) -> None:
        """A signal may be the launcher's, after a death elsewhere, so an attempt may follow."""
        if case.status == "interrupted" and self._launcher.restarts_left > 0:
            attempts.note_fault(RankError("the launcher ended the job"))
            attempts.drill.restarts += 1
            case.status, case.exit_code, case.error, case.traceback = "ok", 0, None, None
            folder.hand_over()
        if not folder.handed_over:
            setup.journal.ended = True
            self._observer.result_so_far(self._result)
        attempts.write_journal()

    def _new_fleet(self, ranks: int | None) -> Fleet:
        """A restart pays for new processes, as a real one does."""
        self._agents.close()
        return self._agents.enter_context(self._launcher.fleet(ranks))
