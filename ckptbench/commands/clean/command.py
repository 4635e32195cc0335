"""`ckptbench clean`."""

from ckptbench.cli import console
from ckptbench.cli.command import Argument, Command, Raw
from ckptbench.options.option import Option
from ckptbench.options.values import FLAG
from ckptbench.planning.request import REACH, parse_request, pick_options
from ckptbench.planning.targets import locate
from ckptbench.report.document import Line, Table
from ckptbench.report.formats.jsonfile import to_json
from ckptbench.units import counted, format_size

_OPTIONS = {
    "yes": Option(FLAG, "Delete the runs. Without this option, they are only listed.", short="-y"),
    "all": Option(FLAG, "Include runs that were kept by --keep-data or as evidence."),
} | pick_options(*REACH, "json", "verbose")


def clean(place: str, raw: Raw) -> int:
    """Remove the data that killed runs left behind. It touches no live run or other file."""
    from ckptbench.commands.clean import sweep

    request = parse_request(raw, _OPTIONS)
    target = locate(place, request)
    delete, kept_too = (bool(request.settings.get(name)) for name in ("yes", "all"))
    runs = sweep.clean(target, console.note, kept_too=kept_too, delete=delete)
    if request.invocation.json:
        console.write(to_json({"runs": runs}))
    elif not runs:
        console.show([Line(f"No runs in {target.shown}.")])
    else:
        verb = "removed" if delete else "to remove"
        rows = [
            (
                run.location.rpartition("/")[2],
                run.state,
                verb if run.removable else "spared",
                f"{run.files:,}",
                format_size(run.size_bytes),
            )
            for run in runs
        ]
        console.show([Table(("run", "state", "action", "files", "size"), rows, left=3)])
    if not delete and (count := sum(run.removable for run in runs)):
        console.note(f"nothing was deleted; --yes removes {counted(count, 'run')}")
    if not kept_too and any(run.state == "kept" for run in runs):
        console.note("--all includes the runs that were kept")
    return 0


COMMAND = Command(
    "clean",
    clean,
    _OPTIONS,
    Argument("TARGET", "A folder or URL that was used as a target, or the folder of one run."),
    examples=("/mnt/nfs", "s3://bucket/prefix --all --yes"),
)
