"""`ckptbench drill`."""

from ckptbench.cli.command import Command, Raw
from ckptbench.planning.request import drill_options, parse_request


def drill(raw: Raw) -> int:
    """Crash a training loop, restart it from storage, and measure the recovery.

    It takes the options of `run`, with one value for each and one target.
    """
    from ckptbench.commands.drill import lead
    from ckptbench.commands.measuring import measure_and_report

    return measure_and_report(["drill"], parse_request(raw, drill_options(), "drill"), lead.drill)


COMMAND = Command(
    "drill",
    drill,
    drill_options(),
    examples=(
        "--steps 20 --save-every 10 --crash-at 16",
        "--target s3://bucket/prefix --strategy async --crash-at 10 --when mid-save",
    ),
)
