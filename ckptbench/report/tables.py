"""The one style of terminal table. Its cells are text, never markup."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from ckptbench.units import format_duration, format_rate

NONE = "-"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_RULE = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def printable(text: str) -> str:
    """With the characters that would steer a terminal spelt out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], left: int = 1) -> Table:
    """The first `left` columns hold words, and may wrap. The others hold figures."""
    grid = Table(box=_RULE, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        if index < left:
            grid.add_column(line(header), overflow="fold")
        else:
            grid.add_column(line(header), justify="right", no_wrap=True)
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else line(cell) for cell in row))
    return grid


def duration(seconds: float | None) -> str:
    return NONE if seconds is None else format_duration(seconds)


def rate(mb_s: float | None) -> str:
    return NONE if mb_s is None else format_rate(mb_s)
