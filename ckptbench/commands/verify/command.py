"""`ckptbench verify`."""

from dataclasses import replace
from functools import partial

from msgspec import structs

from ckptbench.analysis.schema import Result
from ckptbench.cli import console
from ckptbench.cli.command import Argument, Command, Raw
from ckptbench.commands.verify import page
from ckptbench.commands.verify.options import OPTIONS, Wanted
from ckptbench.planning.request import parse_request


def verify(place: str, raw: Raw) -> int:
    """Check which of your checkpoints are whole, and find the newest good one. It only reads.

    Exits 0 if all are whole, 4 for damage, 2 if there is no checkpoint, and 1 if the newest whole
    one is older than --max-age.
    """
    from ckptbench.commands.measuring import measure_and_report
    from ckptbench.commands.verify import coordinator

    request = parse_request(raw, OPTIONS, "verify")
    invocation = structs.replace(request.invocation, no_save=True)
    is_latest = request.holder(Wanted).latest
    if is_latest and invocation.launcher == "auto":
        # Every task of a launch script needs the answer, and one that got none would start over.
        invocation = structs.replace(invocation, launcher="local")
    return measure_and_report(
        ["verify", place],
        replace(request, invocation=invocation),
        partial(coordinator.verify, place),
        show=_print_latest if is_latest else None,
        uses_torch=False,
    )


def _print_latest(result: Result) -> None:
    for verification in (case.verification for case in result.cases if case.verification):
        if verification.newest:
            for sentence in page.passed_over(verification):
                console.note(sentence)
            console.write(f"{verification.newest.place}\n")


COMMAND = Command(
    "verify",
    verify,
    OPTIONS,
    Argument("PLACE", "A folder, a file, or an s3://, gs:// or az:// URL."),
    examples=(
        "/mnt/run-7",
        "--latest /mnt/run-7",
        "--quick --max-age 2h s3://bucket/run-7 -o checkpoints.prom",
    ),
)
