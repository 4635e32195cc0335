"""`--client`: obstore and AWS's connector, in whole runs and under faults."""

import os
import re
from dataclasses import replace
from unittest import mock

import pytest

from ckptbench.errors import StorageError
from ckptbench.transfer.extents import Extent, PlainMemory
from ckptbench.units import MIB
from tests.support.command import MODEL, ONCE, TINY
from tests.support.needs import program, thorough
from tests.support.proxy import Answer, first, proxied, s3_error
from tests.support.servers import contents, flags, open_uploads, reach, store_at

DATA = os.urandom(11 * MIB)
CLIENTS = ["obstore", "s3torchconnector"]


def is_upload(request):
    return len(request.body) > 100_000


def is_download(request):
    return "range" in map(str.lower, request.headers)


def round_trip(target, client, rule):
    settings = {"backend": target.backend, "client": client, "hang_timeout_s": 12}
    with (
        mock.patch.dict(os.environ),
        proxied(target, rule) as proxy,
        store_at(proxy.target, part_size_bytes=5 * MIB, **settings) as store,
    ):
        back = bytearray(len(DATA))
        store.write([Extent("file", PlainMemory(memoryview(DATA)), 0, len(DATA))])
        store.read([Extent("file", PlainMemory(memoryview(back)), 0, len(DATA))])
    assert back == DATA and contents(target) == {"file": len(DATA)}


FAULTS = {
    "503 burst": (is_upload, s3_error(503, "SlowDown")),
    "500 on a read": (is_download, s3_error(500, "InternalError")),
    "reset in an upload": (is_upload, Answer(None)),
    "reset in mid-body": (is_download, lambda request: replace(request.forward(), cut_at=1000)),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("way", ["obstore-s3", "obstore-gcs", "s3torchconnector-s3"])
def test_a_passing_fault_ends_in_the_right_bytes(request, way, fault):
    (client, place), (matches, answer), hits = way.split("-"), FAULTS[fault], []

    def spoil(seen):
        hits.append(seen)
        return answer(seen) if callable(answer) else answer

    round_trip(request.getfixturevalue(place), client, first(2, matches, spoil))
    assert len(hits) == 2


@pytest.mark.parametrize("client", CLIENTS)
def test_refused_credentials_are_named_and_leave_nothing(s3, client):
    with pytest.raises(StorageError, match=r"refused (the )?credentials"):
        round_trip(s3, client, first(99, is_upload, s3_error(403, "AccessDenied")))
    assert contents(s3) == {} and open_uploads(s3) == []


@pytest.mark.parametrize("client", CLIENTS)
def test_a_short_body_is_never_taken_for_the_data(s3, client):
    def shorten(request):
        answer = request.forward()
        return replace(answer, body=answer.body[:-5])

    with pytest.raises(StorageError, match="cannot get"):
        round_trip(s3, client, first(99, is_download, shorten))


def test_clients_sweep_and_those_that_hide_requests_say_so(cli, s3):
    options = (*flags(s3), *TINY, *ONCE, "--strategy", "sync", "--json")
    cases = cli("run", *options, "--client", "boto3,obstore,s3torchconnector").json["cases"]
    assert [case["id"].partition("-r2-")[2] for case in cases] == [
        f"client-{name}" for name in ("boto3", *CLIENTS)
    ]
    hides = ["uncounted-retries" in {w["code"] for w in case["warnings"]} for case in cases]
    assert hides == [False, True, True] and contents(s3) == {}


@pytest.mark.parametrize(
    ("client", "engine", "strategy"),
    [
        ("s3torchconnector", "dcp", "async"),
        ("s3torchconnector", "torch", "sync"),
        thorough("s3torchconnector", "dcp", "async-process"),
        thorough("s3torchconnector", "native", "async-process"),
        thorough("s3torchconnector", "dcp", "staged"),
        thorough("obstore", "dcp", "sync"),
        thorough("obstore", "torch", "async-process"),
    ],
)
def test_what_a_client_saved_the_default_one_restores(cli, s3, client, engine, strategy):
    stack = ("--client", client, "--engine", engine, "--strategy", strategy)
    [case] = cli("run", *flags(s3), *MODEL, *ONCE, *stack, "--keep-data", "--json").json["cases"]
    [restored] = cli("restore", case["location"], *reach(s3), "--json").json["cases"]
    usual = "lean" if engine == "native" else "boto3" if strategy == "staged" else "fsspec"
    assert (case["config"]["client"], restored["config"]["client"]) == (client, usual)
    assert case["loads"][0]["verified"] and restored["loads"][0]["verified"]


def test_a_custom_endpoint_never_falls_through_to_aws(cli, s3, tmp_path):
    """Even the ranks' first requests go to the endpoint, whatever the variables say."""
    log = tmp_path / "calls"
    under = (
        program("strace"),
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,sendto,sendmmsg",
        "-s99",
        "-o",
        log,
    )
    stack = ("--client", ",".join(CLIENTS), "--engine", "dcp", "--strategy", "sync", "--ranks", 1)
    elsewhere = {"AWS_ENDPOINT_URL_S3": "http://127.0.0.2:9"}
    cli("run", *flags(s3), *TINY, *ONCE, *stack, under=under, env=elsewhere)
    # torch asks the resolver, on port 53, for the name of 127.0.0.1.
    reached = re.findall(r'htons\((?!53\))\d+\), sin_addr=inet_addr\("(.*?)"', log.read_text())
    assert set(reached) == {"127.0.0.1"} and r"\tamazonaws" not in log.read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--client", "google"), "--client google cannot reach s3"),
        (("--client", "s3torchconnector", "--storage-option", "sse=AES256"), "storage option sse"),
        (("--client", "obstore", "--engine", "safetensors"), "engine's own I/O"),
    ],
)
def test_what_a_client_cannot_do_is_refused_by_name(cli, options, cause):
    [error] = cli("plan", "--target", "s3://bucket", "--strategy", "sync", *options, code=2).errors
    assert cause in error
