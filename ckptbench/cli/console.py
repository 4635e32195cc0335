"""Print. Results go to standard output; progress, warnings and errors go to standard error."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from rich.console import Console, RenderableType
from rich.text import Text

from ckptbench.redaction import redact
from ckptbench.report.tables import line

# A log has no edge to wrap at, and wrapped names cannot be searched for.
_LOG_WIDTH = 200


def show(blocks: Iterable[RenderableType], stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    width = None if stream.isatty() or "COLUMNS" in os.environ else _LOG_WIDTH
    console = Console(file=stream, width=width, markup=False, highlight=False, emoji=False)
    with console.capture() as captured:
        for block in blocks:
            console.print(block, soft_wrap=isinstance(block, Text))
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


def tell(label: str, message: str, style: str = "") -> None:
    prefix = line(f"{label}: ", style) if label else line("")
    show([prefix + line(redact(message))], sys.stderr)


def note(message: str) -> None:
    tell("note", message, "cyan")


def warn(code: str, message: str) -> None:
    tell(f"warning ({code})", message, "yellow")


def error(message: str) -> None:
    tell("error", message, "bold red")
