"""`ckptbench workloads`."""

from ckptbench.cli import console
from ckptbench.cli.command import Command, Raw
from ckptbench.planning.config import Config
from ckptbench.planning.request import parse_request, pick_options
from ckptbench.planning.workloads import load_workload, preset_files
from ckptbench.report.document import Grid
from ckptbench.report.formats.jsonfile import to_json
from ckptbench.units import format_size

_OPTIONS = pick_options("json", "verbose")


def workloads(raw: Raw) -> int:
    """List the preset workloads."""
    request = parse_request(raw, _OPTIONS)
    presets = [load_workload(name) for name in preset_files()]
    works = [(preset, preset.resolve(Config(ranks=1))) for preset in presets]
    if request.invocation.json:
        listed = [
            {
                "name": preset.name,
                "description": preset.description,
                "files_per_rank": work.file_count(),
                "size_per_rank_bytes": work.payload_bytes(),
            }
            for preset, work in works
        ]
        console.write(to_json({"workloads": listed}))
        return 0
    rows = [
        (preset.name, preset.description, f"{w.file_count():,}", format_size(w.payload_bytes()))
        for preset, w in works
    ]
    console.show([Grid(("name", "", "files a rank", "size a rank"), rows, left=2)])
    return 0


COMMAND = Command("workloads", workloads, _OPTIONS)
