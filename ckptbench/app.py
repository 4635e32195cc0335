"""The `ckptbench` command."""

import os
import sys
import threading
from typing import Annotated

import typer

from ckptbench.cli import console
from ckptbench.cli.helptext import PlainGroup
from ckptbench.commands import workloads
from ckptbench.commands.advise import command as advise
from ckptbench.commands.clean import command as clean
from ckptbench.commands.compare import command as compare
from ckptbench.commands.diagnose import command as diagnose
from ckptbench.commands.drill import command as drill
from ckptbench.commands.gate import command as gate
from ckptbench.commands.plan import command as plan
from ckptbench.commands.record import command as record
from ckptbench.commands.report import command as report
from ckptbench.commands.restore import command as restore
from ckptbench.commands.run import command as run
from ckptbench.errors import UsageError
from ckptbench.version import __version__

app = typer.Typer(
    name="ckptbench",
    cls=PlainGroup,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (
    run,
    record,
    plan,
    diagnose,
    restore,
    drill,
    report,
    compare,
    gate,
    advise,
    workloads,
    clean,
):
    module.COMMAND.add_to(app)


def _print_version(wanted: bool) -> None:
    if wanted:
        console.write(f"ckptbench {__version__}\n")
        raise typer.Exit(console.checked(0))


_VERSION = typer.Option(
    "--version", help="Show the version.", callback=_print_version, is_eager=True
)


@app.callback()
def _root(version: Annotated[bool, _VERSION] = False) -> None:
    """Benchmark checkpoint storage for PyTorch training. Start with `ckptbench run`."""


def main() -> None:
    console.replace_closed_streams()
    try:
        app(prog_name="ckptbench")
    except OSError as error:  # Only `--help` writes by itself.
        console.error(f"cannot write to standard output: {error.strerror}")
        os._exit(UsageError.exit_code)
    except SystemExit as done:
        # Python would wait for ever for a thread that is stuck on a dead mount.
        threading.Thread(target=_exit_soon, args=(done.code,), daemon=True).start()
        raise


def _exit_soon(code: object) -> None:
    threading.Event().wait(1.5)
    sys.stderr.flush()
    os._exit(code if isinstance(code, int) else 0)
