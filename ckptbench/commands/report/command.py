"""`ckptbench report`."""

from msgspec import structs

from ckptbench.analysis.caseruns import case_runs, check_patterns, matches
from ckptbench.analysis.phases import join_phases
from ckptbench.cli import console
from ckptbench.cli.command import Command, Raw
from ckptbench.commands.analysing import RESULTS, Presenter, shared_options
from ckptbench.commands.archive import read_results
from ckptbench.commands.report import page as result_page
from ckptbench.commands.report.formats import RESULT_FORMATS
from ckptbench.errors import UsageError
from ckptbench.options.option import Option
from ckptbench.options.values import text
from ckptbench.planning.request import CASES, parse_request, pick_options
from ckptbench.report.exports import format_named

_NAMES = ", ".join(each.name for each in RESULT_FORMATS)
_OPTIONS = {
    "format": Option(
        text("NAME"), f"The format of -o, or else of standard output: {_NAMES}.", short="-f"
    ),
    "case": CASES,
    **pick_options("details"),
} | shared_options(
    "Write a file in the format that its extension names, such as .json, .csv or .html. "
    "FORMAT=FILE also works. Repeatable."
)


def report(places: list[str], raw: Raw) -> int:
    """Show saved results again, or export them."""
    request = parse_request(raw, _OPTIONS)
    invocation, typed = request.invocation, request.settings.get("format")
    forced = format_named(typed, RESULT_FORMATS) if typed else None
    presenter = Presenter(invocation, RESULT_FORMATS, places, forced)
    printed = None if presenter.exports else forced
    if invocation.json:
        if printed and printed.name != "json":
            raise UsageError(f"--json and --format {printed.name} both want standard output")
        printed = format_named("json", RESULT_FORMATS)
    results = join_phases(read_results(places, request, console.note))
    if patterns := request.settings.get("case"):
        check_patterns(patterns, case_runs(results))
        picked = ((r, [case for case in r.cases if matches(case.id, patterns)]) for r in results)
        results = [structs.replace(result, cases=cases) for result, cases in picked if cases]
    if printed:
        console.write(printed.render(results))
    elif not presenter.exports:
        console.show(result_page.saved(results, in_detail=invocation.details))
    presenter.export(results)
    return 0


COMMAND = Command(
    "report",
    report,
    _OPTIONS,
    RESULTS,
    examples=("results -o report.html", "new.json -f csv-cases", "new.json -o ray=metrics.json"),
)
