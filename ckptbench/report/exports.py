"""The formats that `-o` writes, and the files that they go to."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ckptbench.analysis.resultfile import cut_short
from ckptbench.analysis.schema import Result
from ckptbench.errors import UsageError, unknown_name
from ckptbench.report import rows
from ckptbench.report.document import Block
from ckptbench.report.formats.configfile import to_config
from ckptbench.report.formats.csvfile import to_csv
from ckptbench.report.formats.githubbench import to_github_benchmark
from ckptbench.report.formats.jsonfile import to_json
from ckptbench.report.formats.markdown import to_markdown
from ckptbench.report.formats.perfetto import to_perfetto
from ckptbench.report.formats.prometheus import to_prometheus
from ckptbench.report.formats.raymetrics import to_ray_metrics
from ckptbench.report.pages import result as result_page
from ckptbench.textfile import check_writable, parse_json, read_text, write_text

T = TypeVar("T")

_ALIASES = {"markdown": "md", "prometheus": "prom", "perfetto": "trace", "xml": "junit"}


@dataclass(frozen=True)
class Format(Generic[T]):
    name: str
    render: Callable[[T], str]
    endings: tuple[str, ...] = ()
    merges: bool = False
    """Its JSON object is merged into the one that the file holds."""


@dataclass(frozen=True)
class Export(Generic[T]):
    format: Format[T]
    path: Path

    def write(self, value: T) -> None:
        text = self.format.render(value)
        if self.format.merges:
            text = json.dumps(self.existing() | json.loads(text), indent=1) + "\n"
        write_text(self.path, text)

    def existing(self) -> dict[str, object]:
        text = read_text(self.path) if self.path.is_file() else ""
        document = parse_json(text, str(self.path)) if text.strip() else {}
        if not isinstance(document, dict) or "schema_version" in document:
            raise UsageError(f"cannot merge into {self.path}: it is no JSON object of metrics")
        return document


def _to_html(results: Sequence[Result]) -> str:
    from ckptbench.report.html.page import to_html

    return to_html(results)


RESULT_FORMATS: tuple[Format[Sequence[Result]], ...] = (
    Format(
        "json", lambda results: to_json(results[0] if len(results) == 1 else results), (".json",)
    ),
    Format("csv", lambda results: to_csv(rows.sample_rows(results)), (".csv",)),
    Format("csv-cases", lambda results: to_csv(rows.case_rows(results)), (".cases.csv",)),
    Format("csv-ranks", lambda results: to_csv(rows.rank_rows(results)), (".ranks.csv",)),
    Format("csv-series", lambda results: to_csv(rows.series_rows(results)), (".series.csv",)),
    Format("md", lambda results: to_markdown(result_page.saved(results)), (".md",)),
    Format("html", _to_html, (".html", ".htm")),
    Format("prom", to_prometheus, (".prom",)),
    Format("github-benchmark", to_github_benchmark),
    Format("ray", to_ray_metrics, merges=True),
    Format("config", to_config, (".toml",)),
    Format("trace", to_perfetto, (".trace.json",)),
)


def formats_of(command: str) -> list[Format[Sequence[Result]]]:
    """List the formats that a measuring command can write. Only a diagnosis makes a config file."""
    return [
        each for each in RESULT_FORMATS if each.render is not to_config or command == "diagnose"
    ]


def save_partial(exports: Iterable[Export[Sequence[Result]]], result: Result) -> None:
    """Write a run that is still going to those of its exports that are JSON files."""
    for export in (each for each in exports if each.format.name == "json"):
        if export.path.is_file() or not export.path.exists():
            with suppress(UsageError):
                write_text(export.path, to_json(cut_short(result), indent=None))


def page_formats(page: Callable[[T], Iterable[Block]]) -> tuple[Format[T], ...]:
    """Make the JSON and Markdown formats of a command that has a page."""
    markdown = Format[T]("md", lambda value: to_markdown(page(value)), (".md",))
    return Format("json", to_json, (".json",)), markdown


def format_named(typed: str, formats: Sequence[Format[T]]) -> Format[T]:
    if not (found := _named(typed, formats)):
        raise unknown_name("format", typed, [each.name for each in formats])
    return found


def plan_exports(
    typed: Sequence[str], formats: Sequence[Format[T]], forced: Format[T] | None = None
) -> list[Export[T]]:
    """Read each `FILE` or `FORMAT=FILE`, and refuse now what could not be written later."""
    exports: dict[Path, Export[T]] = {}
    for text in typed:
        name, _, rest = text.partition("=")
        named = _named(name, formats) if rest else None
        path = Path(rest if named else text).expanduser()
        export = Export(named or forced or _by_ending(path, formats), path)
        check_writable(path)
        if export.format.merges:
            export.existing()
        if exports.setdefault(path.absolute(), export).format is not export.format:
            raise UsageError(f"-o names {path} for two formats")
    return list(exports.values())


def _named(typed: str, formats: Sequence[Format[T]]) -> Format[T] | None:
    name = typed.strip().lower().replace("_", "-")
    return next((each for each in formats if each.name == _ALIASES.get(name, name)), None)


def _by_ending(path: Path, formats: Sequence[Format[T]]) -> Format[T]:
    endings = {ending: each for each in formats for ending in each.endings}
    if fitting := [ending for ending in endings if path.name.lower().endswith(ending)]:
        return endings[max(fitting, key=len)]
    raise UsageError(
        f"-o {path}: the name must end in {', '.join(endings)}; or write -o FORMAT=FILE, with "
        f"one of {', '.join(each.name for each in formats)}"
    )
