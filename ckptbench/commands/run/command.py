"""`ckptbench run`."""

from ckptbench.cli.command import Command, Raw
from ckptbench.planning.request import MOST_NEEDED, parse_request, run_options


def run(raw: Raw) -> int:
    """Measure how fast storage saves and loads checkpoints.

    Give an option a comma-separated list to measure each of its values.
    """
    from ckptbench.commands.measuring import measure_and_report
    from ckptbench.commands.run import coordinator

    return measure_and_report(["run"], parse_request(raw, run_options()), coordinator.run)


COMMAND = Command(
    "run",
    run,
    run_options(),
    most_needed=MOST_NEEDED,
    examples=(
        "--target /mnt/nfs --workload gb --ranks 8",
        "--target s3://bucket/prefix --strategy async -o result.csv",
        "--backend s3 --ranks 2,4",
    ),
)
