"""Trainer, Lightning and DeepSpeed as engines, through the real command."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.command import MODEL, ONCE, TINY
from tests.support.servers import contents, flags

STACKS = ["trainer", "lightning", "deepspeed"]
FILES = {
    "trainer": {"model.safetensors", "optimizer.pt", "trainer_state.json", "rng_state_1.pth"},
    "lightning": {"step.ckpt"},
    "deepspeed": {"mp_rank_00_model_states.pt", "zero_pp_rank_1_mp_rank_00_optim_states.pt"},
}


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("engine", STACKS)
def test_the_librarys_own_files_come_back_and_damage_or_code_in_them_does_not(cli, engine):
    pytest.importorskip({"trainer": "accelerate"}.get(engine, engine))
    options = ("--engine", engine, "--strategy", "sync", "--keep-data", "--json")
    [case] = cli("run", *MODEL, *ONCE, *options).json["cases"]
    [save], [load] = case["saves"], case["loads"]
    assert load["verified"] and save["stall_s"] < save["save_s"] and save["sync_s"] > 0
    assert save["stored_bytes"] == pytest.approx(case["payload_bytes"], rel=0.15)
    files = {path.name: path for path in Path(case["location"]).rglob("*") if path.is_file()}
    assert FILES[engine] <= files.keys()
    if engine == "trainer":
        assert {each.dtype for each in load_file(files["model.safetensors"]).values()} == {
            torch.bfloat16,
            torch.float32,
        }

    largest = max(files.values(), key=lambda path: path.stat().st_size)
    sound = largest.read_bytes()
    damaged, middle = bytearray(sound), slice(len(sound) // 3, len(sound) // 3 + 4096)
    damaged[middle] = bytes(4096)
    largest.write_bytes(damaged)
    cli("restore", case["location"], code=4)
    torch.save({"state": Runs(cli.folder / "ran")}, largest)
    manifest = json.loads(files["manifest.json"].read_text())
    largest.write_bytes(
        bytes(len(sound) - largest.stat().st_size).join([largest.read_bytes(), b""])
    )
    assert largest.stat().st_size in manifest["files"].values()
    cli("restore", case["location"], code=4)
    assert not (cli.folder / "ran").exists()


def test_lightning_on_a_bucket_saves_in_the_background_and_twice(cli, s3):
    options = ("--engine", "lightning", "--strategy", "async", "--save-last", "--json")
    [case] = cli("run", *TINY, *ONCE, *flags(s3), *options, "--keep-data").json["cases"]
    assert case["config"]["client"] == "fsspec" and case["loads"][0]["verified"]
    names = {key.rpartition("/")[2] for key in contents(s3)}
    assert {"step.ckpt", "last.ckpt"} <= names


def test_trainer_names_the_ways_to_a_url_and_staging_is_one(cli, s3):
    options = (*TINY, *ONCE, *flags(s3), "--engine", "trainer")
    [error] = cli("run", *options, "--strategy", "sync", code=2).errors
    assert "--strategy staged, --engine dcp or --engine lightning" in error
    cli("run", *options, "--strategy", "staged")


def test_a_stack_that_does_not_sync_waits_for_no_sync_unless_the_job_does(cli):
    options = ("run", *TINY, *ONCE, "--engine", "torch", "--strategy", "sync")
    done = cli(*options, "-o", "plain.json")
    [save] = json.loads((cli.folder / "plain.json").read_text())["cases"][0]["saves"]
    assert "waits until each save" not in done.stdout
    assert save["stall_s"] <= save["save_s"] - save["commit_s"]
    [save] = cli(*options, "--sync-in-stall", "--json").json["cases"][0]["saves"]
    assert save["stall_s"] >= save["save_s"]
