import re
from contextlib import ExitStack
from xml.etree import ElementTree

import pytest

from ckptbench.analysis.schema import CaseWarning
from tests.support.command import ROOT
from tests.support.link import behind_link
from tests.support.results import failed, make_case, make_result, timed, write
from tests.support.servers import contents, flags, reach


def test_a_history_is_started_grown_guarded_and_reset(cli, target):
    def gate(result, *more, code=0):
        path = write(cli.folder / "new.json", result)
        return cli("gate", path, "--baseline", target.place, *reach(target), *more, code=code)

    assert "--init" in gate(timed(), "--record", code=2).stderr
    gate(timed(), "--init")
    second = timed(1.05)
    assert "a fixed threshold" in gate(second, "--record").stdout
    assert "already" in gate(second, "--record").stdout
    gate(timed(2.0), "--record", "--init", code=1)
    gate(failed(timed()), "--accept", "no", code=1)
    assert len(contents(target)) == 2

    gate(timed(2.0), "--accept", "a slower disk")
    assert gate(timed(2.1), "--json").json["checks"][0]["baseline_runs"] == 1
    assert "ranks was 2, now 4" in gate(timed(ranks=4), code=2).errors[0]
    gate(timed(id="renamed"), "--accept", "a new name")
    gate(timed(id="renamed"))
    assert len(contents(target)) == 4


def test_an_injected_run_is_judged_and_never_recorded(cli):
    result = timed()
    result.cases[0].warnings.append(CaseWarning(code="injected", message=""))
    write(cli.folder / "history/old.json", timed())
    done = cli("gate", write(cli.folder / "new.json", result), "--baseline", "history", "--record")
    assert "not recorded" in done.stdout and len(list(cli.folder.glob("history/*"))) == 1
    assert "injected" in cli("gate", "new.json", "--baseline", "none", "--init", code=2).errors[0]


def test_it_writes_junit_markdown_and_the_step_summary_without_loading_torch(cli):
    old, new = (write(cli.folder / f"{s}.json", timed(s, stall_s=0.1)) for s in (1.0, 2.0))
    summary = cli.folder / "summary"
    summary.write_text("earlier\n")
    env = {"GITHUB_STEP_SUMMARY": str(summary), "PYTHONPROFILEIMPORTTIME": "1"}
    done = cli("gate", new, "--baseline", old, "-o", "g.xml", "-o", "g.md", code=1, env=env)
    assert "ckptbench.cli" in done.stderr and " torch\n" not in done.stderr.replace(
        str(old.parent), ""
    )
    suite = ElementTree.parse(cli.folder / "g.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    markdown = (cli.folder / "g.md").read_text()
    assert "| save_s | 1 s | 2 s | +100% | 25.0% | **regression** |" in markdown
    assert summary.read_text() == f"earlier\n\n{markdown}"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to check against"),
        (["--baseline", "gone.json"], "gone.json does not exist"),
        (["--baseline", "old.json", "--record"], "a history is a folder"),
        (["--baseline", "old.json", "-o", "old.json"], "would overwrite"),
        (["--baseline", "old.json", "--case", "typo"], "no case matches 'typo'"),
        (["--baseline", "old.json", "--max-slowdown", "25"], "like 25%"),
        (["--baseline", "."], "cut.json is cut off"),
    ],
)
def test_bad_input_is_refused(cli, arguments, cause):
    write(cli.folder / "old.json", timed())
    (cli.folder / "cut.json").write_text('{"schema_version": 1, ')
    done = cli("gate", write(cli.folder / "new.json", timed()), *arguments, code=2)
    assert cause in done.errors[0]


def test_on_a_real_server_a_link_of_half_the_speed_fails_and_an_unchanged_one_passes(cli, s3):
    work = [
        "--workload",
        "gb",
        "--size-per-rank",
        "1.5MB",
        "--strategy",
        "sync",
        "--iterations",
        "3",
    ]
    with ExitStack() as links:
        runs = []
        for name, rate in (("old", 2e6), ("same", 2e6), ("half", 1e6)):
            target = links.enter_context(behind_link(s3, rate=rate))
            runs.append(
                cli.start("run", *flags(target), *work, "--warmup", 0, "-o", f"{name}.json")
            )
        for run in runs:
            run.finish()
    cli("gate", "same.json", "--baseline", "old.json")
    outcome = cli("gate", "half.json", "--baseline", "old.json", "--json", code=1).json
    assert [check["verdict"] for check in outcome["checks"]] == ["regression"] * 3


def test_a_case_whose_work_changed_is_recorded_only_when_it_is_accepted(cli):
    def gate(filesystem, *more):
        result = make_result(make_case(), make_case(id="nfs"))
        result.cases[1].storage.filesystem = filesystem
        path = write(cli.folder / "new.json", result)
        return cli("gate", path, "--baseline", "history", "--record", *more).stdout

    gate("nfs4", "--init")
    assert "only with --accept: nfs" in gate("ext4")
    assert "1 incomparable" in gate("ext4")
    gate("ext4", "--accept", "a local disk")
    assert "passed all 6 checks" in gate("ext4")


def recipe(cli, seconds, *more, code=0):
    """The options of the manual's CI recipes."""
    [options] = set(
        re.findall(r"--record( --fail-above \S+)", (ROOT / "docs/guides/gate.md").read_text())
    )
    path = write(cli.folder / "new.json", timed(seconds))
    return cli(
        "gate", path, "--baseline", "history", "--record", *options.split(), *more, code=code
    )


def test_the_manuals_recipe_fails_a_link_cut_by_45_percent_from_the_second_run_on(cli):
    recipe(cli, 1.0, "--init")
    for seconds in (1.3, 100 / 55):
        recipe(cli, seconds, code=1)
    for number, seconds in enumerate((0.6, 1.0, 1.4, 0.7, 1.3)):
        write(cli.folder / f"history/{number}.json", timed(seconds))
    recipe(cli, 100 / 55, code=1)
    before, after = (recipe(cli, 1.3, "--json").json["checks"][1] for _ in range(2))
    assert before["verdict"] == "inconclusive" and before == after


def test_each_store_has_its_own_budget_row_whose_limit_is_called_that(cli):
    for name, seconds in (("a", 1.0), ("b", 1.0), ("c", 9.0)):
        result = timed(seconds)
        result.cases[0].location = f"/mnt/{name}/ckptbench-1/case"
        write(cli.folder / f"new/{name}.json", result)
    said = cli("gate", "new", "--budget", "save_s<=2", code=1).stdout
    assert re.search(
        r"case \(/mnt/c\)\s+budget +limit +now +verdict\s+-+\s+save_s +at most 2 s +9 s +failed",
        said,
    )
    assert "baseline" not in said


@pytest.mark.parametrize(
    ("limits", "code", "headline"),
    [
        (["9s"], 0, "The gate passed its only check."),
        (["9s", "9s"], 0, "The gate passed all 2 checks."),
        (["1ms", "9s"], 1, "The gate failed. It made 2 checks: 1 failed, 1 passed."),
    ],
)
def test_the_first_line_counts_the_checks(cli, limits, code, headline):
    metrics = zip(("save_s", "load_s"), limits, strict=False)
    budgets = [f"--budget={metric}<={limit}" for metric, limit in metrics]
    done = cli("gate", write(cli.folder / "new.json", timed()), *budgets, code=code)
    assert done.stdout.splitlines()[0] == headline
