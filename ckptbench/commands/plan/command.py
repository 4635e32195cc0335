"""`ckptbench plan`."""

from pathlib import Path

from ckptbench.cli import console
from ckptbench.cli.command import Command, Raw
from ckptbench.commands.plan.preview import CasePreview, preview
from ckptbench.planning.cases import Capacity
from ckptbench.planning.request import MOST_NEEDED, parse_request, run_options
from ckptbench.report.document import Block, Heading, Line
from ckptbench.report.formats.jsonfile import to_json
from ckptbench.units import counted, format_duration, format_size


def plan(raw: Raw) -> int:
    """Show the files, bytes, memory and space that `run` would need, without running it."""
    request = parse_request(raw, run_options())
    planned = preview(request, Capacity.likely())
    for notice in planned.notices:
        console.note(notice)
    for name in request.invocation.output:
        console.note(f"-o {Path(name).name} is left to `run`; --json prints the plan")
    if request.invocation.json:
        console.write(to_json(planned))
    else:
        console.show(block for case in planned.cases for block in _facts(case))
    return 0


def _facts(case: CasePreview) -> list[Block]:
    config, needs = case.config, case.needs
    memory = f"{format_size(needs.host_memory_bytes)} on the host"
    if needs.device_memory_bytes:
        memory += f", {format_size(needs.device_memory_bytes)} on the GPU"
    files = "files of the engine's choosing" if case.files is None else counted(case.files, "file")
    ranks = f"{config.ranks:,} on {config.device}"
    if config.world_size:
        share = "a subset of" if case.subset else "with the files of all"
        ranks += f", {share} {config.world_size:,}"
    checkpoints = counted(needs.checkpoints, "checkpoint")
    facts = {
        "target": "a temporary server" if config.sandbox else case.target,
        "checkpoint": f"{format_size(case.payload_bytes)} in {files}",
        "parameters": case.parameters and f"{case.parameters:,}",
        "ranks": ranks,
        "memory": f"{memory}, for each rank",
        "space": f"{format_size(needs.space_bytes)} at the peak, for {checkpoints}",
        "traffic": _traffic(case),
    }
    return [
        Heading(case.id),
        *(Line(f"  {name:<11} {value}") for name, value in facts.items() if value),
    ]


def _traffic(case: CasePreview) -> str:
    if not (traffic := case.traffic):
        span = format_duration((case.config.duration_s or 0) * case.rounds)
        return f"as much as the storage takes in {span}"
    text = f"{format_size(traffic.written_bytes)} written, {format_size(traffic.read_bytes)} read"
    if traffic.search_bytes:
        text += f", and up to {format_size(traffic.search_bytes)} of each to choose the concurrency"
    return text


COMMAND = Command(
    "plan",
    plan,
    run_options(),
    most_needed=MOST_NEEDED,
    examples=("--workload ray-release --ranks 8",),
)
