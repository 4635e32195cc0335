"""Coordinate a drill from its first attempt to its end."""

from ckptbench.analysis.schema import Case, Result
from ckptbench.commands.drill.attempts import Attempts
from ckptbench.commands.drill.resume import Resumed, resume_command
from ckptbench.commands.drill.schedule import as_drill
from ckptbench.commands.drill.setup import Draft, Fresh, Setup
from ckptbench.errors import DataError, RankError
from ckptbench.launch.assignment import Assignment
from ckptbench.launch.launcher import Launcher
from ckptbench.planning.request import Request
from ckptbench.planning.targets import locate
from ckptbench.runner.observer import Observer
from ckptbench.runner.ranks import sum_up
from ckptbench.runner.runfolder import RunFolder
from ckptbench.runner.runner import Runner
from ckptbench.units import counted


def drill(request: Request, observer: Observer, launcher: Launcher) -> Result:
    """Run a drill. Raises for bad input, and to hand a restart to the outside launcher."""
    return _Coordinator(request, observer, launcher).run()


class _Coordinator:
    def __init__(self, request: Request, observer: Observer, launcher: Launcher) -> None:
        self._request, self._observer, self._launcher = request, observer, launcher
        kind = Resumed if "resume" in request.settings else Fresh
        self._draft: Draft = kind(as_drill(request), observer)
        self._runner = Runner("drill", request, observer, launcher)
        self._folder: RunFolder | None = None

    def run(self) -> Result:
        with self._runner as runner:
            runner.start_fleet(self._draft.ranks)
            setup = self._draft.on(runner.capacity())
            if self._launcher.restarted and not setup.plan.target.sandbox:
                setup.take_up(self._launcher.job_names())
            if earlier := setup.journal.result:
                for field in earlier.__struct_fields__:
                    setattr(runner.result, field, getattr(earlier, field))
            # The launcher may have restarted a drill that ended badly, whose result then stands.
            if not (earlier and setup.journal.ended):
                self._lead_case(setup)
        if self._folder and self._folder.handed_over:
            raise RankError("the drill ends this attempt, so that the launcher restarts the job")
        return self._runner.result

    def _lead_case(self, setup: Setup) -> None:
        plan, journal, runner = setup.plan, setup.journal, self._runner
        folder = self._folder = runner.open_target(plan, adopt=setup.run_folder)
        runner.admit(plan, prove=not runner.result.cases)
        runner.admit_leftovers([plan])
        source = journal.source and locate(journal.source.location, self._request)
        journal.result = runner.result if self._launcher.restarted else None
        attempts = None
        try:
            with runner.running(plan, samples=0) as case:
                location = folder.add_case(setup.case_folder or plan.folder, case)
                assignment = runner.assignment(plan, location, source=source)
                attempts = Attempts(case, assignment, journal, folder, self._observer)
                self._attempt_all(attempts, case, folder, assignment)
                folder.spare = False
        finally:
            if attempts:
                sum_up(case)
                self._close_journal(attempts, setup, case, folder)

    def _attempt_all(
        self, attempts: Attempts, case: Case, folder: RunFolder, assignment: Assignment
    ) -> None:
        launcher, config, drill = self._launcher, case.config, attempts.drill
        while error := attempts.attempt(self._runner.fleet):
            by_launcher = launcher.restarted
            launcher_is_spent = by_launcher and launcher.restarts_left <= 0
            if drill.restarts >= (config.max_restarts or 0) or launcher_is_spent:
                folder.spare = True
                attempts.survey()
                if not config.sandbox:
                    drill.resume_command = resume_command(assignment, folder.options)
                raise RankError(
                    f"{error}; the limit of {counted(drill.restarts, 'restart')} is reached"
                ) from error
            drill.restarts += 1
            if by_launcher:
                folder.hand_over()
                return
            self._runner.start_fleet(config.ranks)  # A real restart pays for new processes too.
        if drill.corrupt:
            raise DataError("\n".join(drill.corrupt))

    def _close_journal(
        self, attempts: Attempts, setup: Setup, case: Case, folder: RunFolder
    ) -> None:
        """Write the journal. A signal may come from a launcher that then starts another attempt."""
        if case.status == "interrupted" and self._launcher.restarts_left > 0:
            attempts.note_fault(RankError("the launcher ended the job"))
            attempts.drill.restarts += 1
            case.status, case.exit_code, case.error, case.traceback = "ok", 0, None, None
            folder.hand_over()
        if not folder.handed_over:
            setup.journal.ended = True
            self._observer.result_so_far(self._runner.result)
        attempts.write_journal()
