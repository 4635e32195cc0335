"""Each fault of a store ends in the right bytes with its retries counted, or in a clear failure."""

import os
import time
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit

import pytest

from ckptbench.errors import MissingError, RejectedError, TransientError
from ckptbench.transfer.extents import Extent, PlainMemory
from ckptbench.units import MIB
from tests.support.command import ONCE, TINY
from tests.support.proxy import Answer, first, proxied, s3_error
from tests.support.servers import contents, flags, open_uploads, store_at

DATA = os.urandom(11 * MIB)


@pytest.fixture(params=["s3", "gcs"])
def cloud(request):
    return request.getfixturevalue(request.param)


def is_upload(request):
    return len(request.body) > 100_000


def is_download(request):
    return "range" in map(str.lower, request.headers)


def is_commit(request):
    return request.method == "POST" and ("uploadId=" in request.url or "/compose" in request.url)


def round_trip(target, rule):
    """Returns the retries."""
    with (
        proxied(target, rule) as proxy,
        store_at(proxy.target, part_size_bytes=5 * MIB, hang_timeout_s=6) as store,
    ):
        back = bytearray(len(DATA))
        store.write([Extent("file", PlainMemory(memoryview(DATA)), 0, len(DATA))])
        store.read([Extent("file", PlainMemory(memoryview(back)), 0, len(DATA))])
        tally = store.meter.take()
    assert back == DATA and contents(target) == {"file": len(DATA)}
    assert sum(entry.size_bytes for entry in tally.requests) == 2 * len(DATA)
    return tally.retries


def cut(request):
    return replace(request.forward(), cut_at=1000)


def stall(request):
    time.sleep(3)
    return Answer(200, cut_at=0)


def lose(request):
    request.forward()
    return Answer(None)


FAULTS = {
    "503 burst": (3, is_upload, s3_error(503, "SlowDown")),
    "429 burst": (3, is_download, s3_error(429, "TooManyRequests")),
    "500": (1, is_commit, s3_error(500, "InternalError")),
    "reset in an upload": (1, is_upload, Answer(None)),
    "reset in mid-body": (1, is_download, cut),
    "stalled answer": (1, is_download, stall),
    "lost answer to a commit": (1, is_commit, lose),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_retried_and_counted(cloud, fault):
    assert round_trip(cloud, first(*FAULTS[fault])) >= FAULTS[fault][0]


def test_an_error_inside_a_200_is_an_error(s3):
    assert round_trip(s3, first(1, is_commit, s3_error(200, "InternalError"))) == 1


@pytest.mark.parametrize("which", [is_upload, is_commit])
def test_a_200_that_is_no_answer_at_all_is_an_error(gcs, which):
    assert round_trip(gcs, first(1, which, Answer(200, b"<html>Proxy error</html>"))) == 1


def test_a_short_body_is_never_taken_for_the_data(cloud):
    def shorten(request):
        answer = request.forward()
        return replace(answer, body=answer.body[:-5])

    with pytest.raises(MissingError, match="ends before byte"):
        round_trip(cloud, first(1, is_download, shorten))


def test_a_store_that_stays_busy_fails_and_leaves_nothing(cloud):
    with (
        proxied(cloud, first(99, is_upload, s3_error(503, "SlowDown"))) as proxy,
        store_at(proxy.target, part_size_bytes=5 * MIB) as store,
    ):
        store.backend.attempts = 2
        with pytest.raises(TransientError, match="2 attempts"):
            store.write([Extent("file", PlainMemory(memoryview(DATA)), 0, len(DATA))])
    assert contents(cloud) == {} and (cloud.backend == "gcs" or open_uploads(cloud) == [])


def test_expired_credentials_are_named_and_not_retried(cloud):
    expired = s3_error(400 if cloud.backend == "s3" else 401, "ExpiredToken")
    with pytest.raises(RejectedError, match=r"the store .* credentials(?!.*attempts)"):
        round_trip(cloud, first(99, is_upload, expired))


def test_s3_listings_are_read_past_their_first_page(s3):
    with store_at(s3) as store:
        store.write(
            [Extent(f"{n % 7}/{n}", PlainMemory(memoryview(b"x")), 0, 1) for n in range(25)]
        )
        store.backend._client.meta.events.register(
            "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=3)
        )
        assert len(store.backend.listing("")) == 25 and len(store.backend.folders("")) == 7


def test_gcs_listings_are_read_past_their_first_page(gcs):
    def page(request):
        """The emulator never pages. The first page is empty, as GCS's may be."""
        token = parse_qs(urlsplit(request.path).query).get("pageToken")
        if "/o?" in request.url and request.method == "GET" and not token:
            return Answer(200, b'{"nextPageToken": "more"}', {"Content-Type": "application/json"})
        return None

    with proxied(gcs, page) as proxy, store_at(proxy.target) as store:
        store.backend.put("a/b", memoryview(b"x"))
        assert (store.backend.listing(""), store.backend.folders("")) == ({"a/b": 1}, ["a"])


def test_a_run_counts_its_retries_even_of_a_manifest_whose_answer_was_lost(cli, cloud):
    def is_manifest(request):
        return request.method != "GET" and b"manifest.json" in request.url.encode() + request.body

    with proxied(cloud, first(1, is_manifest, lose)) as proxy:
        [case] = cli(
            "run", *flags(proxy.target), *TINY, *ONCE, "--strategy", "async", "--json"
        ).json["cases"]
    assert case["summary"]["retries"] == 1 and "retries" in {w["code"] for w in case["warnings"]}


def test_a_store_that_acknowledges_and_keeps_fewer_bytes_gives_no_figure(cli, cloud):
    def shrink(request):
        if not is_upload(request):
            return None
        answer, [key] = request.forward(), [key for key in contents(cloud) if "large" in key]
        with store_at(cloud) as store:
            store.backend.put(key, memoryview(b"less"))
        return answer

    with proxied(cloud, shrink) as proxy:
        options = (*flags(proxy.target), *TINY, *ONCE, "--ranks", 1, "--strategy", "sync")
        [case] = cli("run", *options, "--json", code=4).json["cases"]
    assert "it has 4 bytes" in case["error"] and case["summary"]["save_mb_s"] is None
