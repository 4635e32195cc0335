from pathlib import Path

import pytest
from safetensors.torch import load_file

from ckptbench.rank.state.streampattern import BLOCK_BYTES
from tests.support.command import ONCE
from tests.support.servers import contents, flags

STREAM = ("--stream", "--step-time", "0", *ONCE)
FILE = "step-000002/rank-00001/large-00000.safetensors"


def test_files_are_streamed_to_every_backend_and_none_is_left(cli, target):
    size = ("--size-per-rank", "22MiB", "--part-size", "5MiB", "--concurrency", 2)
    [case] = cli("run", *flags(target), *STREAM, *size, "--json").json["cases"]
    assert case["config"]["strategy"] == "sync" and case["loads"][0]["verified"]
    assert 0 < case["summary"]["make_share"] <= 1 and 0 < case["summary"]["check_share"] <= 1
    assert "cpu-stall" not in [warning["code"] for warning in case["warnings"]]
    assert not contents(target)


def test_a_rank_holds_only_its_parts_in_flight(cli):
    size = ("--workload", "gb", "--size-per-rank", "512MiB", "--concurrency", 2, "--ranks", 1)
    [rank] = cli("run", *STREAM, *size, "--json").json["cases"][0]["ranks"]
    assert rank["peak_host_bytes"] - rank["idle_host_bytes"] < 100 * 2**20


@pytest.mark.parametrize(
    ("work", "files"),
    [
        ("mlperf-70b --scale 1e-5 --interval 0", 128),
        ("llama-tiny --scale 0.01 --layout rank0 --world-size 8", 2),
    ],
)
def test_a_few_ranks_write_the_whole_jobs_files_and_other_ranks_restore_them(cli, work, files):
    options = ("--workload", *work.split(), "--whole-job", "--ranks", 2, "--keep-data")
    [case] = cli("run", *STREAM, *options, "--json").json["cases"]
    paths = list(Path(case["location"]).glob("*/*/*.safetensors"))
    assert len(paths) == case["files"] == files
    tensors = [tensor for path in paths for tensor in load_file(path).values()]
    assert sum(tensor.nbytes for tensor in tensors) == case["payload_bytes"]
    assert "subset" not in [warning["code"] for warning in case["warnings"]]
    [again] = cli("restore", case["location"], "--ranks", 3, "--json").json["cases"]
    assert again["loads"][0]["needed_bytes"] == case["payload_bytes"]


def test_every_kind_of_damage_is_found(cli):
    size = ("--workload", "gb", "--size-per-rank", "1MiB", "--iterations", 2)
    [case] = cli("run", *STREAM, *size, "--keep-data", "--json").json["cases"]
    path = Path(case["location"], FILE)
    sound = path.read_bytes()
    for damaged, cause in (
        (sound[:-1] + bytes([sound[-1] ^ 1]), "rank1.large.0 differs at byte 1,048,575"),
        (sound[:8192] + sound[8192 + BLOCK_BYTES :][:4096] + sound[12288:], "differs at byte 4,09"),
        (sound.replace(b"F32", b"I32", 1), "its header differs"),
        (Path(str(path).replace("step-000002", "step-000001")).read_bytes(), "differs at byte"),
    ):
        path.write_bytes(damaged)
        assert cause in cli("restore", case["location"], code=4).stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--whole-job", "needs --stream"),
        ("--stream --engine torch", "needs --engine native"),
        ("--stream --strategy async", "needs --strategy sync"),
        ("--stream --data zeros", "needs --data random"),
        ("--workload mlperf-1t --ranks 64", "with --stream"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_out(cli, options, cause):
    assert cause in cli("run", *options.split(), code=2).stderr
