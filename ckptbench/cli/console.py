"""Print. Results go to standard output; progress, warnings and errors go to standard error."""

import errno
import io
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ckptbench.errors import UsageError
from ckptbench.redaction import redact
from ckptbench.report.document import Block, printable
from ckptbench.report.formats.terminal import to_terminal

# A log has no edge to wrap at, and wrapped names cannot be searched for.
_LOG_WIDTH, _NO_EDGE = 200, 100_000

_losses: list[str] = []


def show(blocks: Iterable[Block], stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    _print(to_terminal(blocks, _console(stream).width), stream)


def _console(stream: TextIO) -> Console:
    width = None if stream.isatty() or "COLUMNS" in os.environ else _LOG_WIDTH
    return Console(file=stream, width=width, markup=False, highlight=False, emoji=False)


def _print(parts: Iterable[Text | Table], stream: TextIO, *, wrap: bool = True) -> None:
    """Lines are wrapped here, between words. rich would cut a long word, or a wide table."""
    console = _console(stream)
    width, console.width = console.width if wrap and console.width != _LOG_WIDTH else 0, _NO_EDGE
    with console.capture() as captured:
        for part in parts:
            if isinstance(part, Text) and width and not part.no_wrap:
                _break_lines(part, width)
            console.print(part, soft_wrap=isinstance(part, Text))
    write("".join(f"{row.rstrip()}\n" for row in captured.get().splitlines()), stream)


def _break_lines(text: Text, width: int) -> None:
    """Turn some spaces into line ends, which keeps the text's styles in their places."""
    letters, start, space = list(text.plain), 0, None
    for index, letter in enumerate(letters):
        if letter == "\n":
            start, space = index + 1, None
        elif letter == " ":
            space = index
        if index - start >= width and space is not None:
            letters[space], start, space = "\n", space + 1, None
    text.plain = "".join(letters)


def write(text: str, stream: TextIO | None = None) -> None:
    """Write, and let no failure stop a run. `checked` tells of output that was lost."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as failure:
        # A reader such as `head` has all that it wants, and nobody reads a closed terminal.
        if stream is sys.stdout and failure.errno not in (errno.EPIPE, errno.EIO):
            _losses.append(
                "it is closed" if failure.errno == errno.EBADF else str(failure.strerror)
            )
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def checked(exit_code: int) -> int:
    """Turn a success into a failure if standard output did not take what was written to it."""
    if not _losses:
        return exit_code
    error(f"cannot write to standard output: {_losses[0]}")
    return exit_code or UsageError.exit_code


def replace_closed_streams() -> None:
    """Fill descriptors 0 to 2, or a file or socket would get one. Writes to them go on failing."""
    while (fd := os.open(os.devnull, os.O_RDONLY)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    # Under PYTHONUNBUFFERED, the rest of a short write, as gVisor makes them, would be dropped.
    if not sys.stdout or isinstance(getattr(sys.stdout, "buffer", None), io.RawIOBase):
        encoding = sys.stdout.encoding if sys.stdout else None
        sys.stdout = open(1, "w", buffering=1, encoding=encoding, closefd=False)  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115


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
