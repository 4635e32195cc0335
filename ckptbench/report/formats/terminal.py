"""Blocks for a terminal."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from rich import box
from rich.table import Table as RichTable
from rich.text import Text

from ckptbench.report.document import Block, Heading, Line, Table, printable

_RULE = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
_STYLES = {"": "", "quiet": "dim", "good": "green", "bad": "red", "wary": "yellow"}


def to_terminal(blocks: Iterable[Block], width: int = 80) -> Iterator[Text | RichTable]:
    """Render blocks, with a blank line before each heading and around each table."""
    previous = None
    for block in blocks:
        if previous and (not isinstance(block, Line) or isinstance(previous, Table)):
            yield Text()
        yield _table(_fitted(block, width)) if isinstance(block, Table) else _text(block)
        previous = block


def _text(block: str | Line | Heading) -> Text:
    text, tone = (block, "") if isinstance(block, str) else block
    weight = "bold " if isinstance(block, Heading) else ""
    return Text(printable(text), (weight + _STYLES[tone]).strip())


def _fitted(block: Table, width: int) -> Table:
    """Narrow a table that is too wide, by moving the words that start every id to its head."""
    rows = [[_text(cell).plain for cell in row] for row in (block.headers, *block.rows)]
    needed = sum(max(map(len, column)) + 2 for column in zip(*rows, strict=True)) - 2
    words = zip(*(row[0].split("-")[:-1] for row in rows[1:]), strict=False)
    shared = "-".join(each[0] for each in takewhile(lambda each: len(set(each)) == 1, words))
    if needed <= width or len(rows) < 3 or not shared:
        return block
    short = [(_text(name).plain.removeprefix(f"{shared}-"), *rest) for name, *rest in block.rows]
    return Table((f"{shared}-", *block.headers[1:]), short, block.left)


def _table(block: Table) -> RichTable:
    table = RichTable(box=_RULE, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(block.headers):
        if index < block.left:
            table.add_column(_text(header), overflow="fold")
        else:
            table.add_column(_text(header), justify="right", no_wrap=True)
    for row in block.rows:
        table.add_row(*map(_text, row))
    return table
