"""Blocks for a terminal."""

from collections.abc import Iterable, Iterator
from typing import Literal

from rich import box
from rich.cells import cell_len
from rich.table import Table as RichTable
from rich.text import Text

from ckptbench.report.document import Block, Heading, Line, ShellLine, Table, printable

_RULE = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
_STYLES = {"": "", "quiet": "dim", "good": "green", "bad": "red", "wary": "yellow"}


def to_terminal(blocks: Iterable[Block], width: int = 80) -> Iterator[Text | RichTable]:
    """Render blocks, with a blank line before each heading and around each table."""
    previous = None
    for block in blocks:
        if previous and (isinstance(block, Heading | Table) or isinstance(previous, Table)):
            yield Text()
        yield _table(block, width) if isinstance(block, Table) else _text(block)
        previous = block


def _text(block: str | Line | Heading | ShellLine) -> Text:
    text, tone = (block, "") if isinstance(block, str) else block
    weight = "bold " if isinstance(block, Heading) else ""
    style = (weight + _STYLES[tone]).strip()
    return Text(printable(text), style, no_wrap=isinstance(block, ShellLine))


def _table(block: Table, width: int) -> RichTable:
    """Words wrap to fit. If that is not enough, the table is too wide and breaks no word."""
    table = RichTable(box=_RULE, show_edge=False, pad_edge=False, collapse_padding=True)
    columns = [
        [_text(cell).plain for cell in each]
        for each in zip(block.headers, *block.rows, strict=True)
    ]
    widths = [max(map(cell_len, column)) for column in columns]
    spare = width - sum(widths) - 2 * (len(widths) - 1)
    for index in sorted(range(block.left), key=lambda index: -widths[index]):
        longest = max(
            (cell_len(word) for cell in columns[index] for word in cell.split()), default=0
        )
        narrowed = max(min(widths[index] + spare, widths[index]), longest)
        spare, widths[index] = spare + widths[index] - narrowed, narrowed
    for index, header in enumerate(block.headers):
        justify: Literal["left", "right"] = "left" if index < block.left else "right"
        table.add_column(_text(header), justify=justify, width=widths[index])
    for row in block.rows:
        table.add_row(*map(_text, row))
    return table
