"""`ckptbench diagnose`."""

from ckptbench.cli.command import Command, Raw
from ckptbench.planning.request import diagnose_options, parse_request


def diagnose(raw: Raw) -> int:
    """Find what limits saves and loads, and the settings that are faster.

    It takes the options of `run`, with one value for each and one target, and chooses its own
    experiments. The best settings go to a config file for `run`.
    """
    from ckptbench.commands.diagnose import coordinator
    from ckptbench.commands.measuring import measure_and_report

    request = parse_request(raw, diagnose_options(), "diagnose")
    return measure_and_report(["diagnose"], request, coordinator.diagnose)


COMMAND = Command(
    "diagnose",
    diagnose,
    diagnose_options(),
    most_needed=(
        *("target", "endpoint_url", "workload", "ranks", "engine", "strategy", "time_limit_s"),
        *("output", "json", "config"),
    ),
    examples=(
        "--workload job.json --target /mnt/nfs",
        "--target s3://bucket/prefix --workload gb -o tuned.toml",
        "--target /mnt/nfs --engine dcp --strategy async --time-limit 10min -o why.html",
    ),
)
