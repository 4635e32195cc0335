"""Blocks for a terminal."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from rich import box
from rich.table import Table
from rich.text import Text

from ckptbench.report.document import Block, Grid, Heading, Line, printable

_RULE = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
_STYLES = {"": "", "quiet": "dim", "good": "green", "bad": "red", "wary": "yellow"}


def to_terminal(blocks: Iterable[Block], width: int = 80) -> Iterator[Text | Table]:
    """A blank line goes before each heading, and around each table."""
    previous = None
    for block in blocks:
        if previous and (not isinstance(block, Line) or isinstance(previous, Grid)):
            yield Text()
        yield _table(_fitted(block, width)) if isinstance(block, Grid) else _text(block)
        previous = block


def _text(block: str | Line | Heading) -> Text:
    text, tone = (block, "") if isinstance(block, str) else block
    weight = "bold " if isinstance(block, Heading) else ""
    return Text(printable(text), (weight + _STYLES[tone]).strip())


def _fitted(grid: Grid, width: int) -> Grid:
    """Where a table is too wide, the words that start every case's id give way."""
    rows = [[_text(cell).plain for cell in row] for row in (grid.headers, *grid.rows)]
    needed = sum(max(map(len, column)) + 2 for column in zip(*rows, strict=True)) - 2
    words = zip(*(row[0].split("-")[:-1] for row in rows[1:]), strict=False)
    shared = "-".join(each[0] for each in takewhile(lambda each: len(set(each)) == 1, words))
    if needed <= width or len(rows) < 3 or not shared:
        return grid
    short = [(_text(name).plain.removeprefix(f"{shared}-"), *rest) for name, *rest in grid.rows]
    return Grid((f"{shared}-", *grid.headers[1:]), short, grid.left)


def _table(grid: Grid) -> Table:
    table = Table(box=_RULE, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(grid.headers):
        if index < grid.left:
            table.add_column(_text(header), overflow="fold")
        else:
            table.add_column(_text(header), justify="right", no_wrap=True)
    for row in grid.rows:
        table.add_row(*map(_text, row))
    return table
