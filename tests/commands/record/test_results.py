"""Each job gets its own result, a requeue adds to it, and no recording is lost."""

import json
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.command import wait_until
from tests.support.jobs import codes, loop, recorded

BODY = """
name, more = sys.argv[1], sys.argv[2:]
open(f"started-{name}", "w")
def before_step(step):
    while step == 6 and not all(os.path.exists(each) for each in more):
        time.sleep(0.01)
def save(step):
    state = {"model": model.state_dict(), "own": torch.ones(ord(name) * 999)}
    torch.save(state, f"out/{name}{step}.pt")
"""


def saves_in(path):
    return json.loads(path.read_text())["cases"][0]["saves"] if path.exists() else []


def two_at_once(cli, *options, ranks):
    script = loop(cli, BODY)
    running = []
    for name, other, rank in zip("ab", "ba", ranks, strict=True):
        words = ("record", *options, "--", sys.executable, script, name, f"started-{other}")
        running.append(cli.start(*words, env={"SLURM_JOB_ID": "7", "SLURM_PROCID": str(rank)}))
    for each in running:
        assert "Your job (torch.save, 1 rank)" in each.finish().stderr


def assert_one_result_each(cli, paths):
    sizes = sorted([save["stored_bytes"] for save in saves_in(path)] for path in paths)
    files = [[cli.folder / f"out/{name}{step}.pt" for step in (4, 8, 12)] for name in "ab"]
    assert sizes == [[file.stat().st_size for file in own] for own in files]
    assert not list(cli.folder.rglob("*spool"))


@pytest.mark.parametrize("ranks", [(0, 0), (0, 1)], ids=["in a batch script", "as a sweep"])
def test_two_jobs_under_one_slurm_id_get_a_result_each(cli, ranks):
    two_at_once(cli, ranks=ranks)
    assert_one_result_each(cli, cli.folder.glob("results/*.json"))


def test_two_jobs_with_one_output_both_keep_their_recordings(cli):
    two_at_once(cli, "-o", "job.json", ranks=(0, 0))
    assert_one_result_each(cli, cli.folder.glob("job*.json"))


def test_with_no_rank_0_on_the_spool_the_lowest_rank_reports(cli):
    env = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "1"}
    _, case = recorded(cli, sys.executable, loop(cli, BODY), "a", env=env)
    assert len(case["saves"]) == 3 and "partly-recorded" in codes(case)


def test_a_requeue_adds_an_attempt_and_another_job_sets_the_recording_aside(cli):
    path, script = cli.folder / "job.json", loop(cli, BODY)

    def slurm(job, restarts):
        return {"SLURM_JOB_ID": str(job), "SLURM_RESTART_COUNT": str(restarts)}

    recorded(cli, sys.executable, script, "a", env=slurm(7, 0))
    words = ("record", "-o", path.name, "--", sys.executable, script, "a", "go")
    killed = cli.start(*words, env=slurm(7, 1))
    wait_until(lambda: len(saves_in(path)) == 4)
    gauges = {}
    for is_alive in (True, False):
        cli("report", path.name if is_alive else "job.json.spool", "-o", "job.prom")
        families = text_string_to_metric_families((cli.folder / "job.prom").read_text())
        gauges = {family.name: family.samples[0].value for family in families}
        assert gauges["ckptbench_success"] == gauges["ckptbench_running"] == is_alive
        killed.popen.kill()
        killed.finish(-9)
    (cli.folder / "go").touch()
    killed.assert_nothing_left()

    _, case = recorded(cli, sys.executable, script, "a", env=slurm(7, 2))
    starts_s = [save["recorded"]["start_s"] for save in case["saves"]]
    assert (len(starts_s), case["job"]["attempts"], case["status"]) == (9, 3, "ok")
    assert starts_s == sorted(starts_s) and not (cli.folder / "job.json.spool").exists()

    whole = path.read_text()
    done, case = recorded(cli, "true", env=slurm(8, 3))
    [aside] = cli.folder.glob("job.*.json")
    assert not case["saves"] and aside.read_text() == whole and aside.name in done.stderr
