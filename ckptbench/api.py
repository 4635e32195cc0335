"""The Python API. Heavy modules load on first use."""

import logging
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from ckptbench.analysis.schema import Result
from ckptbench.errors import CkptbenchError, UsageError, unknown_name
from ckptbench.planning.request import REACH, parse_request, pick_options, run_options

if TYPE_CHECKING:
    import pandas

PathLike = str | os.PathLike[str]

_log = logging.getLogger("ckptbench")
_ONLY_IN_COMMANDS = ("json", "no_save", "details", "verbose")


class RunError(CkptbenchError):
    """A benchmark failed. `result` holds what it measured until then."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.error)
        self.result, self.exit_code = result, result.exit_code


def run(*, check: bool = True, **options: object) -> Result:
    """Measure, as `ckptbench run` does with the same options. A list sweeps one.

    It prints nothing, and writes only the files named in `output`. Bad input raises `UsageError`.
    A failure raises `RunError`, or with `check=False` is left in the result.
    """
    from ckptbench.commands.report.formats import formats_of, save_partial
    from ckptbench.commands.run import coordinator
    from ckptbench.launch.allocation import STARTED_AS
    from ckptbench.planning.secrets import Secrets
    from ckptbench.report.exports import plan_exports
    from ckptbench.runner.launching import open_launcher
    from ckptbench.runner.observer import Observer

    table = {name: o for name, o in run_options().items() if name not in _ONLY_IN_COMMANDS}
    request = parse_request(options, table)
    exports = plan_exports(request.invocation.output, formats_of("run"))

    class Saving(Observer):
        def notice(self, message: str) -> None:
            _log.info("%s", message)

        def result_so_far(self, result: Result) -> None:
            save_partial(exports, result)

    if request.invocation.launcher in STARTED_AS:
        raise UsageError("only the command joins a job of torchrun's, MPI's or Slurm's")
    with open_launcher(request, Secrets.of(request), _log.info) as launcher:
        result = coordinator.run(request, Saving(), launcher)
    for each in exports:
        each.write([result])
    if result.status == "interrupted":
        raise KeyboardInterrupt
    if check and result.exit_code:
        raise RunError(result)
    return result


def verify(place: PathLike, **options: object) -> Result:
    """Check checkpoints, as `ckptbench verify` does. Damage is left in the result, and not raised.

    The findings are in `result.cases[0].verification`. An unreadable place raises `RunError`.
    """
    from ckptbench.commands.verify import coordinator
    from ckptbench.commands.verify.options import OPTIONS
    from ckptbench.launch.local import LocalLauncher
    from ckptbench.runner.observer import Observer

    left_out = (*_ONLY_IN_COMMANDS, "output", "launcher", "launch_timeout_s")
    request = parse_request(options, {k: v for k, v in OPTIONS.items() if k not in left_out})
    result = coordinator.verify(os.fspath(place), request, Observer(), LocalLauncher())
    if result.status == "interrupted":
        raise KeyboardInterrupt
    if not result.cases:
        raise RunError(result)
    return result


def load_results(*places: PathLike | Iterable[PathLike], **reach: object) -> list[Result]:
    """Read files, folders or bucket prefixes. `endpoint_url` and `storage_option` reach those."""
    from ckptbench.commands.archive import read_results

    request = parse_request(reach, pick_options(*REACH))
    groups = ([each] if isinstance(each, str | os.PathLike) else each for each in places)
    return read_results(
        [os.fspath(place) for group in groups for place in group], request, _log.info
    )


def to_dataframe(
    results: PathLike | Result | Iterable[Result], by: Literal["sample", "case", "rank"] = "sample"
) -> "pandas.DataFrame":
    """Give the rows of a CSV export. Warm-ups are among the samples, marked in `warmup`."""
    import pandas

    from ckptbench.report import rows

    makers = {"sample": rows.sample_rows, "case": rows.case_rows, "rank": rows.rank_rows}
    if by not in makers:
        raise unknown_name("kind of row", by, makers)
    if isinstance(results, str | os.PathLike):
        results = load_results(results)
    return pandas.DataFrame(makers[by]([results] if isinstance(results, Result) else list(results)))
