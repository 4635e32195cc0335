"""Rows as CSV that a spreadsheet opens without running any of it."""

import csv
import io
from collections.abc import Iterable

from ckptbench.report.rows import Cell, Row

_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(rows: Iterable[Row]) -> str:
    rows = list(rows)
    columns = list(dict.fromkeys(column for row in rows for column in row)) or ["run_id", "case"]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _cell(value: Cell) -> Cell:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and (
        value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    ):
        return f"'{value}"
    return value
