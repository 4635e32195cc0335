"""`report SPOOL` refuses a spool that no probe can have written."""

import json
import math
import shutil

import pytest

from ckptbench.commands.record.result import results_in
from ckptbench.commands.report.formats import formats_of
from ckptbench.errors import UsageError
from tests.support.command import ROOT


@pytest.fixture
def events(tmp_path):
    spool = shutil.copytree(ROOT / "tests/released/2.0/spool", tmp_path / "spool")
    [path] = spool.glob("*/*.jsonl")
    return path


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            '"born":',
            '"born":NaN,"was":',
            "is damaged: Expected `float` >= -1000000000.0 - at `$.born`",
        ),
        ('"wall_offset":', '"wall_offset":1e308,"was":', "wall_offset"),
        ('"world_size":null', '"world_size":2000000000', "world_size"),
        ('"born":', '"born":' + "[" * 100_000, "is nested too deeply"),
    ],
    ids=["NaN", "1e308", "world size", "nested"],
)
def test_an_absurd_line_is_refused_by_its_number(cli, events, old, new, cause):
    events.write_text(events.read_text().replace(old, new))
    [error] = cli("report", "spool", code=2).errors
    assert cause in error and "line " in error and events.name in error


def test_a_line_of_8_gib_is_refused_unread(cli, events):
    with events.open("ab") as file:
        file.truncate(8 * 2**30)
    assert "is longer than 64 MiB" in cli("report", "spool", code=2).errors[0]


def mutations(value, bad):
    """Yield the value with each of its parts replaced in turn."""
    yield bad
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: each} for each in mutations(item, bad))
    elif isinstance(value, list):
        for index, item in enumerate(value[:4]):
            yield from ([*value[:index], e, *value[index + 1 :]] for e in mutations(item, bad))


@pytest.mark.parametrize("bad", [math.nan, 1e308, -1, 0, 10**9, 2**50, 2**70, "x", None, [], {}])
def test_no_value_in_any_field_is_a_crash(events, bad):
    lines = events.read_text().splitlines()
    first_of_kind = {json.loads(line)["kind"]: n for n, line in reversed(list(enumerate(lines)))}
    refusals = 0
    for number in first_of_kind.values():
        for event in mutations(json.loads(lines[number]), bad):
            changed = [*lines[:number], json.dumps(event), *lines[number + 1 :], ""]
            events.write_text("\n".join(changed))
            try:
                results = results_in(events.parent)
            except UsageError:
                refusals += 1
                continue
            for each in formats_of("record"):
                if each.name in ("json", "md", "prom"):
                    each.render(results)
    assert refusals
