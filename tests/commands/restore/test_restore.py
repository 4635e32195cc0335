import os
import shutil
from pathlib import Path

import pytest
from msgspec import structs

from ckptbench.checkpoints.manifest import decode_manifest, encode_manifest
from tests.support.command import ONCE, TINY, Ckptbench
from tests.support.proxy import proxied
from tests.support.servers import flags, reach

ONE, OTHER = "rank-00000/medium-00003.safetensors", "rank-00001/medium-00003.safetensors"


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    options = ("--size-per-rank", "13MiB", "--strategy", "async", "--iterations", 1, "--ranks", 2)
    with Ckptbench(tmp_path_factory.mktemp("kept")) as cli:
        return cli("run", *options, "--keep-data", "--json").json["cases"][0]["location"]


@pytest.fixture
def copy(kept, tmp_path):
    return Path(shutil.copytree(kept, tmp_path / "run" / "moved é"))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def swap(step):
    os.rename(step / ONE, step / "aside")
    os.rename(step / OTHER, step / ONE)
    os.rename(step / "aside", step / OTHER)


def test_the_newest_committed_step_is_verified_and_nothing_is_written(cli, copy):
    (copy / "step-000003").mkdir()
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    done = cli("restore", copy.parent, "--json")
    [case] = done.json["cases"]
    assert [(load["step"], load["verified"]) for load in case["loads"]] == [(2, True)]
    assert case["saves"] == [] and "step 3 is skipped" in done.stderr
    assert before == {path: path.stat().st_mtime_ns for path in copy.rglob("*")}


def test_a_step_can_be_chosen(cli, copy):
    assert "Verified: step 1." in cli("restore", copy, "--from-step", 1).stdout
    assert "Verified: step 1." in cli("restore", f"{copy}/step-000001/").stdout


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda step: flip(step / ONE, -1), [ONE]),
        (lambda step: flip(step / ONE, 4000), [ONE]),
        (lambda step: os.truncate(step / ONE, 5000), [ONE]),
        (lambda step: os.truncate(step / ONE, 2**21), [ONE]),
        (lambda step: os.remove(step / OTHER), [OTHER]),
        (swap, [ONE, OTHER]),
        (lambda step: shutil.copy(step.with_name("step-000001") / ONE, step / ONE), [ONE]),
        (lambda step: flip(step / "manifest.json", -200), ["manifest.json"]),
    ],
    ids=["flipped", "header", "short", "long", "missing", "swapped", "stale", "manifest"],
)
def test_damage_exits_4_and_names_the_file(cli, copy, damage, named):
    damage(copy / "step-000002")
    stderr = cli("restore", copy, code=4).stderr
    assert all(name in stderr for name in named) and "medium-00004" not in stderr


def test_what_cannot_be_restored_is_refused(cli, copy):
    assert "no checkpoint" in cli("restore", "absent", code=2).errors[0]
    assert "has no step 9" in cli("restore", copy, "--from-step", 9, code=2).errors[0]
    assert "cannot be resharded" in cli("restore", copy, "--ranks", 3, code=2).errors[0]
    assert not (cli.folder / "absent").exists()


@pytest.mark.parametrize("name", ["s3", "gcs"])
def test_a_bucket_is_only_read(cli, request, name):
    target = request.getfixturevalue(name)
    run = cli("run", *flags(target), *TINY, *ONCE, "--strategy", "sync", "--keep-data", "--json")
    with proxied(target) as proxy:
        cli("restore", run.json["cases"][0]["location"], *reach(proxy.target))
    assert {line.split()[0] for line in proxy.seen} <= {"GET", "HEAD"}


@pytest.mark.parametrize("engine", ["native", "dcp"])
def test_a_manifest_whose_plan_and_files_disagree_or_that_is_zeroed_is_damaged(cli, engine):
    options = (
        "--workload",
        "gb",
        *ONCE,
        "--size-per-rank",
        "2MiB",
        "--engine",
        engine,
        "--strategy",
        "sync",
    )
    [case] = cli("run", *options, "--keep-data", "--json").json["cases"]
    path = Path(case["location"], "step-000001/manifest.json")
    manifest = decode_manifest(path.read_bytes(), "")
    [group] = manifest.work.groups
    for groups in ((), (structs.replace(group, size_bytes=4),)):
        manifest.work = structs.replace(manifest.work, groups=groups)
        path.write_bytes(encode_manifest(manifest))
        assert "list of files disagree" in cli("restore", path, code=4).errors[0]
    for size in (1000, 1001):
        path.write_bytes(bytes(size))
        assert cli("restore", path, code=4).errors[0].endswith("holds only zero bytes")
