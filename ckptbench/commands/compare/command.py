"""`ckptbench compare`."""

from functools import partial

from msgspec import structs

from ckptbench.analysis.caseruns import distinct_names, pick
from ckptbench.analysis.comparison import compare as analysis
from ckptbench.analysis.figures.metrics import METRIC
from ckptbench.analysis.phases import join_phases
from ckptbench.analysis.warnings import warning_kind
from ckptbench.cli import console
from ckptbench.cli.command import Command, Raw
from ckptbench.commands.analysing import RESULTS, Presenter, shared_options
from ckptbench.commands.archive import read_results
from ckptbench.commands.compare.page import page
from ckptbench.options.option import Option
from ckptbench.options.values import FLAG
from ckptbench.planning.request import CASES, parse_request
from ckptbench.report import phrases
from ckptbench.report.exports import page_formats

_OPTIONS = {
    "metric": Option(METRIC, "The metrics to show. Default: stall_s,save_s,load_s.", sweep=True),
    "case": CASES,
    "pool": Option(FLAG, "Treat runs with the same settings and labels as repeats of one case."),
} | shared_options("Also write FILE.json or FILE.md.")


def compare(places: list[str], raw: Raw) -> int:
    """Say which store, engine or strategy is ahead, and by how much."""
    request = parse_request(raw, _OPTIONS)
    given = request.settings
    runs = pick(join_phases(read_results(places, request, console.note)), given.get("case", ()))
    page_of_runs = partial(page, runs=runs)
    presenter = Presenter(request.invocation, page_formats(page_of_runs), places)
    comparison = analysis.compare(runs, given.get("metric", ()), pool=given.get("pool", False))
    named = zip(distinct_names(runs), runs, strict=True)
    cases = [structs.replace(run.case, id=name) for name, run in named]
    for code, message in phrases.warnings(cases):
        if warning_kind(code).severity != "hint":
            console.warn(code, message)
    presenter.present(comparison, page_of_runs)
    return 0


COMMAND = Command(
    "compare", compare, _OPTIONS, RESULTS, examples=("nfs.json s3.json", "results --pool")
)
