"""A write error in any one writer fails the run, and a damaged or hostile file fails a load."""

import io
import json
import pickle
import re
import signal
from pathlib import Path

import psutil
import pytest
import torch

from ckptbench.checkpoints.manifest import decode_manifest, encode_manifest
from ckptbench.specs.strategies import STRATEGIES
from tests.support.command import MODEL, ONCE, wait_until
from tests.support.hostile import Touches
from tests.support.needs import thorough
from tests.support.proxy import proxied, s3_error
from tests.support.servers import flags

VICTIM = {"native": "rank-00001/model", "torch": "rank-00001/model", "dcp": "__1_2.distcp"}


@pytest.mark.parametrize("engine", list(VICTIM))
def test_one_refused_file_fails_every_strategy_and_no_manifest_is_written(cli, s3, engine):
    def refuse(request):
        refused = request.method == "PUT" and VICTIM[engine] in request.url
        return s3_error(403, "AccessDenied") if refused else None

    sweep = ("--engine", engine, "--dcp-threads", 3, "--strategy", ",".join(STRATEGIES), "--json")
    with proxied(s3, refuse) as proxy:
        done = cli("run", *flags(proxy.target), *MODEL, *ONCE, *sweep, code=3)
    assert len(done.json["cases"]) == len(STRATEGIES)
    for case in done.json["cases"]:
        assert case["error"].startswith("rank 1: cannot put") and VICTIM[engine] in case["error"]
    assert not [seen for seen in proxy.seen if seen.startswith("PUT") and "manifest" in seen]
    done.assert_nothing_left()


@pytest.mark.thorough
def test_an_error_in_one_of_megatrons_writers_fails_the_run(cli):
    sweep = ("--engine", "megatron", "--strategy", "sync,async,async-process", "--keep-data")
    limit = ("prlimit", "--fsize=10000000", "--")
    work = ("--workload", "llama-tiny", "--layout", "rank0", "--json")
    done = cli("run", *work, *ONCE, *sweep, under=limit, code=3)
    assert [case["exit_code"] for case in done.json["cases"]] == [3] * 3
    assert all(re.search("a writer failed|too large", case["error"]) for case in done.json["cases"])
    assert not list(cli.folder.rglob("manifest.json"))
    done.assert_nothing_left()


@pytest.mark.parametrize("engine", ["native", thorough("dcp")])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP])
def test_a_killed_or_stopped_writer_process_ends_the_run(cli, engine, number):
    options = ("--engine", engine, "--strategy", "async-process", "--hang-timeout", 4)
    running = cli.start("run", *MODEL, *options, "--iterations", 100_000, "--keep-last", 1)
    running.wait_for("save 2:")
    next(p for p in running.family() if p.name() == "ckpt-writer-1").send_signal(number)
    [error] = running.finish(3).errors
    died = f"rank 1: its writer process died: it was killed by {number.name}"
    assert ("hung" if number == signal.SIGSTOP else died) in error
    assert ("lack of memory" in error) == (number == signal.SIGKILL)
    running.assert_nothing_left()


@pytest.mark.thorough
def test_writers_and_staged_files_go_when_the_command_is_killed(cli):
    options = (*MODEL, "--engine", "dcp", "--iterations", 100_000, "--keep-last", 1)
    for strategy in ("async-process", "staged"):
        running = cli.start("run", *options, "--strategy", strategy, "--staging-dir", "staging")
        running.wait_for("save 2:")
        assert len(psutil.Process(running.popen.pid).children(recursive=True)) >= 3
        running.popen.kill()
        running.assert_nothing_left()
    wait_until(lambda: not list((cli.folder / "staging").iterdir()))


def kept(cli, engine):
    options = ("--engine", engine, "--strategy", "sync", "--keep-data", "--json")
    return Path(cli("run", *MODEL, *ONCE, *options).json["cases"][0]["location"], "step-000001")


def replace(step, name, data):
    """As an attacker would, who mends the manifest too."""
    manifest = decode_manifest((step / "manifest.json").read_bytes(), "")
    manifest.files[name] = len(data)
    (step / "manifest.json").write_bytes(encode_manifest(manifest))
    (step / name).write_bytes(data)


@pytest.mark.parametrize(
    ("engine", "name", "pickled"),
    [
        ("torch", "rank-00001/optimizer.pt", "trainer.pt"),
        ("dcp", "__1_0.distcp", ".metadata"),
        ("safetensors", "rank-00001/optimizer.safetensors", "trainer.json"),
        thorough("megatron", "__1_0.distcp", ".metadata"),
    ],
)
def test_damage_is_named_and_no_code_runs_from_storage(cli, engine, name, pickled):
    step = kept(cli, engine)
    good = (step / name).read_bytes()
    spoiled = bytearray(good)
    spoiled[2000:12000] = bytes(10000)
    (step / name).write_bytes(spoiled)
    assert name in cli("restore", step, code=4).stderr
    (step / name).write_bytes(good)

    payload, zipped = Touches(cli.folder / "ran"), io.BytesIO()
    torch.save(payload, zipped)
    replace(step, pickled, zipped.getvalue() if engine == "torch" else pickle.dumps(payload))
    assert pickled in cli("restore", step, code=4).stderr
    assert not (cli.folder / "ran").exists()


def test_no_code_runs_from_one_of_dcps_pickled_entries(cli):
    step, zipped = kept(cli, "dcp"), io.BytesIO()
    torch.save(Touches(cli.folder / "ran"), zipped)
    metadata = pickle.loads((step / ".metadata").read_bytes())
    place = next(p for index, p in metadata.storage_data.items() if index.fqn == "trainer.step")
    place.relative_path, place.offset, place.length = "extra", 0, len(zipped.getvalue())
    replace(step, "extra", zipped.getvalue())
    replace(step, ".metadata", pickle.dumps(metadata))
    assert "extra cannot be read" in cli("restore", step, code=4).stderr
    assert not (cli.folder / "ran").exists()


def test_the_trainers_state_is_verified(cli):
    step = kept(cli, "native")
    trainer = json.loads((step / "trainer.json").read_text())
    replace(step, "trainer.json", json.dumps(trainer | {"step": 2}).encode())
    assert "trainer.json: it does not hold" in cli("restore", step, code=4).stderr
