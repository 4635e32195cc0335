"""`restore` of files that ckptbench did not write."""

import json
import os
import pickle
import subprocess
import zlib

import pytest
import torch

from ckptbench import load_results
from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.figures.traffic import delivered_bytes
from ckptbench.analysis.warnings import WARNINGS
from ckptbench.backends.meter import Meter
from ckptbench.commands.restore.existing.page import page
from ckptbench.commands.restore.existing.plan import held_by_a_rank
from ckptbench.planning.config import Config
from ckptbench.planning.targets import Target
from ckptbench.probe.pagecache import mount_of
from ckptbench.rank.existing.files import Files
from ckptbench.rank.existing.memory import Memory, end_of, place
from ckptbench.rank.existing.source import Source
from ckptbench.report.formats.markdown import to_markdown
from ckptbench.transfer.store import open_store
from ckptbench.workloads.pieces import split
from tests.support import needs, servers
from tests.support.jobs import bytes_in
from tests.support.models import (
    dcp_checkpoint,
    read_only_and_counted,
    safetensors_model,
    upload,
    weights,
)
from tests.support.needs import thorough
from tests.support.results import make_case, make_result

MAKERS = {"safetensors": safetensors_model, "dcp": dcp_checkpoint}
ONE_LOAD = ("--iterations", 1)


def by_way(done):
    return {case["config"]["safetensors_load"]: case for case in done.json["cases"]}


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("how", ["library", "mapped", "bytes", "dcp"])
def test_each_rank_holds_the_tensors_that_were_saved_or_its_slice(tmp_path, how, parts):
    folder = MAKERS["dcp" if how == "dcp" else "safetensors"](tmp_path / "model", width=32)
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    store = open_store(Target(name="", backend="local", place=str(folder)), Config(), Meter())
    files = Files(Source(store), sizes, uses_safetensors=how == "library")
    pieces = files.pieces() if how == "library" else list(split(files.pieces(), 1000))
    for position in range(parts):
        placed = place(pieces, position, parts)
        memory = Memory(end_of(placed))
        files.prepare(placed, memory)
        files.load(placed, memory, is_mapped=how == "mapped")
        for name, whole in weights(width=32).items():
            own = [memory.tensor(each) for each in placed if each.box.name.endswith(name)]
            if whole.dim() == 2:
                whole = whole.chunk(parts, dim=int("down_proj" in name))[position]
            assert torch.equal(torch.cat(own) if whole.dim() else own[0], whole), name
        last = placed[-1]
        held = memory.bytes[last.start : last.end].numpy().tobytes()
        assert memory.checksum(last, 0) == zlib.crc32(held)


@pytest.mark.parametrize("kind", MAKERS)
def test_with_no_option_each_way_that_applies_is_measured_and_nothing_changes(cli, kind):
    folder = MAKERS[kind](cli.folder / "run/checkpoint-20")
    MAKERS[kind](cli.folder / "run/checkpoint-10", layers=3)
    before = snapshot(cli.folder / "run")
    done = cli("restore", "run", "--ranks", 3, "-o", "r.json", "-o", "r.html", "-o", "r.csv")
    assert snapshot(cli.folder / "run") == before
    cases = json.loads((cli.folder / "r.json").read_text())["cases"]
    ways = {"read", "prefetch", "share"} | ({"mmap"} if kind == "safetensors" else set())
    assert {case["config"]["safetensors_load"] for case in cases} == ways
    assert f"{3 * len(ways)} loads will read about" in done.stderr
    assert done.stdout.startswith("3 ranks can load") and "agree by checksum" in done.stdout
    assert "verified" not in done.stdout.lower()
    for case in cases:
        assert case["payload_bytes"] == bytes_in(folder) and case["config"]["engine"] == kind
        assert [(load["agree"], load["verified"]) for load in case["loads"]] == [(True, False)] * 3
        if mount_of(str(folder)).filesystem == "ext4":
            assert case["summary"]["read_times_payload"] == pytest.approx(1, abs=0.1), case["id"]
            assert case["summary"]["shares_cache"] == (not case["id"].endswith("share"))
    conclusions = cli("compare", "r.json", "--json").json["conclusions"]
    assert {each["setting"] for each in conclusions} == {"safetensors_load"}
    cli("gate", "r.json", "--budget", "load_s<=60s")


@pytest.mark.parametrize(
    ("kind", "tp"), [("safetensors", 1), ("dcp", 2), thorough("safetensors", 2)]
)
def test_a_buckets_traffic_is_what_the_server_sent_and_needs_no_write(cli, s3, kind, tp):
    folder = MAKERS[kind](cli.folder / "model")
    upload(folder, s3)
    for way in ("read", "share"):
        with read_only_and_counted(s3) as proxy:
            options = ("--ranks", 4, "--tp", tp, "--safetensors-load", way, *ONE_LOAD, "--json")
            case = by_way(cli("restore", s3.place, *servers.reach(proxy.target), *options))[way]
        [load] = case["loads"]
        assert load["read_bytes"] == pytest.approx(proxy.sent_bytes, rel=0.02)
        rate = load["read_bytes"] / load["load_s"] / 1e6
        assert case["summary"]["read_mb_s"] == pytest.approx(rate)
        assert all(seen.startswith(("GET", "HEAD")) for seen in proxy.seen)
        if kind == "safetensors" and (tp == 1 or way == "share"):
            copies = 1 if way == "share" else 4
            assert proxy.sent_bytes == pytest.approx(copies * bytes_in(folder), rel=0.01)


def test_a_hub_cache_of_links_loads_from_a_read_only_mount(cli):
    needs.root()
    blobs = safetensors_model(cli.folder / "cache/blobs")
    (links := cli.folder / "cache/snapshots/abc").mkdir(parents=True)
    for blob in blobs.iterdir():
        (links / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (mount := cli.folder / "mount").mkdir()
    subprocess.run(["mount", "--bind", "-o", "ro", cli.folder / "cache", mount], check=True)
    try:
        cases = by_way(cli("restore", mount, "--tp", 2, *ONE_LOAD, "--json"))
    finally:
        subprocess.run(["umount", "--lazy", mount], check=True)
    assert len(cases) == 4 and cases["mmap"]["payload_bytes"] == bytes_in(blobs)
    assert cases["share"]["loads"][0]["needed_bytes"] == pytest.approx(bytes_in(blobs), rel=0.01)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_pickle_runs(cli):
    dcp_checkpoint(cli.folder / "dcp", extra=Payload(), layers=1)
    torch.save({"x": Payload(), "y": torch.ones(2**20)}, cli.folder / "dcp/optimizer.pt")
    cli("restore", "dcp", *ONE_LOAD)
    cli("restore", "dcp/optimizer.pt", *ONE_LOAD)
    (cli.folder / "dcp/.metadata").write_bytes(pickle.dumps(Payload()))
    assert ".metadata: it cannot be parsed" in cli("restore", "dcp", code=4).stderr
    assert not (cli.folder / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "name", "harm", "cause"),
    [
        ("safetensors", "model-00002-of-00002.safetensors", "truncate -s -1", "is cut off"),
        ("safetensors", "model-00002-of-00002.safetensors", "rm", "is missing"),
        ("dcp", "__0_1.distcp", "truncate -s -1", "is cut off"),
        ("dcp", "__0_1.distcp", "rm", "is missing"),
        ("dcp", ".metadata", "rm", "is missing"),
    ],
)
def test_a_damaged_file_is_named(cli, kind, name, harm, cause):
    subprocess.run([*harm.split(), MAKERS[kind](cli.folder / "model") / name], check=True)
    assert f"{name}: it {cause}" in cli("restore", "model", "--ranks", 2, code=4).stderr


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_a_cut_or_empty_torch_file_is_named_and_nothing_is_loaded(cli, request, place):
    (folder := cli.folder / "model").mkdir()
    for name in ("model.pt", "optimizer.pt", "scheduler.pt"):
        torch.save(weights(width=32), folder / name)
    os.truncate(folder / "model.pt", int(0.6 * (folder / "model.pt").stat().st_size))
    os.truncate(folder / "optimizer.pt", 0)
    where = ["model"]
    if place == "bucket":
        upload(folder, s3 := request.getfixturevalue("s3"))
        where = [s3.place, *servers.reach(s3)]
    done = cli("restore", *where, "--ranks", 2, code=4)
    assert "2 bad files" in done.stderr and "agree" not in done.stdout
    assert "model.pt: it is cut off" in done.stderr and "optimizer.pt: it is empty" in done.stderr
    cli("restore", f"{where[0]}/optimizer.pt", *where[1:], code=4)


def test_a_pass_says_which_files_could_not_be_checked(cli):
    (folder := cli.folder / "model").mkdir()
    torch.save(weights(width=32), folder / "optimizer.pt")
    once = ("--safetensors-load", "read", *ONE_LOAD)
    assert "No checkpoint file is cut off" in cli("restore", "model", *once).stdout
    (folder / "model.gguf").write_bytes(b"GGUF" + os.urandom(999))
    text = cli("restore", "model", *once).stdout
    assert "Not checked for truncation: 1 file" in text and "No checkpoint file is" not in text


def test_the_first_load_of_plain_files_counts_what_the_kernel_fetched(cli):
    if mount_of(str(cli.folder)).filesystem != "ext4":
        pytest.skip("the kernel counts the reads of a disk")
    torch.save(weights(width=32), cli.folder / "model.pt")
    options = ("--safetensors-load", "mmap", *ONE_LOAD, "--json")
    [load] = by_way(cli("restore", "model.pt", *options))["mmap"]["loads"]
    assert load["delivered_bytes"] == load["ranks"][0]["device_read_bytes"] > 0


@pytest.mark.parametrize("asked", [(), thorough(("--safetensors-load", "read"))], ids=str)
def test_one_load_past_the_traffic_limit_is_refused(cli, asked):
    (cli.folder / "model").mkdir()
    with open(cli.folder / "model/weights.bin", "wb") as file:
        file.truncate(2 * 2**40)
    done = cli("restore", "model", *asked, code=2)
    assert "--most-traffic 2048GiB allows that" in done.errors[0]
    assert "to stay within" not in done.stderr


@pytest.mark.parametrize("hides_it", [False, True])
def test_a_file_that_changes_meanwhile_is_named(cli, hides_it):
    file = safetensors_model(cli.folder / "model") / "model-00001-of-00002.safetensors"
    change = f"head -c 16 /dev/urandom | dd of={file} bs=1 seek=99999 conv=notrunc"
    if hides_it:
        mark = cli.folder / "time"
        change = f"touch -r {file} {mark}; {change}; touch -r {mark} {file}"
    done = cli("restore", "model", "--between", change, code=4)
    cause = "rank 0 got other bytes" if hides_it else "it changed while it was loaded"
    assert f"{file.name}: {cause}" in done.stderr and "fastest" not in done.stdout


def test_a_model_larger_than_memory_passes_through_bounded_buffers(cli):
    (cli.folder / "model").mkdir()
    size_bytes = 2 * 2**30
    header = {"w": {"dtype": "F32", "shape": [2**15, 2**14], "data_offsets": [0, size_bytes]}}
    with open(cli.folder / "model/model.safetensors", "wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size_bytes)
    (cli.folder / "scarce.py").write_text(
        "from ckptbench.commands.restore.existing import plan\nplan._RESIDENT_SHARE = 0\n"
        "from ckptbench.__main__ import main\nmain()"
    )
    options = ("--ranks", 2, "--safetensors-load", "mmap,share", *ONE_LOAD, "--json")
    for case in cli("restore", "model", *options, module="scarce", cold=True).json["cases"]:
        assert case["is_bounded"] and case["loads"][0]["needed_bytes"] == 2 * size_bytes
        assert all(r["peak_host_bytes"] - r["idle_host_bytes"] < 2**30 for r in case["ranks"])


def test_the_stated_traffic_bounds_the_ways_that_nobody_asked_for(cli):
    size_bytes = bytes_in(safetensors_model(cli.folder / "model"))
    done = cli("restore", "model", "--most-traffic", f"{int(2.5 * size_bytes)}B", "--json")
    assert sum(len(case["loads"]) for case in done.json["cases"]) == 2
    assert "--most-traffic allows more" in done.stderr
    assert "--from-step is for" in cli("restore", "model", "--from-step", 1, code=2).errors[0]


def test_it_loads_onto_gpus(cli):
    safetensors_model(cli.folder / "model", layers=1)
    options = ("--ranks", 2, *ONE_LOAD, "--json")
    cases = cli("restore", "model", *options, module="tests.support.standin").json["cases"]
    assert {rank["device"][:4] for case in cases for rank in case["ranks"]} == {"cuda"}


def test_a_run_with_replicas_sweeps_the_ways_and_tells_its_traffic(cli, s3):
    work = ("--workload", "llama-tiny", "--scale", 0.1, "--layout", "ddp", "--ranks", 3)
    work += ("--engine", "safetensors", "--strategy", "sync", *ONE_LOAD, "--warmup", 0, "--json")
    on_a_folder = by_way(cli("run", *work, "--safetensors-load", "prefetch,share"))
    assert [case["loads"][0]["verified"] for case in on_a_folder.values()] == [True, True]
    ways = ("--safetensors-load", "read,share", "--client", "boto3")
    on_s3 = by_way(cli("run", *work, *servers.flags(s3), *ways))
    copies = {way: case["summary"]["read_times_payload"] for way, case in on_s3.items()}
    assert copies == pytest.approx({"read": 3, "share": 1}, rel=0.02)


def test_started_inside_the_model_it_writes_no_result_there(cli):
    before = snapshot(model := safetensors_model(cli.folder / "model"))
    options = ("--safetensors-load", "read", *ONE_LOAD)
    done = cli("restore", ".", *options, under=("env", "-C", model))
    assert snapshot(model) == before and "give -o FILE.json" in done.stderr


@pytest.mark.parametrize("has_training_state", [False, True])
def test_only_a_model_gets_the_settings_of_inference_servers(has_training_state):
    cases = [
        make_case(id=way, engine="safetensors", safetensors_load=way, saves=[], loads=[seconds] * 3)
        for way, seconds in (("read", 1), ("mmap", 5))
    ]
    for case in cases:
        case.is_of_users_files, case.has_training_state = True, has_training_state
    text = to_markdown(page(case_runs([make_result(*cases)])))
    assert "the fastest load method" in text and ("vLLM" in text) != has_training_state


def test_tp_slices_tensors_and_leaves_plain_files_whole():
    assert held_by_a_rank({"a.safetensors": 80, "__0_0.distcp": 16, "b.gguf": 100}, 8) == 112


def test_a_load_of_another_users_files_is_not_called_cold_unless_it_is_counted(cli):
    needs.root()
    for path in safetensors_model(cli.folder / "model").iterdir():
        os.chown(path, 65534, 65534)
    unprivileged = ("setpriv", "--bounding-set=-fowner,-dac_override")
    options = ("--safetensors-load", "read", *ONE_LOAD, "-o", "r.json")
    cli("restore", "model", *options, under=unprivileged)
    [case] = load_results(cli.folder / "r.json")[0].cases
    assert case.storage.cache == "unchecked"
    [load] = case.loads
    case.storage.filesystem, load.ranks[0].device_read_bytes = "lustre", 0
    load.delivered_bytes = delivered_bytes(load.ranks, case.config, case.storage, [0])
    assert load.delivered_bytes is None
    [warning] = WARNINGS["cached-read"].found_in(case)
    assert "another user's" in warning.message
