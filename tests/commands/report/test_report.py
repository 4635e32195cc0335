import json

from tests.support.command import ONCE, TINY
from tests.support.results import failed, timed, write


def test_report_shows_what_run_showed_and_a_trace_holds_its_requests(cli):
    ran = cli("run", *TINY, *ONCE, "--strategy", "async", "--trace", "-o", "r.json")
    assert ran.stdout in cli("report", "r.json").stdout
    events = cli("report", "r.json", "--format", "trace").json["traceEvents"]
    assert len([event for event in events if event["name"] == "process_name"]) == 2
    for pid in (1, 2):
        named = {event["name"]: event for event in reversed(events) if event["pid"] == pid}
        for phase, request in ((named["save"], named["write"]), (named["load"], named["read"])):
            assert phase["ts"] <= request["ts"]
            assert request["ts"] + request["dur"] <= phase["ts"] + phase["dur"]


def test_a_folder_is_read_past_other_json_and_a_list_reads_back(cli):
    write(cli.folder / "all/a.json", timed())
    write(cli.folder / "all/b.JSON", failed(timed()))
    (cli.folder / "all/ray.json").write_text("{}")
    done = cli("report", "all", "all/a.json", "-o", "both.json")
    assert "skipped" in done.stderr and "counts once" in done.stderr
    assert len(json.loads((cli.folder / "both.json").read_text())) == 2
    assert "the disk is full" in cli("report", "both.json").stdout
    assert "overwrite" in cli("report", "all", "-o", "all/a.json", code=2).stderr


def test_compare_and_advise_answer_first(cli):
    write(cli.folder / "a.json", timed(10.0, id="nfs", target="nfs"))
    write(cli.folder / "b.json", timed(40.0, id="s3", target="s3", sandbox=True))
    assert cli("compare", "a.json", "b.json").stdout.startswith(
        "Store: nfs saves fastest (4.00× ahead"
    )
    assert "--allow-sandbox" in cli("advise", "a.json", "b.json", "--gpus", "2", code=2).stderr
    advice = cli(
        "advise",
        "a.json",
        "b.json",
        "--gpus",
        "2",
        "--mtbf",
        "1d",
        "--gpus-per-host",
        2,
        "--checkpoint-size",
        "1GB",
        "--allow-sandbox",
    )
    assert advice.stdout.startswith("nfs has the highest ceiling: save every 21.9 min")
    assert "nfs (ceiling)" in advice.stdout and "fails once in 24 h" in advice.stdout
    assert advice.stdout.splitlines()[1].startswith("Measured against a sandbox")


def test_a_sweep_ends_in_one_screen_with_the_conclusions_that_every_report_gives(cli):
    targets = ("--target", "a=one", "--target", "b=two", "--inject", "slow:rank=0,rate=10MB/s")
    done = cli(
        "run",
        *targets,
        *TINY,
        "--iterations",
        2,
        "-o",
        "r.json",
        "-o",
        "r.html",
        env={"COLUMNS": "80"},
    )
    assert len(done.stdout.splitlines()) <= 24 and "b, async" in done.stdout
    assert "p99" not in done.stdout and "p99" in cli("report", "r.json", "--details").stdout
    assert done.stderr.count("  Training waits") == 4
    first = cli("compare", "r.json").stdout.splitlines()[0]
    assert first.startswith(("Store: ", "Strategy: ")) and first in " ".join(done.stdout.split())
    assert first in (cli.folder / "r.html").read_text()
