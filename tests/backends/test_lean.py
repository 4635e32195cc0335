"""The lean client: its TLS, its connections, and what it leaves to the SDK."""

import os
import re
import socket
import ssl
import threading
from contextlib import contextmanager, suppress

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from msgspec import structs

from ckptbench.errors import MissingError, RejectedError, StorageError, UnreachableError
from ckptbench.planning.targets import Target
from ckptbench.transfer.extents import Extent, PlainMemory
from ckptbench.units import MIB
from tests.support.command import ONCE, TINY, wait_until
from tests.support.proxy import Answer, first, proxied, s3_error
from tests.support.servers import flags, store_at, with_options
from tests.support.tls import private_ca, s3_over_https


def lean(target, **settings):
    store = store_at(target, backend=target.backend, client="lean", **settings)
    store.backend.failures = 2
    return store


def round_trip(store, size_bytes, key="a b+é/ü%20?#.bin"):
    data, back = os.urandom(size_bytes), bytearray(size_bytes)
    store.write([Extent(key, PlainMemory(memoryview(data)), 0, size_bytes)])
    store.read([Extent(key, PlainMemory(memoryview(back)), 0, size_bytes)])
    assert back == data


def test_it_signs_as_botocore_does(s3):
    seen, keys = [], Credentials("key", "secret", "token")
    options = {"access_key_id": "key", "secret_access_key": "secret", "session_token": "token"}

    def note(request):
        seen.append(request)
        return Answer(200 if request.method == "PUT" else 404, headers={"ETag": "1"})

    with proxied(with_options(s3, **options), note) as proxy, lean(proxy.target) as store:
        store.backend.upload_part("a b~+é=", "x/y", 2, memoryview(b"data"))
    ours = {name.lower(): value for name, value in seen[-1].headers.items()}
    signed = re.search("SignedHeaders=([^,]*)", ours["authorization"])[1].split(";")
    url = proxy.target.endpoint_url + seen[-1].path
    request = AWSRequest("PUT", url, headers={name: ours[name] for name in signed})
    request.context["timestamp"] = ours["x-amz-date"]
    signer = S3SigV4Auth(keys, "s3", "us-east-1")
    text = signer.string_to_sign(request, signer.canonical_request(request))
    assert ours["authorization"].endswith(f"Signature={signer.signature(text, request)}")
    assert ours["x-amz-security-token"] == "token" and "x-amz-security-token" in signed


def test_over_https_it_moves_every_size_and_reopens_idle_connections_off_the_clock(tmp_path):
    with (
        s3_over_https(tmp_path, "--idle-timeout=1s") as target,
        lean(target, concurrency=4, part_size_bytes=5 * MIB) as store,
    ):
        store.connect()
        for size_bytes in (1, 4095, 4097, 33_000, MIB + 1, 11 * MIB + 3):
            round_trip(store, size_bytes)
        [pool] = store.backend.pools
        wait_until(lambda: not any(each.is_connected for each in pool._idle))
        store.reconnect()
        assert sum(each.is_connected for each in pool._idle) >= 4


@pytest.mark.parametrize(
    ("issued_for", "reached_as", "is_trusted", "fault"),
    [
        ("localhost", "localhost", True, None),
        (None, "127.0.0.1", True, None),
        ("other.example", "localhost", True, "certificate verify failed.*localhost"),
        ("localhost", "127.0.0.1", True, "certificate verify failed.*127.0.0.1"),
        (None, "127.0.0.1", False, "certificate verify failed"),
    ],
)
def test_a_certificate_must_be_trusted_and_bear_the_stores_name(
    tmp_path, gcs, issued_for, reached_as, is_trusted, fault
):
    authority, context = private_ca(tmp_path, issued_for)
    with proxied(gcs, tls=context) as proxy:
        url = proxy.target.endpoint_url.replace("127.0.0.1", reached_as)
        target = structs.replace(gcs, endpoint_url=url)
        with lean(
            with_options(target, ca_bundle=str(authority)) if is_trusted else target
        ) as store:
            if not fault:
                round_trip(store, 100_000, "file")
                return
            with pytest.raises(RejectedError, match=fault):
                store.backend.put("file", memoryview(b"data"))
        assert not proxy.seen


@contextmanager
def scripted(*answers, context=None):
    """A server that gives each answer, a few bytes at a time, on a connection of its own."""
    held = []

    def serve():
        for answer in answers:
            try:
                connection = listener.accept()[0]
            except OSError:  # The test needed no more answers.
                return
            held.append(
                context.wrap_socket(connection, server_side=True) if context else connection
            )
            held[-1].recv(65536)
            for start in range(0, len(answer or b""), 7):
                held[-1].sendall(answer[start : start + 7])
            if answer is not None:
                held[-1].close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        url = f"{'https' if context else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        yield Target(name="", backend="gcs", place="gs://b", endpoint_url=url)


PART = b"HTTP/1.1 206 Partial\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (PART + CHUNKED + b"2\r\nab\r\n3;x\r\ncde\r\n0\r\nTrailer: 1\r\n\r\n", b"abcde"),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + PART + b"content-length: 5\r\n\r\nabcde", b"abcde"),
        (b"HTTP/1.0 206 Partial\r\n\r\nabcde", b"abcde"),
        (PART + b"Content-Length: 3\r\n\r\nabc", MissingError),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n012345678", "ignored the range"),
        (b"HTTP/1.1 200 OK\r\n\r\n012345678", "ignored the range"),
        (PART + b"Content-Length: 5\r\n\r\nab", "ended early"),
        (b"HTTP/1.1 403 No\r\n" + CHUNKED + b"6\r\ndenied\r\n0\r\n\r\n", "403: denied"),
        (b"SSH-2.0\r\n\r\n", "not HTTP"),
        (b"HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n", "status 202, and no data"),
    ],
)
def test_each_kind_of_answer_is_read_right_or_refused(answer, outcome):
    into = bytearray(5)
    with scripted(answer, answer) as target, lean(target) as store:
        if isinstance(outcome, bytes):
            store.backend.get("key", 2, memoryview(into))
            assert into == outcome
            return
        kind, words = (StorageError, outcome) if isinstance(outcome, str) else (outcome, None)
        with pytest.raises(kind, match=words):
            store.backend.get("key", 2, memoryview(into))


@pytest.mark.parametrize("is_tls", [False, True])
def test_a_silent_store_times_out(tmp_path, is_tls):
    authority, context = private_ca(tmp_path)
    with (
        scripted(None, None, context=context if is_tls else None) as target,
        lean(with_options(target, ca_bundle=str(authority)), hang_timeout_s=0.9) as store,
        pytest.raises(UnreachableError, match="gave no answer"),
    ):
        store.backend.get("key", 0, memoryview(bytearray(5)))


def test_a_connection_that_closes_unannounced_costs_one_counted_retry(s3):
    with proxied(s3) as proxy, lean(proxy.target, concurrency=1) as store:
        round_trip(store, 10)
        store.meter.take()
        proxy.rule = first(1, lambda request: request.method == "PUT", Answer(None))
        round_trip(store, 10)
        assert store.meter.take().retries == 1 and not store.meter.outage.take_s()


def test_an_error_under_a_good_status_is_retried(s3):
    spoil = first(1, lambda request: request.method == "PUT", s3_error(200, "InternalError"))
    with proxied(s3, spoil) as proxy, lean(proxy.target) as store:
        round_trip(store, 10)
        assert store.meter.take().retries == 1


def test_the_route_is_not_learnt_from_a_store_that_fails(s3):
    spoil = first(1, lambda request: request.method == "HEAD", Answer(503))
    with proxied(s3, spoil) as proxy, lean(proxy.target) as store:
        round_trip(store, 10)
    assert [seen.split()[0] for seen in proxy.seen[:3]] == ["HEAD", "HEAD", "PUT"]


def test_a_store_that_keeps_redirecting_is_left_to_the_sdk(s3):
    def redirect(request):
        return None if "amz-sdk-invocation-id" in request.headers else Answer(307)

    with proxied(s3, redirect) as proxy, lean(proxy.target) as store:
        for number in range(20):
            round_trip(store, 10, f"file-{number}")
        assert store.meter.take().retries == 10
        assert "redirects its requests" in store.backend.describe().adaptations[0]


def test_a_writer_process_reopens_its_connections_before_the_save(cli, s3):
    """The store closes them all after each answer, so a save begins with as many probes."""

    def close_after(request):
        answer = request.forward()
        answer.then_closes = True
        return answer

    work = ("--strategy", "async-process", "--ranks", 1, "--concurrency", 3, "--phases", "save")
    with proxied(s3, close_after) as proxy:
        cli("run", *flags(proxy.target), *TINY, *work, "--warmup", 0, "--iterations", 1)
    first_part = next(n for n, seen in enumerate(proxy.seen) if "/rank-00000/" in seen)
    probes = [seen for seen in proxy.seen[:first_part] if re.match(r"GET .*\.connect", seen)]
    assert len(probes) == 3 * len(("rank", "writer")) * len(("at the start", "before the save"))


def test_on_gcs_it_heeds_all_proxy_as_the_sdk_does(gcs, monkeypatch):
    monkeypatch.setenv("all_proxy", "http://127.0.0.1:9")
    for name in ("no_proxy", "NO_PROXY", "http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with lean(gcs) as store, pytest.raises(UnreachableError, match="over proxy"):
        store.backend.put("file", memoryview(b"data"))


def test_a_key_with_dots_for_a_folder_is_not_resolved(s3):
    with proxied(s3) as proxy, lean(proxy.target) as store, suppress(RejectedError):
        store.backend.put("a/../b", memoryview(b"data"))
    assert [seen.endswith("/a/../b") for seen in proxy.seen if seen.startswith("PUT")] == [True]


def test_storage_options_reach_the_store_signed(s3):
    seen = []
    target = with_options(s3, storage_class="REDUCED_REDUNDANCY", requester_pays="true")
    with proxied(target, seen.append) as proxy, lean(proxy.target) as store:
        round_trip(store, 10)
    [put] = [request.headers for request in seen if request.method == "PUT"]
    assert put["x-amz-storage-class"] == "REDUCED_REDUNDANCY" and "Expect" not in put
    assert "x-amz-request-payer;x-amz-storage-class" in put["Authorization"]


def test_it_goes_through_a_proxy_by_itself(s3, monkeypatch):
    def pass_on(request):
        request.path = request.path.removeprefix(s3.endpoint_url)

    with proxied(s3, pass_on) as proxy:
        monkeypatch.setenv("http_proxy", proxy.target.endpoint_url)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.delenv("NO_PROXY", raising=False)
        with lean(s3) as store:
            round_trip(store, 10)
            assert not store.backend.describe().adaptations
        assert sum(seen.startswith("PUT") for seen in proxy.seen) == 1


def test_boto3_loads_the_authorities_once_for_all_its_connections(tmp_path, s3, monkeypatch):
    authority, context = private_ca(tmp_path)
    loads, load = [], ssl.SSLContext.load_verify_locations
    monkeypatch.setattr(
        ssl.SSLContext, "load_verify_locations", lambda *given: loads.append(load(*given))
    )
    with proxied(with_options(s3, ca_bundle=str(authority)), tls=context) as proxy:
        for _ in range(3):
            with store_at(proxy.target, backend="s3") as store:
                round_trip(store, 10)
    assert len(loads) == 1


def test_native_takes_it_by_default_but_not_on_s3_express(cli, target):
    [case] = cli("run", *flags(target), *TINY, *ONCE, "--strategy", "sync", "--json").json["cases"]
    assert case["config"]["client"] == ("posix" if target.backend == "local" else "lean")
    planned = cli("plan", "--target", "s3://b--usw2-az1--x-s3", "--json").json["cases"]
    assert {case["config"]["client"] for case in planned} == {"boto3"}


def test_a_connection_resumes_the_session_of_the_one_that_it_replaces(tmp_path):
    authority, context = private_ca(tmp_path)
    answer = PART + b"Connection: close\r\nContent-Length: 2\r\n\r\nab"
    with (
        scripted(answer, answer, answer, context=context) as target,
        lean(with_options(target, ca_bundle=str(authority))) as store,
    ):
        assert [store.read_bytes("key", 2) for _ in range(3)] == [b"ab"] * 3
    assert context.session_stats()["hits"] == 2
