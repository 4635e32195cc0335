"""Every engine and strategy, through the real command."""

import json
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from ckptbench.specs.strategies import STRATEGIES
from tests.support.command import MODEL, ONCE, ROOT, TINY
from tests.support.needs import program, thorough
from tests.support.servers import contents, flags, through_fsspec

ALL = ",".join(STRATEGIES)


def with_own_library(engine, folder):
    """The whole tensors of a checkpoint with a `ddp` layout, as bytes, with no code of ours."""
    if engine == "megatron":
        tensors = torch.load(folder / "plain.pt")
        assert tensors.pop("trainer")["step"] == 2
    elif engine == "dcp":
        entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items()
        tensors = {
            n: torch.empty(e.size, dtype=e.properties.dtype)
            for n, e in entries
            if hasattr(e, "size")
        }
        with warnings.catch_warnings(action="ignore"):
            dcp.load(tensors, checkpoint_id=folder)
    else:
        load = torch.load if engine == "torch" else load_file
        tensors = {n: t for path in folder.glob("rank-*/*") for n, t in load(path).items()}
    return {
        name: tensor.flatten().view(torch.uint8).numpy().tobytes()
        for name, tensor in tensors.items()
    }


@pytest.mark.parametrize(
    ("engine", "strategies", "count"),
    [
        ("native,torch,safetensors", ALL, 15),
        ("dcp", ALL, 5),
        ("megatron", "async", 1),
        thorough("megatron", ALL, 3),
    ],
    ids=["files", "dcp", "megatron-async", "megatron"],
)
def test_every_strategy_saves_the_same_tensors_and_the_plain_library_reads_them(
    cli, engine, strategies, count
):
    options = (*MODEL, "--seed", 1, "--iterations", 1, "--keep-data", "--json", "--layout", "ddp")
    staging = ("--staging-dir", cli.folder / "staging")
    engines = ("--engine", engine)
    [reference] = cli("run", *options, "--strategy", "sync").json["cases"]
    expected = with_own_library("native", Path(reference["location"], "step-000002"))
    cases = cli("run", *options, *engines, "--strategy", strategies, *staging).json["cases"]
    assert len(cases) == count and len(expected) == 156
    folders = [Path(case["location"], "step-000002") for case in cases]
    if engine == "megatron":
        script = ROOT / "tests/support/megatron_load.py"
        subprocess.run([sys.executable, script, *folders], check=True, capture_output=True)
    for case, folder in zip(cases, folders, strict=True):
        assert with_own_library(case["config"]["engine"], folder) == expected, case["id"]
        stored = json.loads((folder / "manifest.json").read_text())["files"]
        assert sum(stored.values()) == case["saves"][1]["stored_bytes"] > case["payload_bytes"]
    assert not list(cli.folder.glob("staging/*"))


@pytest.mark.parametrize("name", ["s3", thorough("gcs"), thorough("fsspec")])
def test_engines_and_strategies_run_on_object_stores_and_print_one_comparison(cli, request, name):
    target = request.getfixturevalue("s3" if name == "fsspec" else name)
    target = through_fsspec(target) if name == "fsspec" else target
    sweep = ("--engine", "native,torch,dcp", "--strategy", "sync,async-process,staged")
    work = (
        "--workload",
        "llama-tiny",
        "--optimizer",
        "none",
        "--part-size",
        "5MiB",
        "--concurrency",
        2,
    )
    done = cli("run", *flags(target), *work, *sweep, *ONCE, "-o", "r.json")
    assert len(done.stdout.split("load MB/s\n")[1].split("\n\n")[0].splitlines()) == 1 + 9
    for case in json.loads((cli.folder / "r.json").read_text())["cases"]:
        put = sum(r["size_bytes"] for r in case["requests"] if r["op"] == "put")
        assert put >= case["payload_bytes"], case["id"]
        assert case["summary"]["read_amplification"] >= 1, case["id"]
        if case["config"]["client"] != "fsspec":  # That one reads far ahead.
            most = 2 if "dcp-staged" in case["id"] else 1.3
            assert case["summary"]["read_amplification"] < most, case["id"]
        assert bool(case["summary"]["download_s"]) == ("staged" in case["id"])
    assert contents(target) == {}


@pytest.mark.parametrize(
    "work",
    [
        thorough("mixtral-8x7b --scale 1e-6 --ranks 4 --ep 2 --optimizer none"),
        thorough("llama-tiny,mlperf-405b --scale 1e-6 --ranks 3 --world-size 256 --tp 2"),
        "mlperf-405b --scale 1e-6 --ranks 2 --interval 0",
        thorough("llama-tiny --scale 1e-4 --ranks 4 --pp 2 --layout rank0 --optimizer none"),
    ],
)
def test_odd_divisions_are_verified_in_every_engine(cli, work):
    engines = ("--engine", "native,torch,dcp,megatron,safetensors", "--strategy", "sync", "--json")
    cases = cli("run", "--workload", *work.split(), *engines, *ONCE).json["cases"]
    assert [case["loads"][0]["verified"] for case in cases] == [True] * max(len(cases), 5)
    subset = "subset" in {warning["code"] for warning in cases[0]["warnings"]}
    assert subset == ("mlperf" in work)


def test_safetensors_maps_its_files_or_reads_them_as_it_is_told(cli, s3):
    log = cli.folder / "trace"
    strace = [program("strace"), "-f", "-y", "--seccomp-bpf", "-o", log, "-e", "mmap,pread64"]
    sweep = ("--engine", "safetensors", "--safetensors-load", "mmap,read", "--strategy", "sync")
    done = cli("run", "--target", ".", *flags(s3), *TINY, *ONCE, *sweep, "--json", under=strace)
    assert [case["id"].partition("-r2-")[2] for case in done.json["cases"]] == [
        f"safetensors-load-{how}" for how in ("mmap", "read", "read")
    ]
    reads = re.findall(r"pread64\(\d+<.*?load-(\w+)/.*?safetensors>", log.read_text())
    assert set(reads) == {"read"} and "has no file system" in done.stderr
