"""`ckptbench advise`."""

from ckptbench.analysis import advice
from ckptbench.analysis.caseruns import pick, refuse_sandbox
from ckptbench.analysis.gate.rules import Rules
from ckptbench.archive.results import read_results
from ckptbench.cli import console
from ckptbench.cli.analysing import RESULTS, Presenter, shared_options
from ckptbench.cli.command import Command, Raw
from ckptbench.errors import UsageError
from ckptbench.options.option import options_of
from ckptbench.planning.request import CASES, parse_request
from ckptbench.report.exports import page_formats
from ckptbench.report.pages.advice import page

_OPTIONS = (
    options_of(advice.Cluster)
    | {"case": CASES, "allow_sandbox": options_of(Rules)["allow_sandbox"]}
    | shared_options("Also write FILE.json or FILE.md.")
)


def advise(places: list[str], raw: Raw) -> int:
    """Reckon the best checkpoint interval, the goodput and the GPU-hours lost for a cluster."""
    request = parse_request(raw, _OPTIONS)
    if "gpus" not in request.settings:
        raise UsageError("give the size of the job, such as --gpus 1024")
    presenter = Presenter(request.invocation, page_formats(page), places)
    runs = pick(read_results(places, request, console.note), request.settings.get("case", ()))
    if not request.settings.get("allow_sandbox"):
        refuse_sandbox(runs)
    presenter.present(advice.advise(runs, request.holder(advice.Cluster)), page)
    return 0


COMMAND = Command(
    "advise",
    advise,
    _OPTIONS,
    RESULTS,
    examples=("nfs.json s3.json --gpus 1024 --checkpoint-size 1TB",),
)
