"""Buckets that are mounted as folders."""

import json
import os
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from ckptbench.checkpoints.marker import MARKER, Marker, read_marker, write_marker
from tests.support.bucketmount import bucket_mount
from tests.support.command import MODEL, ONCE, TINY, wait_until
from tests.support.engines import PLAIN, engine_file
from tests.support.needs import program, root, thorough
from tests.support.servers import store_at

PARTS = ("--workload", "gb", "--size-per-rank", "6MiB", "--part-size", "1MiB", "--step-time", 0)


@pytest.mark.parametrize("engines", ["native,torch,dcp,safetensors,mine.py", thorough("megatron")])
def test_each_engine_runs_with_retention_and_says_what_was_adapted(cli, mountpoint, engines):
    engine_file(cli, PLAIN)
    sweep = ("--engine", engines, "--strategy", "sync", "--iterations", 1, "--keep-last", 1)
    done = cli("run", "--target", mountpoint.path, *PARTS, *sweep, "--json")
    for case in done.json["cases"]:
        assert case["loads"][0]["verified"] and len(case["storage"]["adaptations"]) == 2
    assert "read in order" in done.stderr and "cannot rename" in done.stderr
    assert os.listdir(mountpoint.below) == []


def test_a_mount_that_would_stage_files_sees_writes_in_order_and_one_open_for_a_load(cli):
    with bucket_mount(cli.folder / "bucket", "gcsfuse") as mount:
        sweep = ("--strategy", "async,staged", *ONCE)
        cli("run", "--target", mount.path, *PARTS, *sweep)
        assert mount.seen("out-of-order") == []
        opens = Counter(path for path in mount.seen("open") if path.endswith(".safetensors"))
        assert len(opens) == 4 and set(opens.values()) == {2}  # One of them is the eviction's.


@pytest.mark.parametrize("when", ["mid-save", thorough("before-commit")])
def test_a_drill_recovers(cli, mountpoint, when):
    drill = ("--steps", 4, "--save-every", 2, "--crash-at", 4, "--when", when, "--json")
    [case] = cli("drill", "--target", mountpoint.path, *PARTS, *drill).json["cases"]
    assert case["drill"]["verified"] and case["drill"]["faults"][0]["resumed_from_step"] == 2
    assert os.listdir(mountpoint.below) == []


def test_a_manifest_that_was_cut_off_never_committed_and_clean_removes_the_run(cli, mountpoint):
    options = ("--target", mountpoint.path, *TINY, "--iterations", 1, "--strategy", "sync")
    result = mountpoint.path / "result.json"
    cli("run", *options, "--keep-data", "-o", result)
    location = Path(json.loads(result.read_text())["cases"][0]["location"])
    manifest = (
        mountpoint.below / location.relative_to(mountpoint.path) / "step-000002/manifest.json"
    )
    next(location.parent.glob(".kept-*")).unlink()  # The crash would have come before that list.
    manifest.rename(f"{manifest}.tmp")
    manifest.write_text('{"format_')
    wait_until(lambda: (location / "step-000002/manifest.json").stat().st_size < 20)
    assert cli("restore", location, "--json").json["cases"][0]["loads"][0]["step"] == 1
    cli("clean", mountpoint.path, "--all", "--yes")
    assert os.listdir(mountpoint.below) == ["result.json"]


def test_a_marker_is_refreshed_and_can_be_read_half_way_through_that(mountpoint, mounted):
    marker = Marker.ours("1", keep=False)
    with store_at(mounted) as store:
        for _ in range(2):
            write_marker(store, marker)
        assert read_marker(store, "ckptbench-1") == marker
        stored = mountpoint.below / "ckptbench-1" / MARKER
        stored.rename(f"{stored}.tmp")
        assert read_marker(store, "ckptbench-1") == marker


def test_a_mount_that_forbids_deletes_is_refused_before_any_large_write(cli):
    with bucket_mount(cli.folder / "bucket", "no-delete") as mount:
        [error] = cli("run", "--target", mount.path, code=2).errors
        assert "does not allow deletes" in error and "--allow-delete" in error
        assert sum(path.stat().st_size for path in mount.below.rglob("*") if path.is_file()) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_on_a_frozen_mount_a_signal_ends_the_run_with_a_hint(cli, mountpoint, number):
    endless = ("--iterations", 100_000, "--keep-last", 1, "--strategy", "sync")
    running = cli.start("run", "--target", mountpoint.path, *TINY, *endless)
    running.wait_for("save 2:")
    mountpoint.server.send_signal(signal.SIGSTOP)
    running.popen.send_signal(number)
    if number == signal.SIGINT:
        running.wait_for("another Ctrl-C skips that")
        time.sleep(1.1)
        running.popen.send_signal(number)
    running.wait_for("ckptbench clean ")
    mountpoint.server.send_signal(signal.SIGCONT)  # The kernel holds a request that it has read.
    running.finish(128 + number)


def test_a_run_passes_on_s3fs(cli, s3):
    root()
    (mount := cli.folder / "mount").mkdir()
    keys = s3.options["access_key_id"], s3.options["secret_access_key"]
    env = os.environ | dict(zip(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), keys, strict=True))
    options = f"url={s3.endpoint_url},use_path_request_style"
    subprocess.run([program("s3fs"), "tests", mount, "-o", options], env=env, check=True)
    try:
        wait_until(lambda: os.path.ismount(mount))
        target = mount / s3.bucket_and_prefix()[1]
        [case] = cli(
            "run", "--target", target, *MODEL, *ONCE, "--strategy", "async", "--json"
        ).json["cases"]
        assert case["storage"]["filesystem"] == "fuse.s3fs" and case["loads"][0]["verified"]
        assert os.listdir(target) == []
    finally:
        subprocess.run(["umount", "--lazy", mount], check=True)
