"""`ckptbench restore`."""

from functools import partial

from ckptbench.cli.command import Argument, Command, Raw
from ckptbench.planning.request import parse_request, restore_options


def restore(location: str, raw: Raw) -> int:
    """Time the load of your model or checkpoint on many ranks. Never writes there.

    Of a checkpoint that `run --keep-data` left, it verifies every byte.
    """
    from ckptbench.commands.measuring import measure_and_report
    from ckptbench.commands.restore import coordinator

    request = parse_request(raw, restore_options(), "restore")
    measure = partial(coordinator.restore, location)
    return measure_and_report(["restore", location], request, measure, only_read=location)


COMMAND = Command(
    "restore",
    restore,
    restore_options(),
    Argument("LOCATION", "A folder or URL: yours, or a case's as `run --keep-data` prints it."),
    examples=("/models/llama --ranks 8", "s3://bucket/ckptbench-RUN/CASE --from-step 3"),
)
