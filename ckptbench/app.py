"""The `ckptbench` command."""

import os
import sys
import threading
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from ckptbench.cli import console
from ckptbench.cli.helptext import PlainGroup
from ckptbench.errors import UsageError
from ckptbench.version import __version__

PURPOSES = {
    "Benchmark storage": ("run", "diagnose", "restore", "plan", "workloads", "clean"),
    "Measure and test your training job": ("record", "drill", "verify"),
    "Use saved results": ("report", "compare", "gate", "advise"),
}
COMMANDS = {
    name: f"ckptbench.commands.{name}" + ("" if name == "workloads" else ".command")
    for names in PURPOSES.values()
    for name in names
}
"""The module of each. Only the command that is called is imported, which saves start-up time."""


def app_of(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        name="ckptbench",
        cls=PlainGroup,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in names:
        purpose = next(purpose for purpose, own in PURPOSES.items() if name in own)
        import_module(COMMANDS[name]).COMMAND.add_to(app, purpose)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        console.write(f"ckptbench {__version__}\n")
        raise typer.Exit(console.checked(0))


_VERSION = typer.Option(
    "--version", help="Show the version.", callback=_print_version, is_eager=True
)


def _root(version: Annotated[bool, _VERSION] = False) -> None:
    """Benchmark checkpoint storage, measure your PyTorch job, and test that it recovers.

    Start with `ckptbench run`, which measures the disk of the current folder.
    """


def main() -> None:
    console.replace_closed_streams()
    try:
        app_of(COMMANDS.keys() & sys.argv[1:2] or COMMANDS)(prog_name="ckptbench")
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
