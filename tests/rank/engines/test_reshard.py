from pathlib import Path

import pytest

from tests.support.command import MODEL, ONCE, TINY
from tests.support.needs import thorough
from tests.support.servers import flags, reach

KEEP = (*ONCE, "--strategy", "sync", "--keep-data", "--json")


FEWER = ("--ranks", 4, "--tp", 2), ("--ranks", 3)
MORE = ("--ranks", 2), ("--ranks", 4, "--tp", "1,4")


@pytest.mark.parametrize(
    ("engine", "saved", "loading"),
    [
        ("native", *FEWER),
        ("native", *MORE),
        ("dcp", *FEWER),
        thorough("dcp", *MORE),
        thorough("megatron", *FEWER),
    ],
)
def test_other_ranks_restore_exactly(cli, local, s3, engine, saved, loading):
    target = s3 if engine != "megatron" and "--tp" in saved else local
    [case] = cli("run", *flags(target), *MODEL, "--engine", engine, *saved, *KEEP).json["cases"]
    done = cli("restore", case["location"], *reach(target), *loading, "--json")
    for restored in done.json["cases"]:
        [load] = restored["loads"]
        assert load["verified"] and len(load["ranks"]) == loading[1]
        assert load["read_bytes"] > load["needed_bytes"] >= case["payload_bytes"]


def test_native_reads_little_more_than_it_needs_and_names_the_saved_file(cli):
    [case] = cli("run", "--workload", "llama-tiny", "--ranks", 4, *KEEP).json["cases"]
    assert "reads 1.00× the bytes needed" in cli("restore", case["location"], "--ranks", 3).stdout
    path = Path(case["location"], "step-000001/rank-00002/model.safetensors")
    good = path.read_bytes()
    for index in (20, len(good) - 1):
        path.write_bytes(good[:index] + bytes([good[index] ^ 1]) + good[index + 1 :])
        assert "rank-00002/model" in cli("restore", case["location"], "--ranks", 3, code=4).stderr


@pytest.mark.parametrize("options", [TINY, (*MODEL, "--engine", "torch")])
def test_what_cannot_reshard_is_refused(cli, options):
    [case] = cli("run", *options, *KEEP).json["cases"]
    assert "cannot be resharded" in cli("restore", case["location"], "--ranks", 3, code=2).stderr
