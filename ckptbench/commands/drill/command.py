"""`ckptbench drill`."""

from functools import partial

from ckptbench.cli.command import Argument, Command, Raw
from ckptbench.errors import UsageError
from ckptbench.planning.request import Request, drill_options, parse_request


def drill(command: list[str], raw: Raw) -> int:
    """Crash your training job, start it again, and see whether it comes back.

    With no command it crashes a loop of its own, which takes the options of `run` for one case.
    """
    from ckptbench.commands.drill import coordinator
    from ckptbench.commands.measuring import measure_and_report

    request = parse_request(raw, drill_options(), "drill")
    if command:
        return _drill_a_job(command, request)
    return measure_and_report(["drill"], request, coordinator.drill)


def _drill_a_job(command: list[str], request: Request) -> int:
    from ckptbench.commands.drill.job.coordinator import drill_job
    from ckptbench.commands.drill.job.faults import ONE_HOST, check_command, planned_faults
    from ckptbench.commands.measuring import coordinate_and_report, require_linux
    from ckptbench.runner.launching import allocation_member, launcher_name

    require_linux()
    check_command(command)
    faults = planned_faults(request)
    if allocation_member(["drill"], request) or launcher_name(request) == "ray":
        raise UsageError(f"{ONE_HOST}. Start ckptbench once, and put the launcher after --")
    exit_code, _ = coordinate_and_report(
        "drill", request, partial(drill_job, command, faults, request)
    )
    return exit_code


COMMAND = Command(
    "drill",
    drill,
    drill_options(),
    Argument(
        "[-- COMMAND...]", "Your job, with {folder} where it saves.", many=True, optional=True
    ),
    examples=(
        "--target /mnt/scratch -- python train.py --output {folder}",
        "--steps 20 --save-every 10 --crash-at 16",
        "--target s3://bucket/prefix --strategy async --crash-at 10 --when mid-save",
    ),
)
