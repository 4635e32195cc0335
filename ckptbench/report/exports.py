"""The formats that `-o` writes, by extension."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ckptbench.analysis.schema import Result
from ckptbench.errors import UsageError
from ckptbench.report.csvfile import to_csv
from ckptbench.report.jsonfile import to_json
from ckptbench.report.rows import sample_rows

Exporter = Callable[[Sequence[Result]], str]

_BY_EXTENSION: dict[str, Exporter] = {
    ".json": lambda results: to_json(results[0]),
    ".csv": lambda results: to_csv(sample_rows(results)),
}


def exporter_for(path: Path) -> Exporter:
    if path.suffix.lower() not in _BY_EXTENSION:
        raise UsageError(f"-o {path}: the name must end in {', '.join(_BY_EXTENSION)}")
    return _BY_EXTENSION[path.suffix.lower()]
