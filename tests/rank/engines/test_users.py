"""A user's own engine, through the real command."""

import json
import os
from pathlib import Path

import pytest

from ckptbench.specs.strategies import STRATEGIES
from tests.support.command import MODEL, ONCE, TINY
from tests.support.engines import PLAIN, engine_file, install
from tests.support.servers import contents, flags, reach

SYNC = ("--strategy", "sync")
ON_URLS = """
import fsspec, torch, torch.distributed as dist

def save(state, folder):
    with fsspec.open(f"{folder}/{dist.get_rank()}.pt", "wb") as file:
        torch.save(state, file)

def load(state, folder):
    with fsspec.open(f"{folder}/{dist.get_rank()}.pt") as file:
        for name, tensor in torch.load(file).items():
            state[name].copy_(tensor)
"""
IN_BACKGROUND = """
import time
from concurrent.futures import ThreadPoolExecutor
pool, write = ThreadPoolExecutor(1), save

def save(state, folder):
    time.sleep(0.2)
    copy = {name: tensor.clone() for name, tensor in state.items()}
    return pool.submit(lambda: (time.sleep(0.4), write(copy, folder)))
"""


def codes(case):
    return {warning["code"] for warning in case["warnings"]}


def run(cli, engine, *options, code=0):
    return cli("run", "--engine", engine, *ONCE, *options, "--json", code=code).json["cases"]


def test_it_gets_every_strategy_with_all_its_tensors_and_our_sync(cli):
    checks = """
write = save
def save(state, folder):
    assert os.path.isdir(folder) and dist.get_rank() == int(os.environ["RANK"])
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in state.values())
    dist.barrier()
    write(state, folder)
"""
    sweep = ("--strategy", ",".join(STRATEGIES), "--layout", "ddp", "--keep-data")
    cases = run(cli, engine_file(cli, PLAIN + checks), *MODEL, *sweep)
    assert [case["id"] for case in cases] == [
        f"local-llama-tiny-mine.py-{s}-r2" for s in STRATEGIES
    ]
    for case in cases:
        [save], [load] = case["saves"], case["loads"]
        assert os.listdir(case["location"]) == ["step-000001"] and load["verified"]
        files = json.loads(Path(case["location"], "step-000001/manifest.json").read_text())["files"]
        assert sorted(files) == ["0.pt", "1.pt"] and case["files"] == 2
        assert save["stored_bytes"] == sum(files.values()) > 2 * case["payload_bytes"]
        assert not any(rank["cached_bytes"] for rank in load["ranks"]) or "cached-read" in codes(
            case
        )
        fsyncs = sum(entry["count"] for entry in case["requests"] if entry["op"] == "fsync")
        assert fsyncs == 3
    assert 0 < cases[0]["saves"][0]["sync_s"] < cases[0]["saves"][0]["save_s"]


def test_it_is_told_whether_it_left_data_unsynced(cli):
    syncs = PLAIN.replace(
        "torch.save(state, file)", "torch.save(state, file); file.flush(); os.fsync(file)"
    )
    engines = f"{engine_file(cli, PLAIN, 'a/e.py')},{engine_file(cli, syncs, 'b/e.py')}"
    careless, careful = run(cli, engines, *TINY, *SYNC)
    if careless["saves"][0]["unsynced_bytes"] is None or "not-durable" in codes(careless):
        pytest.skip("needs a disk, and Linux 6.5")
    assert careless["config"]["engine"] == "a/e.py" and "engine-unsynced" in codes(careless)
    assert careless["saves"][0]["unsynced_bytes"] >= careless["payload_bytes"]
    assert careful["saves"][0]["unsynced_bytes"] == 0 and "engine-unsynced" not in codes(careful)


def test_a_future_is_its_own_background_save_and_a_late_copy_is_caught(cli):
    sync, background = run(cli, engine_file(cli, PLAIN + IN_BACKGROUND), *TINY)
    assert sync["saves"][0]["stall_s"] > 0.6
    [save] = background["saves"]
    assert 0.2 < save["stall_s"] < save["save_s"] - 0.3
    late = engine_file(cli, PLAIN + IN_BACKGROUND.replace(".clone()", ""))
    [case] = run(cli, late, *TINY, "--strategy", "async", code=4)
    assert "differs at byte" in case["error"]


def test_on_a_url_it_reaches_our_endpoint_and_staging_gives_it_paths(cli, s3):
    run(cli, engine_file(cli, ON_URLS), *flags(s3), *TINY, "--strategy", "sync,async-process")
    assert contents(s3) == {}
    paths_only = engine_file(cli, PLAIN)
    [case] = run(cli, paths_only, *flags(s3), *TINY, "--strategy", "staged", "--keep-data")
    cli("restore", case["location"], *reach(s3), "--engine", paths_only)


def test_restore_needs_the_engine_again_and_imports_nothing_that_a_manifest_names(cli):
    engine = engine_file(cli, PLAIN + "open('imported', 'w').close()")
    [case] = run(cli, engine, *MODEL, *SYNC, "--keep-data")
    (cli.folder / "imported").unlink()
    for command in (["restore"], ["drill", "--steps", 2, "--resume"]):
        assert "--engine" in cli(*command, case["location"], code=2).errors[0]
    assert not (cli.folder / "imported").exists()
    assert "Verified: step 1." in cli("restore", case["location"], "--engine", engine).stdout
    more = cli("restore", case["location"], "--engine", engine, "--ranks", 3, code=2)
    assert "DTENSORS" in more.errors[0]


@pytest.mark.parametrize(("strategy", "when"), [("sync", "mid-save"), ("async", "step")])
def test_a_drill_recovers(cli, strategy, when):
    engine = engine_file(cli, PLAIN + IN_BACKGROUND * (strategy == "async"))
    schedule = ("--steps", 4, "--save-every", 2, "--crash-at", 4, "--when", when)
    done = cli("drill", "--engine", engine, *TINY, "--strategy", strategy, *schedule, "--json")
    drill = done.json["cases"][0]["drill"]
    assert (drill["faults"][0]["resumed_from_step"], drill["verified"]) == (2, True)
    assert drill["faults"][0]["left"]["torn_steps"] == [4] * (when == "mid-save")


@pytest.mark.parametrize(
    ("old", "new", "code", "words"),
    [
        (".items():", ".items():\n        if 'norm' in name: continue", 4, "norm.weight differs"),
        ("state[name].copy_(tensor)", "state[name] = tensor", 4, "where it must fill them"),
        ("torch.save(state, file)", "pass", 4, "cannot hold a state"),
        ("{dist.get_rank()}.pt", "manifest.json", 2, "into a subfolder"),
        ("torch.save(state, file)", "torch.save(stat, file)", 2, "mine.py, line 6, in save: NameE"),
        ("torch.save(state, file)", "1 / (dist.get_rank() - 1); dist.barrier()", 3, "rank 1: /"),
        ("torch.save(state, file)", "raise SystemExit(9)", 3, "line 6, in save: SystemExit: 9"),
        (
            "state[name].copy_(tensor)",
            "raise KeyError(1)",
            4,
            "mine.py, line 10, in load: KeyError",
        ),
        ("import os,", "import absent,", 2, "mine.py, line 2, in <module>: ModuleNotFoundError"),
        ("def load(state, folder):", "def load(state, folder)", 2, "mine.py, line 8: SyntaxError"),
        ("def load(state, folder):", "def load(state):", 2, "no function load(state, folder)"),
    ],
)
def test_a_mistake_in_it_is_named_and_is_no_bug_of_ours(cli, old, new, code, words):
    engine = engine_file(cli, PLAIN.replace(old, new))
    done = cli("run", "--engine", engine, *MODEL, *ONCE, *SYNC, code=code)
    assert words in done.stderr and "a bug in" not in done.stderr


def test_slow_io_of_its_own_is_no_hang_and_none_at_all_is(cli):
    slow = """
import time
write = save
def save(state, folder):
    with open(f"{folder}/log{dist.get_rank()}", "wb", 0) as log:
        for _ in range(12):
            log.write(b"." * BYTES)
            time.sleep(0.25)
    write(state, folder)
"""
    options = (*TINY, *SYNC, "--hang-timeout", 2, "--ranks", 1)
    engines = [engine_file(cli, f"{PLAIN}{slow}BYTES = {n}", f"e{n}.py") for n in (1, 0)]
    both = [cli.start("run", "--engine", engine, *ONCE, *options) for engine in engines]
    assert "hung" in both[1].finish(3).errors[0] and not both[0].finish().errors


def test_a_module_and_an_entry_point_name_it_too(cli):
    engine_file(cli, PLAIN, "team/ckpt.py")
    env = install(cli.folder, "ckptbench.engines", "Ours=team.ckpt")
    options = ("--engine", "team.ckpt,ours", *TINY, *ONCE, *SYNC, "--json")
    cases = cli("run", *options, env=env).json["cases"]
    assert [case["config"]["engine"] for case in cases] == ["team.ckpt", "Ours"]
    assert "did you mean 'native'" in cli("plan", "--engine", "nativ", code=2).errors[0]
    assert "cannot read" in cli("plan", "--engine", "gone.py", code=2).errors[0]
