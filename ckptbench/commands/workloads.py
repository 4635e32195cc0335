"""`ckptbench workloads`."""

from msgspec import Struct

from ckptbench.cli import console
from ckptbench.cli.command import Command, Raw
from ckptbench.planning.request import parse_request, pick_options
from ckptbench.report.document import Table
from ckptbench.report.formats.jsonfile import to_json
from ckptbench.units import format_size
from ckptbench.workloads.catalog import load_workload, preset_files
from ckptbench.workloads.kinds import Workload
from ckptbench.workloads.shape import Shape

_OPTIONS = pick_options("json", "verbose")


class Listed(Struct):
    name: str
    description: str
    parameters: int | None
    ranks: int
    """The files and the size are for this many."""
    files: int
    size_bytes: int


def workloads(raw: Raw) -> int:
    """List the preset workloads."""
    request = parse_request(raw, _OPTIONS)
    presets = [load_workload(name) for name in preset_files()]
    listed = [_listed(preset) for preset in presets]
    listed.sort(key=lambda each: each.size_bytes if each.parameters else 0)  # Models come last.
    if request.invocation.json:
        console.write(to_json({"workloads": listed}))
        return 0
    rows = [
        (
            each.name,
            each.description,
            f"{each.parameters:,}" if each.parameters else "",
            format_size(each.size_bytes) + ("" if each.parameters else " a rank"),
        )
        for each in listed
    ]
    console.show([Table(("name", "", "parameters", "checkpoint"), rows, left=2)])
    return 0


def _listed(preset: Workload) -> Listed:
    work = preset.resolve(Shape(ranks=preset.default_ranks(Shape(ranks=1))))
    return Listed(
        preset.name,
        preset.description,
        work.parameters(),
        work.ranks,
        work.file_count(),
        work.payload_bytes(),
    )


COMMAND = Command("workloads", workloads, _OPTIONS, examples=("--json",))
