"""Blocks as GitHub's and GitLab's Markdown."""

import re
from collections.abc import Iterable

from ckptbench.report.document import Block, Heading, Line, ShellLine, Table, printable

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# An underscore inside a word starts nothing, and metrics' names are full of them.
_SPECIAL = re.compile(r"[&<>\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|^[-+](?=[ -])")


def to_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(map(_block, blocks)) + "\n"


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"### {_escaped(block.text)}"
    if isinstance(block, ShellLine):
        return f"    {' '.join(printable(block.text).splitlines())}"
    return _table(block) if isinstance(block, Table) else _inline(block)


def _table(table: Table) -> str:
    rule = [":--" if index < table.left else "--:" for index in range(len(table.headers))]
    rows = [map(_inline, table.headers), rule, *(map(_inline, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _inline(cell: str | Line) -> str:
    if isinstance(cell, str):
        return _escaped(cell)
    return f"**{_escaped(cell.text)}**" if cell.tone == "bad" else _escaped(cell.text)


def _escaped(text: str) -> str:
    flat = " ".join(printable(text).split())
    return _SPECIAL.sub(lambda match: _ENTITIES.get(match[0], f"\\{match[0]}"), flat)
