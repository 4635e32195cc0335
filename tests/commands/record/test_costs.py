"""Each cost is found in a job that has it, and no longer once the job follows the advice."""

import json
import re
import subprocess
import sys
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.command import ROOT, wait_until
from tests.support.jobs import JOBS, TWO_RANKS, codes, message, recorded
from tests.support.needs import program, thorough

pytestmark = pytest.mark.usefixtures("on_disk")
JOB = (JOBS / "costly_job.py", "out")
RULES = ROOT / "docs/examples/alerts.yml"
SAID = {
    "leak": ("memory-grows", r"grows by (7\.\d+|8|8\.\d+) MiB from each save"),
    "history": ("saves-slow-down", "keep growing, from 8.5"),
    "views": ("oversized", "12 MiB belong to no saved tensor"),
    "frozen": ("frozen-saved", "23.9 MiB are frozen parameters"),
    "slower": ("saves-slow-down", "keep getting slower"),
    "impatient": ("near-timeout", "gives up after 20 s"),
    "renames-early": ("incomplete-checkpoint", "step-0002 lacked rank 1's rank-1.pt"),
}
HOW = {
    "slower": ("--steps", 16, "--every", 1),
    "impatient": ("--steps", 4),
    "renames-early": ("--steps", 4),
}


def run(cli, habit, *options, **how):
    launcher = TWO_RANKS if habit in ("impatient", "renames-early") else (sys.executable,)
    return recorded(cli, *launcher, *JOB, habit, *HOW.get(habit, ()), *options, **how)


@pytest.mark.parametrize(
    "habit", [thorough(h) if h in ("impatient", "slower", "history") else h for h in SAID]
)
def test_a_costly_habit_gets_its_finding_and_no_other(cli, habit):
    _, case = run(cli, habit)
    code, words = SAID[habit]
    assert codes(case) == {code} and re.search(words, message(case, code))


@pytest.mark.parametrize("habit", ["average", *(thorough(h) for h in SAID if h != "slower")])
def test_a_sound_job_gets_none(cli, habit):
    _, case = run(cli, habit, *["--fixed"] * (habit != "average"))
    assert codes(case) == set()


@pytest.mark.parametrize("habit", ["skips", thorough("sound"), thorough("base")])
def test_a_restart_is_timed_as_the_job_times_it(cli, habit):
    _, first = run(cli, habit, "--steps", 4)
    assert first["summary"]["restart_s"] is None
    done, case = run(cli, habit, "--steps", 6, "--timer", "timer")
    own_s, restart = float((cli.folder / "timer").read_text()), case["job"]["starts"][0]["restart"]
    assert case["summary"]["restart_s"] == pytest.approx(own_s, rel=0.05)
    assert sum(restart.values()) == pytest.approx(2 * restart["total_s"])
    assert (restart["first_step_s"] > 4, restart["base_s"] > 6) == (
        habit == "skips",
        habit == "base",
    )
    assert "A restart took" in done.stderr
    is_slow = {"skips": own_s / 5 < 4, "base": own_s / 2 < 6, "sound": False}[habit]
    assert codes(case) == ({"slow-resume"} if is_slow else set())


@pytest.mark.thorough
def test_from_pretrained_counts_as_reading_other_weights(cli):
    script = f"""
import runpy, sys, transformers
shape = transformers.GPT2Config(vocab_size=100, n_embd=8, n_layer=1, n_head=1)
if sys.argv.pop() == "first":
    transformers.GPT2Model(shape).save_pretrained("base")
assert type(transformers.AutoModel.from_pretrained("base")).__name__ == "GPT2Model"
sys.path.insert(0, {str(JOBS)!r})
runpy.run_path({str(JOB[0])!r})
"""
    for start in ("first", "again"):
        _, case = recorded(cli, sys.executable, "-c", script, "out", "sound", "--steps", 4, start)
    assert case["job"]["starts"][0]["restart"]["base_s"] > 0


def test_a_requeued_job_gets_its_goodput(cli):
    slurm = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "0"}
    run(cli, "sound", "--every", 5, "--die-at", 13, env=slurm, code=1)
    done, case = run(cli, "sound", "--every", 5, env=slurm | {"SLURM_RESTART_COUNT": "1"})
    starts = case["job"]["starts"]
    assert [(each["steps"], each["unsaved_steps"]) for each in starts] == [(13, 3), (20, 0)]
    said = " ".join(done.stderr.split())
    redone_ms = re.search(r"and ([\d.]+) ms to steps that it did again. At 1 interruption", said)
    assert float(redone_ms[1]) == pytest.approx(3000 * case["job"]["step_s"], rel=0.01)


def test_metrics_are_live_and_the_alert_rules_name_only_those(cli):
    path, began = cli.folder / "job.prom", time.time()

    def gauges():
        families = text_string_to_metric_families(path.read_text() if path.exists() else "")
        return {family.name: family.samples[0].value for family in families}

    job = (sys.executable, *JOB, "sound", "--steps", 10_000, "--step-s", 0.2, "--width", 512)
    running = cli.start("record", "-o", "job.json", "-o", path.name, "--", *job)
    wait_until(lambda: gauges().get("ckptbench_checkpoint_last_durable_timestamp_seconds"))
    live = gauges()
    running.popen.terminate()
    running.finish(None)
    assert began < live["ckptbench_checkpoint_last_durable_timestamp_seconds"] < time.time()
    assert live["ckptbench_running"] == 1 and live["ckptbench_saved_bytes"] > 2 * 2**20
    assert set(re.findall(r"ckptbench_\w+", RULES.read_text())) <= live.keys()
    subprocess.run([program("promtool"), "check", "rules", RULES], check=True)


def test_the_alert_fires_only_for_a_job_that_has_stopped_saving(tmp_path):
    def case(durable_at, alerts):
        series = {
            "checkpoint_last_durable_timestamp_seconds": durable_at,
            "last_run_timestamp_seconds": "0x240",
            "running": "1x240",
        }
        given = [{"series": f"ckptbench_{name}", "values": v} for name, v in series.items()]
        wanted = {"eval_time": "3h", "alertname": "NoDurableCheckpoint", "exp_alerts": alerts}
        return {"interval": "1m", "input_series": given, "alert_rule_test": [wanted]}

    fired = {
        "exp_annotations": {"summary": "The job has made no checkpoint durable for two hours."}
    }
    tests = {"rule_files": [str(RULES)], "tests": [case("0+60x240", []), case("60x240", [fired])]}
    (tmp_path / "tests.yml").write_text(json.dumps(tests))
    subprocess.run([program("promtool"), "test", "rules", tmp_path / "tests.yml"], check=True)
