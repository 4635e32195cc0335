"""What the commands that measure share: check the outputs, measure, then save and print."""

import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from ckptbench.analysis.schema import Case, Result
from ckptbench.cli import console
from ckptbench.cli.progress import ProgressView
from ckptbench.control.observer import Observer
from ckptbench.errors import DataError, UsageError
from ckptbench.planning.request import Invocation
from ckptbench.report import phrases, terminal
from ckptbench.report.exports import exporter_for
from ckptbench.report.jsonfile import to_json
from ckptbench.textfile import check_writable, write_text

RESULTS_FOLDER = Path("results")


def measure_and_report(invocation: Invocation, measure: Callable[[Observer], Result]) -> int:
    if sys.platform != "linux":
        raise UsageError("measuring needs Linux; saved results can be read anywhere")
    outputs = _Outputs(invocation)
    view = ProgressView(outputs.save_partial)
    result = measure(view)
    saved, unsaved = outputs.save(result)
    if invocation.json or (unsaved and not any(map(_is_json, saved))):
        console.write(to_json(result))
    else:
        console.write("\n" if saved else "", sys.stderr)
        console.show(terminal.render(result))
    for code, message in phrases.warnings(result.cases):
        console.warn(code, message)
    _tell_places(result, saved)
    _tell_errors(result, view.told, verbose=invocation.verbose)
    for problem in unsaved:
        console.error(problem)
    return result.exit_code or (UsageError.exit_code if unsaved else 0)


class _Outputs:
    def __init__(self, invocation: Invocation) -> None:
        self._named = [Path(name).expanduser() for name in invocation.output]
        self._default = not invocation.no_save and not any(map(_is_json, self._named))
        for path in self._named:
            exporter_for(path)
            check_writable(path)
        if self._default:
            try:
                check_writable(RESULTS_FOLDER / "result.json")
            except UsageError as error:
                raise UsageError(f"{error}; give -o FILE.json or --no-save") from None

    def save(self, result: Result) -> tuple[list[Path], list[str]]:
        """The files that were written, and why the others were not."""
        saved, problems = [], []
        for path in self._paths(result):
            try:
                write_text(path, exporter_for(path)([result]))
                saved.append(path)
            except UsageError as error:
                problems.append(str(error))
        return saved, problems

    def save_partial(self, result: Result) -> None:
        reason = "the run was killed before its end"
        partial = structs.replace(result, status="interrupted", exit_code=137, error=reason)
        for path in filter(_is_json, self._paths(result)):
            if path.is_file() or not path.exists():
                with suppress(UsageError):
                    write_text(path, to_json(partial))

    def _paths(self, result: Result) -> list[Path]:
        started = any(case.location for case in result.cases)
        default = [RESULTS_FOLDER / f"{result.run_id}.json"] if self._default and started else []
        return [*default, *self._named]


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _tell_places(result: Result, saved: list[Path]) -> None:
    for case in result.cases:
        if case.kept and result.command != "restore":
            evidence = case.exit_code == DataError.exit_code
            console.tell("kept as evidence" if evidence else "kept", shlex.quote(case.location))
    for path in saved:
        console.tell("saved", str(path))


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
