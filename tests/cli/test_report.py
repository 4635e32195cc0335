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
    assert "passed over" in done.stderr and "counts once" in done.stderr
    assert len(json.loads((cli.folder / "both.json").read_text())) == 2
    assert "the disk is full" in cli("report", "both.json").stdout
    assert "overwrite" in cli("report", "all", "-o", "all/a.json", code=2).stderr


def test_compare_and_advise_answer_first(cli):
    write(cli.folder / "a.json", timed(10.0, id="nfs", target="nfs"))
    write(cli.folder / "b.json", timed(40.0, id="s3", target="s3", sandbox=True))
    assert cli("compare", "a.json", "b.json").stdout.startswith("nfs stalls least (by 4.00×)")
    assert "--allow-sandbox" in cli("advise", "a.json", "b.json", "--gpus", "2", code=2).stderr
    advice = cli("advise", "a.json", "b.json", "--gpus", "2", "--mtbf", "1d", "--allow-sandbox")
    assert advice.stdout.startswith("nfs is the best: save every 21.9 min")
    assert "nfs (ceiling)" in advice.stdout and "fail once in 24 h" in advice.stdout
