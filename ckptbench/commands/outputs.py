"""The files that a measuring command writes: those of `-o`, and the JSON in `results/`."""

from collections.abc import Sequence
from pathlib import Path

from ckptbench.analysis.schema import Result
from ckptbench.cli import console
from ckptbench.commands.report.formats import RESULT_FORMATS, formats_of, save_partial
from ckptbench.errors import UsageError
from ckptbench.planning.request import Invocation
from ckptbench.report.exports import Export, format_named, plan_exports
from ckptbench.textfile import check_writable

RESULTS_FOLDER = Path("results")

ResultExport = Export[Sequence[Result]]
_JSON, _CONFIG = (format_named(name, RESULT_FORMATS) for name in ("json", "config"))


class Outputs:
    def __init__(self, command: str, invocation: Invocation, only_read: str | None = None) -> None:
        """Nothing goes into the folder `only_read`, unless `-o` asks for that."""
        self._named = plan_exports(invocation.output, formats_of(command))
        self._default = not invocation.no_save and not any(map(is_json, self._named))
        results = RESULTS_FOLDER.resolve()
        if self._default and only_read and results.is_relative_to(Path(only_read).resolve()):
            self._default = False
            console.note(f"{results} lies in what is read, so give -o FILE.json to save the result")
        if self._default:
            try:
                check_writable(RESULTS_FOLDER / "result.json")
            except UsageError as error:
                or_none = "" if command == "record" else " or --no-save"
                raise UsageError(f"{error}; give -o FILE.json{or_none}") from None

    @property
    def json_path(self) -> Path | None:
        """The JSON file that `-o` names."""
        paths = (export.path for export in self._named if is_json(export))
        return next((path for path in paths if path.is_file() or not path.exists()), None)

    def save(self, result: Result) -> tuple[list[ResultExport], list[str]]:
        """Write the exports. Returns those that were written, and why the others were not."""
        saved, problems = [], []
        for export in self._exports(result):
            try:
                export.write([result])
                saved.append(export)
            except UsageError as error:
                problems.append(str(error))
        return saved, problems

    def save_partial(self, result: Result) -> None:
        save_partial(self._exports(result), result)

    def _exports(self, result: Result) -> list[ResultExport]:
        started = any(case.location or case.job for case in result.cases)
        default = Export(_JSON, RESULTS_FOLDER / f"{result.run_id}.json")
        exports = [default, *self._named] if self._default and started else self._named
        if not result.diagnosis:
            return [export for export in exports if export.format is not _CONFIG]
        if self._default and started and all(each.format is not _CONFIG for each in exports):
            return [*exports, Export(_CONFIG, default.path.with_suffix(".toml"))]
        return exports


def is_json(export: ResultExport) -> bool:
    return export.format is _JSON
