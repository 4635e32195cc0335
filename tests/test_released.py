"""What each release wrote, and the flags that it had. `released/` only ever grows."""

import json
import re
import shutil

import pytest
import typer.main

from ckptbench import load_results
from ckptbench.app import COMMANDS, app_of
from tests.support.command import ONCE, ROOT
from tests.support.results import write

RELEASED = ROOT / "tests/released"


def each(pattern):
    paths = sorted(RELEASED.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(RELEASED)))


@each("options.json")
def test_every_command_and_flag_is_still_there(path):
    commands = typer.main.get_command(app_of(COMMANDS)).commands
    for name, flags in json.loads(path.read_text()).items():
        now = {flag for p in commands[name].params for flag in (*p.opts, *p.secondary_opts)}
        assert set(flags.split()) <= now


@each("checkpoints/*")
def test_a_kept_checkpoint_restores(cli, path):
    [case] = cli("restore", path, "--device", "cpu", "--json").json["cases"]
    assert [load["verified"] for load in case["loads"]] == [True]


@each("drill")
def test_a_kept_drill_resumes(cli, path):
    [location] = shutil.copytree(path, cli.folder / "kept").glob("*/local-*")
    [case] = cli("drill", "--resume", location, "--json").json["cases"]
    assert [case["drill"][key] for key in ("first_step", "final_step", "verified")] == [4, 6, True]


@each("files")
def test_its_config_and_workload_give_work_that_compares_with_its_history(cli, path):
    shutil.copytree(path, cli.folder, dirs_exist_ok=True)
    cli("run", "--config", "config.toml", "-o", "new.json")
    [old], [new] = (load_results(p) for p in (path.with_name("history"), cli.folder / "new.json"))
    new.cases[0].storage = old.cases[0].storage  # This machine's file system may be another.
    write(cli.folder / "new.json", new)
    gate = ("gate", "new.json", "--baseline", path.with_name("history"), "--json")
    outcome = cli(*gate, "--max-slowdown", "999999%").json
    assert [check["baseline_runs"] for check in outcome["checks"]] == [1, 1, 1]
    [case] = cli("plan", "--config", "config.toml", "--workload", "model.toml", "--json").json[
        "cases"
    ]
    assert case["parameters"] == 1608


@each("diagnosis")
def test_a_diagnosis_is_shown_again_and_its_config_file_is_read(cli, path):
    shutil.copytree(path, cli.folder, dirs_exist_ok=True)
    assert "are limited by the client's CPU" in cli("report", "result.json").stdout
    cases = cli("plan", "--config", "tuned.toml", "--json").json["cases"]
    assert {case["config"]["concurrency"] for case in cases} == {4}


@each("job")
def test_a_recording_is_shown_gated_and_replayed(cli, path):
    shutil.copytree(path, cli.folder, dirs_exist_ok=True)
    assert "Your job (torch.save, 1 rank) loses" in cli("report", "recording.json").stdout
    cli("gate", "recording.json", "--budget", "stall_s<=1s")
    cases = cli("run", "--workload", "recording.json", *ONCE, "--json").json["cases"]
    assert {case["config"]["engine"] for case in cases} == {"torch", "native"}


@each("job/drill.json")
def test_a_jobs_drill_keeps_its_verdict(cli, path):
    verdict = json.loads(path.read_text())["error"]
    cause = re.search(r"cannot start: (it \w+ .*?\.pt)", verdict)[1]
    assert cause in cli("report", path).stdout
    cli("gate", path, "--budget", "steps_lost<=9", code=1)


@each("job/replicas.json")
def test_a_load_of_a_users_files_is_shown_again(cli, path):
    assert "agree" in cli("report", path).stdout
    ways = {case.config.safetensors_load for case in load_results(path)[0].cases}
    assert ways == {"mmap", "read", "prefetch", "share"}


@each("job/verification.json")
def test_a_verification_keeps_its_verdicts(cli, path):
    assert "step-0010.pt is damaged: it is cut off" in cli("report", path).stdout


@each("spool")
def test_a_spool_opens_whole(cli, path):
    shutil.copytree(path, cli.folder / "spool")
    [case] = cli("report", "spool", "--json").json["cases"]
    assert ([save["step"] for save in case["saves"]], case["job"]["steps"]) == ([4, 8, 12], 13)
