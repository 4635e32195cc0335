"""`ckptbench restore`."""

from functools import partial

from ckptbench.cli.command import Argument, Command, Raw
from ckptbench.planning.request import parse_request, restore_options


def restore(location: str, raw: Raw) -> int:
    """Load and verify a checkpoint that `run --keep-data` left. Never writes there."""
    from ckptbench.commands.measuring import measure_and_report
    from ckptbench.commands.restore import lead

    request = parse_request(raw, restore_options(), "restore")
    return measure_and_report(["restore", location], request, partial(lead.restore, location))


COMMAND = Command(
    "restore",
    restore,
    restore_options(),
    Argument("LOCATION", "A case's folder or URL, as `run --keep-data` prints it."),
    examples=("s3://bucket/ckptbench-RUN/CASE --from-step 3",),
)
