"""The main job, on whichever torch is installed. `make test-torch` takes five releases."""

import io
import pickle
import sys
import tarfile
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from ckptbench.errors import UsageError
from ckptbench.planning import methods
from ckptbench.planning.cases import Capacity, Planner
from ckptbench.planning.request import parse_request, run_options
from tests.support.command import ONCE, ROOT, TINY
from tests.support.hostile import Touches
from tests.support.jobs import TWO_RANKS, bytes_in, codes, drilled, loop, recorded
from tests.support.needs import thorough
from tests.support.servers import flags

MODEL = ("--workload", "llama-tiny", "--scale", 0.1)


def test_no_newer_torch_is_replaced():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [needed] = [each for each in map(Requirement, project["dependencies"]) if each.name == "torch"]
    assert all(version in needed.specifier for version in ("2.1.0", "2.16.0", "9.0"))


@pytest.mark.parametrize(
    ("engine", "versions", "words"),
    [
        ("dcp", {"torch": "2.4.1+cu121"}, "dcp engine needs torch 2.11 or newer, and 2.4.1"),
        ("native", {"torch": "2.2.0a0+81ea7a4", "numpy": "2.0.1"}, "numpy<2"),
    ],
)
def test_an_engine_refuses_a_torch_that_it_cannot_use(monkeypatch, engine, versions, words):
    monkeypatch.setattr(methods, "_version", lambda package: versions.get(package, ""))
    with pytest.raises(UsageError, match=words):
        Planner(parse_request({"engine": engine}, run_options())).plan(Capacity())


@pytest.mark.parametrize("engine", ["native", thorough("torch"), thorough("safetensors")])
def test_the_main_job(cli, engine):
    method = ("--engine", engine, "--strategy", "sync,async,async-process,staged")
    done = cli("run", *MODEL, *ONCE, *method, "--keep-data", "-o", "r.json", "--json")
    assert [case["status"] for case in done.json["cases"]] == ["ok"] * 4
    versions = done.json["environment"]["versions"]
    assert all(versions[name] == metadata.version(name) for name in ("botocore", "safetensors"))
    cli("restore", done.json["cases"][0]["location"])
    cli("gate", "r.json", "--budget", "save_s<=1h")


def test_ranks_meet_and_write_to_s3(cli, s3):
    done = cli("run", *TINY, *ONCE, "--ranks", 2, "--strategy", "sync", *flags(s3), "--json")
    assert [load["verified"] for load in done.json["cases"][0]["loads"]] == [True]


DCP_LOOP = """
import torch.distributed.checkpoint as dcp
torch.distributed.init_process_group("gloo")
state = {f"{name}-{rank}": value for name, value in model.state_dict().items()}
if os.path.exists("out/4"):
    load = getattr(dcp, "load", None) or dcp.load_state_dict
    load(state, storage_reader=dcp.FileSystemReader("out/4"))
    os.chdir("out")
def save(step):
    writer = dcp.FileSystemWriter(f"out/{step}")
    (getattr(dcp, "save", None) or dcp.save_state_dict)(state, storage_writer=writer)
"""


def test_a_job_that_uses_dcp_is_recorded_with_its_size_and_its_resume(cli):
    command = (*TWO_RANKS, loop(cli, DCP_LOOP))
    _, case = recorded(cli, *command)
    on_disk = [bytes_in(cli.folder / f"out/{step}") for step in (4, 8, 12)]
    assert [save["stored_bytes"] for save in case["saves"]] == on_disk
    assert case["config"]["engine"] == "dcp" and "partly-recorded" not in codes(case)
    assert len(recorded(cli, *command)[1]["loads"]) == 1


def test_a_job_that_uses_torch_save_is_recorded(cli):
    body = "def save(step): torch.save(model.state_dict(), f'out/{step}.pt')"
    _, case = recorded(cli, sys.executable, loop(cli, body))
    assert [save["step"] for save in case["saves"]] == [4, 8, 12]
    assert case["saves"][-1]["stored_bytes"] == bytes_in(cli.folder / "out/12.pt")
    assert "partly-recorded" not in codes(case)


@pytest.mark.parametrize(("habit", "code"), [("safe", 0), thorough("in-place", 4)])
def test_a_job_is_drilled(cli, habit, code):
    _, [fault] = drilled(cli, "habits", "--habit", habit, options=("--when", "mid-save"), code=code)
    assert fault["outcome"] == ("cannot-start" if code else "resumed")


@pytest.mark.thorough
def test_dcp_works_or_is_refused_before_the_start(cli):
    is_refused = torch.__version__ < "2.11"
    done = cli("run", *MODEL, *ONCE, "--engine", "dcp", code=2 if is_refused else 0)
    assert ("needs torch 2.11" in done.stderr) == is_refused


@pytest.mark.thorough
def test_a_drill_with_real_training_steps_recovers(cli):
    schedule = ("--steps", 6, "--save-every", 2, "--crash-at", 5, "--compute", "train")
    [case] = cli("drill", *MODEL, *schedule, "--engine", "torch", "--json").json["cases"]
    assert len(case["drill"]["faults"]) == 1 and case["status"] == "ok"


@pytest.mark.thorough
def test_no_code_runs_from_a_file_in_torchs_oldest_format(cli):
    options = ("--engine", "torch", "--strategy", "sync", "--keep-data", "--json")
    location = cli("run", *MODEL, *ONCE, *options).json["cases"][0]["location"]
    victim = max(Path(location).rglob("*.pt"), key=lambda path: path.stat().st_size)
    code, archive = pickle.dumps(Touches(cli.folder / "ran")), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        member = tarfile.TarInfo("storages")
        member.size = len(code)
        tar.addfile(member, io.BytesIO(code))
    victim.write_bytes(archive.getvalue().ljust(victim.stat().st_size, b"\0"))
    assert "cannot be read" in cli("restore", location, code=4).stderr
    assert not (cli.folder / "ran").exists()
