"""`ckptbench advise`."""

from ckptbench.analysis.caseruns import pick, refuse_sandbox
from ckptbench.analysis.phases import join_phases
from ckptbench.cli import console
from ckptbench.cli.command import Command, Raw
from ckptbench.commands.advise import advice
from ckptbench.commands.advise.cluster import Cluster
from ckptbench.commands.advise.page import page
from ckptbench.commands.analysing import RESULTS, Presenter, shared_options
from ckptbench.commands.archive import read_results
from ckptbench.commands.gate.rules import Rules
from ckptbench.errors import UsageError
from ckptbench.options.option import options_of
from ckptbench.planning.request import CASES, parse_request
from ckptbench.report.exports import Format, page_formats

_OPTIONS = (
    options_of(Cluster)
    | {"case": CASES, "allow_sandbox": options_of(Rules)["allow_sandbox"]}
    | shared_options("Also write FILE.html (one page to print), FILE.md or FILE.json.")
)


def _one_page(given: advice.Advice) -> str:
    from ckptbench.commands.advise.decision import to_decision_page

    return to_decision_page(given)


_ONE_PAGE = Format("html", _one_page, (".html", ".htm"))


def advise(places: list[str], raw: Raw) -> int:
    """Say which store a cluster should have, how often it should save, and what that costs."""
    request = parse_request(raw, _OPTIONS)
    if "gpus" not in request.settings:
        raise UsageError("give the size of the job, such as --gpus 1024")
    presenter = Presenter(request.invocation, (*page_formats(page), _ONE_PAGE), places)
    runs = pick(
        join_phases(read_results(places, request, console.note)), request.settings.get("case", ())
    )
    if not request.settings.get("allow_sandbox"):
        refuse_sandbox(runs)
    presenter.present(advice.advise(runs, request.holder(Cluster)), page)
    return 0


COMMAND = Command(
    "advise",
    advise,
    _OPTIONS,
    RESULTS,
    most_needed=(
        *("gpus", "gpus_per_host", "checkpoint_size_bytes", "gpu_price", "currency"),
        *("store_limit", "store_price", "mtbf_s", "output", "json"),
    ),
    examples=(
        "nfs.json s3.json --gpus 1024 --checkpoint-size 1TB",
        "r.json --gpus 512 --gpu-price 2.5 --store-limit nfs=40GB/s -o decision.html",
    ),
)
