"""`ckptbench verify`, as a person, a launch script and a monitor use it."""

import csv
import json
import os
import pickle
import shutil
import sys
import threading
import time
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed.checkpoint as dcp
from prometheus_client.parser import text_string_to_metric_families

import ckptbench
from ckptbench.integrity.checker import Checker
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.transfer.store import open_store
from ckptbench.workloads.listing import Entry
from tests.support import needs, servers
from tests.support.command import ONCE, TINY
from tests.support.jobs import TWO_RANKS


def save(path, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"weight": torch.randn(300, 300), **more}, path)


@pytest.fixture
def run(tmp_path, age):
    """Steps 8, 12 and 16, of which the first does not sort first as text."""
    for step in (8, 12, 16):
        for name in ("model.pt", "optimizer.pt"):
            save(tmp_path / f"run/step-{step}/{name}")
    age(tmp_path / "run")
    return tmp_path / "run"


def cut(path, size=1000):
    times = (path.stat().st_mtime,) * 2
    os.truncate(path, size)
    os.utime(path, times)


def states(place, **options):
    [case] = ckptbench.verify(place, **options).cases
    return {each.name: each.state for each in case.verification.checkpoints}


def test_it_answers_first_and_changes_nothing(cli, run):
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    first = cli("verify", run).stdout.splitlines()[0]
    assert (
        first == "All 3 checkpoints are whole. The newest whole one is step-16, written 60 min ago."
    )
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert not (cli.folder / "results").exists()
    cut(run / "step-16/optimizer.pt", 100 * 1024)
    assert cli("verify", run, code=4).stdout.splitlines()[:2] == [
        "2 of 3 checkpoints are whole. The newest whole one is step-12, written 60 min ago.",
        "step-16 is damaged: optimizer.pt is cut off after 100 of 353 KiB.",
    ]


def test_it_never_imports_torch(cli, run):
    done = cli("verify", run, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "zlib_ng" in done.stderr and " torch\n" not in done.stderr


def test_latest_serves_every_start_of_a_job(cli, run):
    assert cli("verify", "--latest", run).stdout == f"{run}/step-16\n"
    (run / "step-20").mkdir()
    (run / "step-16/model.pt").unlink()
    cut(run / "step-8/model.pt")
    done = cli("verify", "--latest", run)
    assert done.stdout == f"{run}/step-12\n"
    assert (
        "step-16 is damaged: model.pt is missing" in done.stderr and "step-8 is" not in done.stderr
    )
    cut(run / "step-12/model.pt")
    done = cli("verify", "--latest", run, code=4)
    assert not done.stdout and "is whole" in done.errors[0]
    (cli.folder / "empty").mkdir()
    for place in ("empty", "new"):
        assert cli("verify", "--latest", place).stdout == ""
        assert "no checkpoint" in cli("verify", place, code=2).errors[0]
    assert "does not exist" in cli("verify", "--latest", "unmounted/run", code=2).errors[0]


def test_each_task_of_a_launch_script_gets_the_answer(cli, run):
    env = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    assert cli("verify", "--latest", run, env=env).stdout == f"{run}/step-16\n"


def test_latest_is_no_export_and_needs_one_run(cli, tmp_path):
    for version, step in ((0, 100), (1, 200), (1, 300)):
        save(tmp_path / f"logs/version_{version}/checkpoints/epoch=1-step={step}.ckpt")
    save(last := tmp_path / "logs/version_1/checkpoints/last.ckpt", global_step=350)
    save(tmp_path / "logs/version_1/checkpoints/best.ckpt", global_step=400)
    os.utime(last, (1, 1))  # As after a copy.
    assert cli("verify", "--latest", "logs/version_1").stdout == f"{last}\n"
    assert cli("verify", "--latest", "logs").stdout == f"{last}\n"
    shutil.copytree(tmp_path / "logs", tmp_path / "other")
    assert "one run" in cli("verify", "--latest", ".", code=2).errors[0]
    assert len(states(tmp_path)) == 10


def test_max_age_and_the_exports(cli, run):
    cli("verify", "--max-age", "2h", run)
    assert "60 min old" in cli("verify", "--max-age", "30min", run, code=1).errors[0]
    (run / "step-16/model.pt").rename(run / "step-16/<b>&.pt")
    cut(run / "step-16/<b>&.pt")
    files = [f"--output=v.{ending}" for ending in ("json", "xml", "prom", "csv", "html", "md")]
    done = cli("verify", "--json", "--max-age", "1min", run, *files, code=4)
    assert done.json["cases"][0]["verification"]["newest_whole"] == "step-12"
    failed = ElementTree.parse(cli.folder / "v.xml").findall(".//testcase[failure]")
    assert [each.get("name") for each in failed] == ["step-16", "--max-age"]
    families = text_string_to_metric_families((cli.folder / "v.prom").read_text())
    values = {(s.name, s.labels.get("state")): s.value for f in families for s in f.samples}
    assert values["ckptbench_checkpoints", "damaged"] == 1
    assert values["ckptbench_newest_whole_checkpoint_step", None] == 12
    with (cli.folder / "v.csv").open() as file:
        assert [row["state"] for row in csv.DictReader(file)] == ["whole", "whole", "damaged"]
    assert "&lt;b&gt;&amp;.pt" in (cli.folder / "v.html").read_text()
    assert "2 of 3 checkpoints are whole" in cli("report", "v.json").stdout
    cli("gate", "v.json", "--baseline", "history", "--init", code=1)


def test_quick_says_what_it_cannot_see(cli, run):
    save(run / "step-16/model.pt", bias=torch.full((4,), torch.nan))
    done = cli("verify", "--quick", run)
    assert "by structure alone" in done.stdout and "cannot see flipped bits" in done.stdout
    assert "model.pt has NaN in bias" in cli("verify", run, code=4).stdout


def test_a_checkpoint_that_is_being_written_is_no_failure(cli, run):
    save(run / "step-20/model.pt")
    with (run / "step-20/optimizer.pt").open("ab") as file:
        file.write(b"PK")
        file.flush()
        assert "step-20 is still being written" in cli("verify", run).stdout
        assert cli("verify", "--latest", run).stdout == f"{run}/step-16\n"
    assert "no process seems to be writing it" in cli("verify", run, code=4).stdout
    (run / "step-20").rename(run / "tmp-step-20")
    assert states(run)["tmp-step-20"] == "unfinished"


def test_a_writer_on_another_host_shows_in_its_growth(run, monkeypatch):
    save(run / "step-20/model.pt")
    monkeypatch.setattr(time, "sleep", lambda _: save(run / "step-20/optimizer.pt"))
    assert states(run)["step-20"] == "in-progress"


def test_a_job_that_saves_and_deletes_meanwhile_raises_no_alarm(tmp_path):
    is_over = threading.Event()

    def train():
        for step in range(1, 10**6):
            for name in ("model.pt", "optimizer.pt", "ema.pt"):
                save(tmp_path / f"step-{step}/{name}")
                time.sleep(0.01)
            shutil.rmtree(tmp_path / f"step-{step - 2}", ignore_errors=True)
            if is_over.is_set():
                return

    (job := threading.Thread(target=train)).start()
    try:
        time.sleep(0.3)
        errors = [ckptbench.verify(tmp_path).error for _ in range(40)]
    finally:
        is_over.set()
        job.join()
    assert [error for error in errors if error and "damaged" in error] == []


def test_a_folder_that_is_deleted_while_it_is_listed_reads_as_empty(tmp_path):
    save(tmp_path / "step-1/model.pt")
    listed, unlisted = Entry(tmp_path / "step-1"), Entry(tmp_path / "step-1")
    assert list(listed.children) == ["model.pt"]
    shutil.rmtree(tmp_path / "step-1")
    assert (listed.size_bytes, listed.broken_links, unlisted.children) == (0, {}, {})


def test_a_job_that_replaces_its_only_checkpoint_meanwhile_still_has_one(tmp_path, monkeypatch):
    save(tmp_path / "step-1/model.pt")
    check = Checker.check

    def replace_it_first(checker, wanted):
        if (tmp_path / "step-1").exists():
            save(tmp_path / "step-2/model.pt")
            shutil.rmtree(tmp_path / "step-1")
        return check(checker, wanted)

    monkeypatch.setattr(Checker, "check", replace_it_first)
    assert states(tmp_path) == {"step-2": "whole"}


def test_unknown_formats_are_not_called_whole(cli, tmp_path, age):
    for step, size in ((1, 2**21), (2, 2**21), (3, 2**21)):
        (tmp_path / f"step-{step}.msgpack").write_bytes(os.urandom(size))
    age(tmp_path)
    assert set(states(tmp_path).values()) == {"not-checked"}
    assert "cannot be checked" in cli("verify", "--latest", ".", code=2).errors[0]
    cut(tmp_path / "step-3.msgpack", 2**20 + 1)
    assert states(tmp_path)["step-3.msgpack"] == "damaged"


def test_a_link_to_a_missing_or_damaged_checkpoint(cli, run):
    (run / "latest").symlink_to("step-16")
    cli("verify", run)
    cut(run / "step-16/model.pt")
    assert "The pointer latest names step-16, which is damaged" in cli("verify", run, code=4).stdout
    shutil.rmtree(run / "step-16")
    assert "latest links to step-16, which is missing" in cli("verify", run, code=4).stdout


@pytest.mark.parametrize("lost", ["chunk", "item"])
def test_dcp_metadata_must_cover_each_tensor(tmp_path, lost):
    dcp.save({"a": torch.randn(8, 8), "b": torch.randn(8)}, checkpoint_id=tmp_path, no_dist=True)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    if lost == "chunk":
        metadata.state_dict_metadata["a"].size = torch.Size((16, 8))
    else:
        metadata.storage_data = {k: v for k, v in metadata.storage_data.items() if k.fqn != "a"}
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "lists no data for a part of a" in ckptbench.verify(tmp_path, quick=True).error


def test_dcps_other_formats_pass_and_nan_is_found_in_them(tmp_path):
    formats = dcp.filesystem.SerializationFormat
    for options in (
        {},
        {"single_file_per_rank": False},
        {"serialization_format": formats.SAFETENSORS},
    ):
        for value, error in ((1.0, None), (torch.nan, "has NaN in w")):
            state = {"w": torch.randn(2000, 600), "b": torch.randn(9), "note": "text"}
            state["w"][1999, 3] = value
            dcp.save(
                state, storage_writer=dcp.FileSystemWriter(tmp_path / "c", **options), no_dist=True
            )
            result = ckptbench.verify(tmp_path / "c")
            assert error in result.error if error else result.error is None, options
            shutil.rmtree(tmp_path / "c")


@pytest.mark.parametrize("engine", ["native", "torch", "dcp"])
def test_ckptbenchs_own_checkpoints(cli, age, engine):
    options = ("--target", "kept", "--keep-data", "--engine", engine, "--strategy", "sync")
    kept = cli("run", *TINY, *ONCE, "--ranks", 1, *options, "--json").json["cases"][0]["location"]
    age(cli.folder / "kept")
    assert "`ckptbench restore` compares" in cli("verify", "kept").stdout
    [step] = (cli.folder / kept).glob("step-*")
    for path in (path for path in step.rglob("*") if path.is_file()):
        whole = path.read_bytes()
        cut(path, len(whole) - 1)
        assert ckptbench.verify(kept).exit_code == 4, path
        path.write_bytes(whole)
        age(step)


def test_runs_of_a_sweep_that_share_their_numbers_are_not_one_checkpoint(tmp_path, age):
    names = [
        f"{mode}-width-{width}/step-{step}"
        for mode in ("async", "sync")
        for width in (3, 11)
        for step in (1, 2)
    ]
    for name in names:
        (tmp_path / name).mkdir(parents=True)
        torch.save({"weight": torch.ones(1000)}, tmp_path / name / "model.pt")
    age(tmp_path)
    assert states(tmp_path) == dict.fromkeys(names, "whole")


@pytest.mark.parametrize("run_id", ["3b9ba3", "ba12cd", "20270102-055936-ba1234"])
def test_a_runs_random_id_is_not_a_count_of_batches(tmp_path, age, run_id):
    name = f"run-{run_id}/case/step-1"
    (tmp_path / name).mkdir(parents=True)
    torch.save({"weight": torch.ones(1000)}, tmp_path / name / "model.pt")
    age(tmp_path)
    assert states(tmp_path) == {name: "whole"}


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_a_bucket(cli, request, run, kind):
    target = request.getfixturevalue(kind)
    cut(run / "step-16/model.pt")
    (run / "latest").write_text("step-12\r\n")
    with open_store(target, TransferSettings(backend=target.backend)) as store:
        for path in (path for path in run.rglob("*") if path.is_file()):
            store.backend.put(str(path.relative_to(run)), memoryview(path.read_bytes()))
        reach = servers.reach(target)
        done = cli("verify", target.place, *reach, code=4)
        assert "this downloads 1.72 MiB" in done.stderr
        assert "The newest whole one is step-12, written" in done.stdout
        assert cli("verify", "--latest", target.place, *reach).stdout == f"{target.place}/step-12\n"
        cli("verify", "--quick", "--max-age", "1h", f"{target.place}/step-8/model.pt", *reach)
        assert cli("verify", "--latest", f"{target.place}/new", *reach).stdout == ""
        if kind == "s3":
            upload = store.backend.begin("step-16/model.pt", 2**30)
            upload.put(0, 0, memoryview(bytes(10)))
            assert "step-16 is still being written" in cli("verify", target.place, *reach).stdout
            upload.abort()


@pytest.mark.parametrize("launcher", ["torchrun", "mpi"])
def test_a_launchers_ranks_share_the_files(cli, run, launcher):
    cut(run / "step-16/model.pt")
    save(run / "step-12/model.pt", bias=torch.full((4,), torch.nan))
    under = (*TWO_RANKS, "--no-python")
    if launcher == "mpi":
        under = (needs.program(f"{os.path.dirname(sys.executable)}/mpiexec"), "-n", 2)
    cli("verify", run, "-o", "v.json", under=under, code=None)
    [case] = json.loads((cli.folder / "v.json").read_text())["cases"]
    assert case["config"]["ranks"] == 2 and case["exit_code"] == 4
    rows = case["verification"]["checkpoints"]
    assert [each["state"] for each in rows] == ["whole", "damaged", "damaged"]
    assert 1 <= case["verification"]["read_bytes"] / case["payload_bytes"] < 1.1


def test_a_model_from_hugging_face(cli):
    if "true" not in (os.environ.get("CI"), os.environ.get("USE_HUB")):
        pytest.skip("downloads a model: set USE_HUB=true")
    from huggingface_hub import snapshot_download

    name, files = "sentence-transformers/all-MiniLM-L6-v2", ["*.json", "*.safetensors", "*.txt"]
    folder = snapshot_download(name, allow_patterns=files, cache_dir=cli.folder / "hub")
    for place in (folder, "hub"):
        assert cli("verify", place).stdout.startswith("The one checkpoint is whole.")
