"""Print. Results go to standard output; progress, warnings and errors go to standard error."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ckptbench.redaction import redact
from ckptbench.report.document import Block, printable
from ckptbench.report.formats.terminal import to_terminal

# A log has no edge to wrap at, and wrapped names cannot be searched for.
_LOG_WIDTH = 200


def show(blocks: Iterable[Block]) -> None:
    _print(to_terminal(blocks, _console(sys.stdout).width), sys.stdout)


def _console(stream: TextIO) -> Console:
    width = None if stream.isatty() or "COLUMNS" in os.environ else _LOG_WIDTH
    return Console(file=stream, width=width, markup=False, highlight=False, emoji=False)


def _print(parts: Iterable[Text | Table], stream: TextIO, *, wrap: bool = True) -> None:
    console = _console(stream)
    wrap = wrap and console.width != _LOG_WIDTH
    with console.capture() as captured:
        for part in parts:
            console.print(part, soft_wrap=isinstance(part, Text) and not wrap)
    write("".join(f"{row.rstrip()}\n" for row in captured.get().splitlines()), stream)


def write(text: str, stream: TextIO | None = None) -> None:
    """A closed pipe or terminal must not stop a run, nor change its exit code."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def tell(label: str, message: str, style: str = "", *, wrap: bool = False) -> None:
    """Print to standard error. A line stays whole unless it may `wrap`, so it can be copied."""
    text = Text.assemble((f"{label}: " if label else "", style), printable(redact(message)))
    _print([text], sys.stderr, wrap=wrap)


def note(message: str) -> None:
    tell("note", message, "cyan")


def warn(code: str, message: str) -> None:
    tell(f"warning ({code})", message, "yellow", wrap=True)


def error(message: str) -> None:
    tell("error", message, "bold red")
