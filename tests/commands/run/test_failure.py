"""Each fault gives one clear message and the right exit code, and leaves nothing behind."""

import json
import os
import signal
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from msgspec import structs

from ckptbench.runner.sandbox import free_port
from tests.support.command import ONCE, TINY
from tests.support.needs import server, tmpfs
from tests.support.proxy import proxied, s3_error
from tests.support.servers import contents, flags, open_uploads, with_options

both = pytest.mark.parametrize("strategy", ["sync", "async"])
ENDLESS = (*TINY, "--iterations", 100_000, "--keep-last", 2, "--json")


def endless(cli, target, *options):
    running = cli.start("run", *flags(target), *ENDLESS, *options)
    running.wait_for("save 3:")
    return running


@both
@pytest.mark.parametrize(
    ("number", "words"),
    [(signal.SIGKILL, "rank 1 died: it was killed by SIGKILL"), (signal.SIGSTOP, "rank 1 hung")],
)
def test_a_killed_or_stopped_rank_is_named(cli, local, strategy, number, words):
    Path(local.place, "thesis.txt").write_text("mine")
    running = endless(cli, local, "--strategy", strategy, "--ranks", 3, "--hang-timeout", 3)
    running.rank(1).send_signal(number)
    [error] = running.finish(3).errors
    assert words in error and "Traceback" not in running.stderr
    assert running.json["status"] == "failed" and len(running.json["cases"][0]["saves"]) >= 3
    assert contents(local) == {"thesis.txt": 4} and os.listdir(local.place) == ["thesis.txt"]
    running.assert_nothing_left()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_the_partial_result_and_cleans_up(cli, local, number, code):
    running = endless(cli, local, "-o", "partial.json")
    running.popen.send_signal(number)
    running.finish(code).assert_nothing_left()
    result = json.loads((cli.folder / "partial.json").read_text())
    assert (result["status"], result["exit_code"]) == ("interrupted", code)
    assert [len(case["saves"]) >= 3 for case in result["cases"]] == [True]
    assert os.listdir(local.place) == []


def test_ranks_and_the_sandbox_end_when_their_parent_is_killed(cli):
    running = cli.start("run", "--backend", "s3", *ENDLESS)
    running.wait_for("save 2:")
    running.rank(0).suspend()
    running.popen.kill()
    running.assert_nothing_left()


def test_an_interrupted_upload_is_aborted_and_committed_steps_are_kept(cli, s3):
    reached, release = threading.Event(), threading.Event()

    def hold(request):
        if "step-000002" in request.url and "partNumber=2" in request.url:
            reached.set()
            release.wait()

    big = ("--workload", "gb", "--size-per-rank", "11MiB", "--part-size", "5MiB", "--keep-data")
    with proxied(s3, hold) as proxy:
        running = cli.start("run", *flags(proxy.target), *big, "--strategy", "async")
        assert reached.wait(60) and open_uploads(s3)
        running.popen.terminate()
        running.finish(143)
        release.set()
    assert open_uploads(s3) == []
    assert {key.split("/")[2] for key in contents(s3) if "step" in key} == {"step-000001"}


@both
def test_a_disk_that_fills_during_the_run(cli, tmp_path, strategy):
    with tmpfs(tmp_path / "small", "64m") as folder:
        options = ("--target", folder, *TINY, "--iterations", 100, "--interval", "50ms")
        running = cli.start("run", *options, "--strategy", strategy)
        running.wait_for("save 2:")
        with (folder / "filler").open("wb", 0) as filler:
            filler.write(bytes(64 << 20))
        [error] = running.finish(3).errors
        assert "No space left on device" in error and "rank" in error
        assert os.listdir(folder) == ["filler"]


def test_a_case_that_cannot_fit_is_refused_and_the_others_run(cli, tmp_path):
    with tmpfs(tmp_path / "small", "16m") as folder:
        options = ("--workload", "gb", "--size-per-rank", "64MiB,1MiB,9TiB", "--strategy", "sync")
        done = cli("run", "--target", folder, *options, *ONCE, "--json", code=2)
    assert "not enough space" in done.errors[0] and "not enough memory" in done.errors[1]
    [ran] = [case for case in done.json["cases"] if case["status"] == "ok"]
    assert {"cached-read", "not-durable"} <= {warning["code"] for warning in ran["warnings"]}


def test_a_writers_error_fails_only_its_case_and_does_not_wait_for_the_interval(cli, s3):
    def refuse(request):
        if request.method == "PUT" and "-async-" in request.url and "rank-00001" in request.url:
            return s3_error(403, "AccessDenied")
        return None

    with proxied(s3, refuse) as proxy:
        sweep = ("--strategy", "async", "--interval", "1h", "--ranks", "2,1", "--json")
        running = cli.start("run", *flags(proxy.target), *TINY, *sweep, "--verbose")
        running.wait_for("[2/2]")
        running.popen.terminate()
        failed, _ = running.finish(143).json["cases"]
    assert failed["exit_code"] == 3 and failed["error"].startswith("rank 1: cannot put s3://")
    assert "AccessDenied" in failed["traceback"] and "Traceback" in running.stderr


def test_data_that_comes_back_wrong_stays_as_evidence(cli, s3):
    def flip(request):
        if request.method == "GET" and "rank-00001" in request.url:
            answer = request.forward()
            return replace(answer, body=answer.body[:-1] + bytes([answer.body[-1] ^ 1]))
        return None

    with proxied(s3, flip) as proxy:
        done = cli("run", *flags(proxy.target), *TINY, "--strategy", "async", "--json", code=4)
    [case] = done.json["cases"]
    assert "rank-00001/" in case["error"] and f"kept as evidence: {case['location']}" in done.stderr
    assert [load["verified"] for load in case["loads"]] == [False]
    assert case["summary"]["load_mb_s"] is None
    assert sum(key.endswith("manifest.json") for key in contents(s3)) == 6


def test_wrong_credentials_are_refused_and_never_shown(cli, s3):
    server("minio")  # moto takes any credentials.
    done = cli(
        "run", *flags(with_options(s3, secret_access_key="hunter2hunter2")), "--json", code=2
    )
    [error] = done.errors
    assert "credentials" in error and "hunter2" not in done.stdout + done.stderr


@pytest.mark.parametrize("name", ["s3", "gcs"])
def test_a_missing_bucket_is_refused_and_not_created(cli, request, name):
    target = request.getfixturevalue(name)
    target = structs.replace(target, place=target.place.replace("tests", "absent"))
    [error] = cli("run", *flags(target), code=2).errors
    assert "the bucket 'absent' does not exist" in error
    assert not (cli.folder / "results").exists()


def test_a_store_that_is_down_is_a_storage_error(cli):
    endpoint = f"http://127.0.0.1:{free_port()}"
    [error] = cli("run", "--target", "s3://bucket", "--endpoint-url", endpoint, code=3).errors
    assert endpoint in error


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_without_a_gpu_is_an_error(cli, local):
    assert "no GPU" in cli("run", *flags(local), "--device", "cuda", code=2).errors[0]
    assert os.listdir(local.place) == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--strategy", "asnyc"), "did you mean 'async'"),
        (("--ranks", "0"), "--ranks: 0 is not between"),
        (("-o", "result.xlsx"), "must end in"),
        (("-o", "/proc/version/r.json"), "is not a folder"),
        (("--target", "/proc/version"), "cannot be used"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, options, words):
    [error] = cli("run", *options, code=2).errors
    assert words in error and not list(cli.folder.glob("[!.]*"))
