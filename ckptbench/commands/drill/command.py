"""`ckptbench drill`."""

import shlex
from functools import partial

from ckptbench.analysis.schema import Result
from ckptbench.cli import console
from ckptbench.cli.command import Argument, Command, Raw
from ckptbench.errors import UsageError
from ckptbench.options.option import option_name
from ckptbench.planning.request import JOB_DRILL_OPTIONS, Request, drill_options, parse_request
from ckptbench.redaction import redact


def drill(command: list[str], raw: Raw) -> int:
    """Crash your training job, start it again, and see whether it comes back.

    With no command, it crashes a built-in training loop, which takes the options of `run`.
    """
    from ckptbench.commands.drill import coordinator
    from ckptbench.commands.measuring import measure_and_report

    request = parse_request(raw, drill_options(), "drill")
    if command:
        return _drill_a_job(command, request)
    for field in request.settings.keys() & {"allow", *JOB_DRILL_OPTIONS}:
        raise UsageError(f"--{option_name(field)} is for your own job; give its command after --")
    return measure_and_report(["drill"], request, coordinator.drill)


def _drill_a_job(words: list[str], request: Request) -> int:
    from ckptbench.commands.drill.job import coordinator, faults
    from ckptbench.commands.drill.job.hosts import cluster
    from ckptbench.commands.measuring import coordinate_and_report, require_linux
    from ckptbench.launch.allocation import find_membership
    from ckptbench.runner.launching import launcher_name

    require_linux()
    command, planned = faults.JobCommand.of(words, request), faults.planned_faults(request)
    faults.allowed_kinds(request)
    if launcher_name(request) == "ray":
        raise UsageError("a drill of a job starts no ranks itself; put your launcher after --")
    timeout_s = request.invocation.launch_timeout_s
    meeting = cluster.meeting_of(
        words, find_membership(launcher_name(request), timeout_s=timeout_s)
    )
    if meeting and not meeting.is_first:
        console.note("this host runs its part of each trial, and the first host reports")
        coordinator.share_access(request)
        return cluster.follow(meeting, command, timeout_s)
    with cluster.gathered(meeting, timeout_s, coordinator.patience_s(request)) as peers:
        measure = partial(coordinator.drill_job, command, planned, peers, request)
        show = partial(_show, words, request)
        exit_code, _ = coordinate_and_report("drill", request, measure, show=show)
        for peer in peers:
            peer.tell("finish", exit_code)
    return exit_code


def _show(words: list[str], request: Request, result: Result) -> None:
    """A command may hold secrets, so a result does not store it, and only this run can print it."""
    from ckptbench.commands.drill.job import page

    options = [word for place in request.invocation.target for word in ("--target", place)]
    for field in ("crash_at", "allow", "resume_command"):
        if value := request.settings.get(field):
            text = value if isinstance(value, str) else ",".join(map(str, value))
            options += (f"--{option_name(field)}", text)

    def command_for(point: str) -> str:
        chosen = ("--crash-point", point, "--", *words)
        return redact(shlex.join(("ckptbench", "drill", *options, *chosen)))

    console.show(block for case in result.cases for block in page.page(case, command_for))


COMMAND = Command(
    "drill",
    drill,
    drill_options(),
    Argument(
        "[-- COMMAND...]", "Your job, with {folder} where it saves.", many=True, optional=True
    ),
    most_needed=(
        *("target", "when", "fault", "crash_rank", "grace_s", "allow", "resume_command"),
        *("time_limit_s", "output", "json"),
    ),
    examples=(
        "--target /mnt/scratch -- python train.py --output {folder}",
        "--when every -- torchrun --nproc-per-node 2 train.py --output {folder}",
        "--steps 20 --save-every 10 --crash-at 16",
    ),
)
