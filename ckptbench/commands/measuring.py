"""What the commands that measure share: check the outputs, measure, then save and print."""

import os
import shlex
import sys
from collections.abc import Callable

from ckptbench.analysis.rerun import restore_command
from ckptbench.analysis.schema import Case, Result
from ckptbench.cli import console
from ckptbench.cli.progress import ProgressView
from ckptbench.commands.outputs import Outputs, ResultExport, is_json
from ckptbench.commands.report import page as result_page
from ckptbench.errors import DataError, UsageError, exit_code_of, message_of
from ckptbench.launch.joined import follow
from ckptbench.launch.launcher import Launcher
from ckptbench.planning.request import Request
from ckptbench.planning.secrets import Secrets
from ckptbench.redaction import redact
from ckptbench.report import phrases
from ckptbench.report.formats.jsonfile import to_json
from ckptbench.runner.launching import allocation_member, open_launcher
from ckptbench.runner.observer import Observer

Measure = Callable[[Request, Observer, Launcher], Result]


def require_linux() -> None:
    if sys.platform != "linux":
        raise UsageError("measuring needs Linux; saved results can be read anywhere")


def measure_and_report(
    command: list[str],
    request: Request,
    measure: Measure,
    *,
    only_read: str | None = None,
    show: Callable[[Result], None] | None = None,
    uses_torch: bool = True,
) -> int:
    """`show` prints the result in place of its page."""
    require_linux()
    join, secrets = allocation_member(command, request), Secrets.of(request, command)
    if join:
        join.uses_torch = uses_torch
    if join and join.place.rank:
        finish = follow(join, secrets, request.invocation.launch_timeout_s)
        if (
            finish.exit_code
            and os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID")) == "0"
        ):
            console.error(finish.error or "the job failed; rank 0 tells why")
        return finish.exit_code
    with open_launcher(request, secrets, console.note, join) as launcher:
        try:
            code, error = coordinate_and_report(
                command[0], request, lambda view: measure(request, view, launcher), only_read, show
            )
        except BaseException as failure:
            if join:  # The launcher may end this process as soon as another has ended.
                console.error(message_of(failure))
                launcher.finish(exit_code_of(failure), redact(message_of(failure)))
                return exit_code_of(failure)
            raise
        launcher.finish(code, error)
        return code


def coordinate_and_report(
    command: str,
    request: Request,
    measure: Callable[[Observer], Result],
    only_read: str | None = None,
    show: Callable[[Result], None] | None = None,
) -> tuple[int, str | None]:
    invocation = request.invocation
    outputs = Outputs(command, invocation, only_read)
    view = ProgressView(outputs.save_partial)
    result = measure(view)
    saved, unsaved = outputs.save(result)
    # The warnings come first, so that the screen ends with the answer.
    for code, message in phrases.run_warnings(result):
        console.warn(code, message)
    if invocation.json or (unsaved and not any(map(is_json, saved))):
        console.write(to_json(result))
    elif show:
        show(result)
    else:
        console.write("\n" if saved else "", sys.stderr)
        console.show(result_page.measured(result, in_detail=invocation.details))
    _tell_places(result, saved)
    _tell_errors(result, view.told, verbose=invocation.verbose)
    for problem in unsaved:
        console.error(problem)
    for case in result.cases:
        if case.drill and case.drill.resume_command:
            console.tell("to resume", case.drill.resume_command, "bold")
    return result.exit_code or (UsageError.exit_code if unsaved else 0), result.error


def _tell_places(result: Result, saved: list[ResultExport]) -> None:
    for case in result.cases:
        if case.is_drilled_job and case.kept:
            console.tell("kept as evidence", shlex.quote(case.location))
        elif case.kept and result.command != "restore":
            evidence = case.exit_code == DataError.exit_code
            console.tell("kept as evidence" if evidence else "kept", shlex.quote(case.location))
            if not (evidence or case.drill):
                console.tell("to read it again", restore_command(case))
    for export in saved:
        console.tell("saved", str(export.path))


def _tell_errors(result: Result, told: set[str], *, verbose: bool) -> None:
    outcomes: list[Case | Result] = [*result.cases, result]
    failures = {each.error: each for each in outcomes if each.error}
    for message, failure in failures.items():
        if verbose and failure.traceback:
            console.tell("", failure.traceback)
        if message not in told:
            console.error(message)
    failed = sum(case.status == "failed" for case in result.cases)
    if told and len(result.cases) > 1:
        console.tell("failed", f"{failed} of {len(result.cases)} cases", "bold red")
