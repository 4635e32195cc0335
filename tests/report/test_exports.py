import csv
import io
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from prometheus_client.parser import text_string_to_metric_families

from ckptbench.commands.gate.judge import judge
from ckptbench.commands.gate.junit import to_junit
from ckptbench.commands.gate.rules import Rules
from ckptbench.commands.report.formats import RESULT_FORMATS
from ckptbench.errors import UsageError
from ckptbench.report.exports import format_named, plan_exports
from tests.support.results import failed, make_case, make_result, timed

AWKWARD = [
    "=1+1",
    "<script>alert(1)</script>",
    "a|b *c* [d](http://e) `f` _g_ &amp;",
    'x"\\y',
    "- # 1.",
]


def render(name, *results):
    return format_named(name, RESULT_FORMATS).render(results)


def table(name, *results):
    return list(csv.DictReader(io.StringIO(render(name, *results))))


def test_csv_has_a_row_for_each_sample_case_or_rank():
    assert [len(table(name, timed())) for name in ("csv", "csv-cases", "csv-ranks")] == [6, 1, 12]
    good, bad = table("csv-cases", timed(2.0), failed(timed()))
    assert (good["save_mb_s"], bad["save_mb_s"]) == ("500.0", "")


@pytest.mark.parametrize("text", AWKWARD)
def test_users_text_stays_text(text):
    result = make_result(make_case(id=text), make_case(), labels={text: text})
    for name in ("csv", "csv-cases", "csv-ranks"):
        cell = table(name, result)[0][f"label_{text}"]
        assert cell == (f"'{text}" if text[0] in "=-" else text)

    tokens = MarkdownIt("commonmark").enable("table").parse(render("md", result))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert [child.content for child in inline].count(text) == 2

    sample = next(text_string_to_metric_families(render("prom", result))).samples[0]
    assert list(sample.labels.values()).count(text) == 2

    outcome = judge([result], Rules(), [[timed(id=text)]])
    assert ElementTree.fromstring(to_junit(outcome)).find(".//testcase").get("classname") == text


def test_junit_is_well_formed_whatever_an_error_holds():
    outcome = judge([failed(timed(), "\x00\x1b[31m\ud800]]>")], Rules(), [[timed()]])
    root = ElementTree.fromstring(to_junit(outcome).encode())
    assert root.get("failures") == "1" and "]]>" in root.find(".//failure").text


def test_prometheus_has_each_series_once_and_no_figure_of_a_failure():
    text = render("prom", timed(1.0), timed(4.0), failed(timed(id="bad")))
    values = {f.name: [s.value for s in f.samples] for f in text_string_to_metric_families(text)}
    assert values["ckptbench_save_bytes_per_second"] == [250e6]
    assert values["ckptbench_success"] == [1, 0]


def test_github_benchmark_entries_are_times():
    entries = json.loads(render("github-benchmark", timed(2.0)))
    assert [(e["name"], e["unit"], e["value"]) for e in entries][1] == ("case save_s", "s", 2.0)


def test_ray_metrics_are_means_over_ranks_and_join_the_files_own(tmp_path):
    path = tmp_path / "out.json"
    path.write_text('{"other": 1}')
    plan_exports([f"ray={path}"], RESULT_FORMATS)[0].write([timed(2.0, 1.0, target="nfs")])
    assert json.loads(path.read_text()) == pytest.approx(
        {
            "other": 1,
            "nfs/checkpoint_size_mb": 500,
            "nfs/save_to_disk_avg_s": 0,
            "nfs/save_to_disk_speed_mbps": None,
            "nfs/report_avg_s": 1.5,
            "nfs/report_speed_mbps": 500 / 1.5,
            "nfs/load_avg_s": 0.75,
            "nfs/load_speed_mbps": 500 / 0.75,
        }
    )
    path.write_text('{"other": ')
    with pytest.raises(UsageError, match="cut off"):
        plan_exports([f"ray={path}"], RESULT_FORMATS)


@pytest.mark.parametrize(
    ("typed", "name"),
    [("a.CSV", "csv"), ("a.trace.json", "trace"), ("lr=3.json", "json"), ("Markdown=a.txt", "md")],
)
def test_a_format_follows_from_the_name(typed, name):
    assert plan_exports([typed], RESULT_FORMATS)[0].format.name == name


@pytest.mark.parametrize(
    "line",
    Path(__file__).with_name("headers-1.0.txt").read_text().splitlines(),
    ids=lambda line: line.split()[0],
)
def test_the_columns_of_release_1_0_keep_their_names(line):
    name, header = line.split()
    result = make_result(labels={"rack": "7"})
    first_line = format_named(name, RESULT_FORMATS).render([result]).splitlines()[0]
    assert set(header.split(",")) <= set(first_line.split(","))
