import json

import pytest

import ckptbench
from ckptbench.commands.report.formats import formats_of
from ckptbench.report.formats.jsonfile import to_json
from tests.support.command import ROOT
from tests.support.results import timed

GOOD = to_json(timed())
PLACES = ("results/reference", "tests/released/*/history", "tests/released/*/diagnosis")
REFERENCE = [path for place in PLACES for path in ROOT.glob(f"{place}/*.json")]
SMALLEST = {
    "schema_version": 1,
    "run_id": "a",
    "started_at": "2026-01-31T12:00:00Z",
    "cases": [
        {
            "id": "b",
            "config": {"backend": "s3", "from_a_later_release": 1},
            "payload_bytes": 1_000_000,
            "saves": [{"step": 1, "stall_s": 0.1, "save_s": 2}],
            "loads": [{"step": 1, "load_s": 0, "verified": True}],
            "summary": {"save_s": {"median": 99}},
        }
    ],
}


def opened(tmp_path, data):
    (tmp_path / "r.json").write_bytes(data)
    return ckptbench.load_results(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (GOOD[: len(GOOD) // 2], "cut off"),
        ("run_id,case\n", "not valid JSON"),
        ("[]", "no ckptbench result"),
        (GOOD.replace('"schema_version": 1', '"schema_version": 2'), "version 2.*upgrade"),
        (GOOD.replace('"save_s": 1.0', '"save_s": NaN'), r"saves\[0\].save_s"),
        (GOOD.replace('"save_s": 1.0', '"save_s": -1'), r"saves\[0\].save_s"),
        (GOOD.replace("2026-01-31", "yesterday"), "yesterday"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, cause):
    with pytest.raises(ckptbench.UsageError, match=rf"r\.json.*{cause}"):
        opened(tmp_path, text.encode())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_another_editor_reads_the_same(tmp_path, encoding):
    clean = opened(tmp_path, GOOD.encode())
    assert opened(tmp_path, GOOD.replace("\n", "\r\n").encode(encoding)) == clean


def test_the_smallest_result_exports_in_every_format_and_its_summary_is_not_trusted(tmp_path):
    results = opened(tmp_path, json.dumps(SMALLEST).encode())
    assert results[0].cases[0].summary.save_s.median == 2
    assert all(each.render(results) for each in formats_of("run"))


def test_reference_and_released_results_open_whole():
    def assert_within(stored, read):
        if isinstance(stored, dict):
            for key, value in stored.items():
                assert_within(value, read[key])
        elif isinstance(stored, list):
            for pair in zip(stored, read, strict=True):
                assert_within(*pair)
        else:
            assert read == (pytest.approx(stored) if isinstance(stored, float) else stored)

    assert REFERENCE
    for path in REFERENCE:
        [result] = ckptbench.load_results(path)
        assert_within(json.loads(path.read_text()), json.loads(to_json(result)))
