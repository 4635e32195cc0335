"""The formats in which `-o` writes results."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.resultfile import cut_short
from ckptbench.analysis.schema import Result
from ckptbench.commands.diagnose.configfile import to_config
from ckptbench.commands.report import page as result_page
from ckptbench.commands.report.views import tests_of
from ckptbench.errors import UsageError
from ckptbench.report import rows
from ckptbench.report.exports import Export, Format
from ckptbench.report.formats.csvfile import to_csv
from ckptbench.report.formats.githubbench import to_github_benchmark
from ckptbench.report.formats.jsonfile import to_json
from ckptbench.report.formats.junit import TestCase, to_junit
from ckptbench.report.formats.markdown import to_markdown
from ckptbench.report.formats.perfetto import to_perfetto
from ckptbench.report.formats.prometheus import to_prometheus
from ckptbench.report.formats.raymetrics import to_ray_metrics
from ckptbench.textfile import write_text


def _to_html(results: Sequence[Result]) -> str:
    from ckptbench.commands.report.html import to_html

    return to_html(results)


def _to_junit(results: Sequence[Result]) -> str:
    tests = [test for run in case_runs(results) for test in tests_of(run)]
    for result in results:
        if result.error and not any(case.error == result.error for case in result.cases):
            tests.append(
                TestCase(result.command, result.run_id, result.error, "error", result.status)
            )
    commands = dict.fromkeys(result.command for result in results)
    return to_junit(f"ckptbench {', '.join(commands)}", tests)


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
    Format("junit", _to_junit, (".xml",)),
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
    """Write a run that is still going to its JSON files, and a recording to its metrics too."""
    is_recording = result.command == "record"
    partial = result if is_recording else cut_short(result)
    for export in (each for each in exports if each.path.is_file() or not each.path.exists()):
        with suppress(UsageError):
            if export.format.name == "json":
                write_text(export.path, to_json(partial, indent=None))
            elif export.format.name == "prom" and is_recording:
                export.write([partial])
