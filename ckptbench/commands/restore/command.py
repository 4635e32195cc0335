"""`ckptbench restore`."""

from functools import partial

from ckptbench.cli.command import Argument, Command, Raw
from ckptbench.planning.request import parse_request, restore_options


def restore(location: str, raw: Raw) -> int:
    """Measure how fast many ranks load your model or checkpoint. It only reads.

    If `run --keep-data` wrote the checkpoint, it also verifies every byte.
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
    Argument(
        "LOCATION",
        "The folder or URL of your model or checkpoint, or one that `run --keep-data` printed.",
    ),
    most_needed=(
        *("ranks", "tp", "safetensors_load", "from_step", "all_steps", "endpoint_url"),
        *("output", "json"),
    ),
    examples=("/models/llama --ranks 8", "s3://bucket/ckptbench-RUN/CASE --from-step 3"),
)
