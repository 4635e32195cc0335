import os
import random
from dataclasses import replace

import pytest

from ckptbench.errors import RejectedError
from ckptbench.transfer.extents import Extent, PlainMemory
from ckptbench.units import GIB, KIB, MIB
from tests.support.proxy import Answer, first, proxied, s3_error
from tests.support.servers import open_uploads, store_at, with_options


def write(store, data):
    store.write([Extent("dir/file", PlainMemory(memoryview(data)), 0, len(data))])


@pytest.mark.parametrize("size", [50 * GIB, 1024 * GIB, 5 * 1024 * GIB])
def test_s3_parts_grow_to_fit_any_object(s3, size):
    with store_at(s3, part_size_bytes=5 * MIB) as store:
        assert size / 10_000 <= store.part_bytes_for(size) <= 5 * GIB


def test_s3_uploads_of_a_killed_rank_are_aborted_and_a_neighbours_are_not(s3):
    with store_at(s3) as store:
        for key in ("ours/step/file", "ours-not/file"):
            store.backend.begin(key, None).put(0, 0, memoryview(b"x"))
        store.backend.abort_uploads("ours")
    assert [key.partition("/")[2] for key in open_uploads(s3)] == ["ours-not/file"]


@pytest.mark.parametrize("name", ["s3", "gcs"])
def test_retries_are_counted_apart_from_requests(request, name):
    rule = first(2, lambda r: r.method in ("PUT", "POST"), s3_error(503, "SlowDown"))
    with proxied(request.getfixturevalue(name), rule) as proxy, store_at(proxy.target) as store:
        write(store, b"data")
        tally = store.meter.take()
    assert (tally.count, tally.retries, len(proxy.seen)) == (1, 2, 3)


@pytest.mark.parametrize("name", ["s3", "gcs"])
def test_a_read_that_is_cut_off_is_repeated(request, name):
    data = os.urandom(MIB)
    rule = first(1, lambda r: r.method == "GET", lambda r: replace(r.forward(), cut_at=1000))
    with proxied(request.getfixturevalue(name), rule) as proxy, store_at(proxy.target) as store:
        write(store, data)
        assert store.read_bytes("dir/file", MIB) == data
        assert store.meter.take().retries == 1


def test_s3_errors_inside_a_successful_delete_are_errors(s3):
    body = b"<DeleteResult><Error><Key>k</Key><Code>AccessDenied</Code></Error></DeleteResult>"
    with proxied(s3, lambda _: Answer(200, body)) as proxy, store_at(proxy.target) as store:
        with pytest.raises(RejectedError, match="AccessDenied"):
            store.delete(["k"])
        assert len(proxy.seen) == 1


@pytest.mark.parametrize(("parts", "most"), [(32, 32), (33, 32), (11, 2)])
def test_gcs_joins_any_number_of_parts_in_order(gcs, parts, most, monkeypatch):
    """Where a compose takes 2, few parts make as many levels as thousands would."""
    monkeypatch.setattr("ckptbench.backends.gcs.composite.MAX_COMPOSE_SOURCES", most)
    order = random.Random(0).sample(range(parts), parts)
    with proxied(gcs) as proxy, store_at(proxy.target) as store:
        upload = store.backend.begin("file", None)
        for index in order:
            upload.put(index, index, memoryview(bytes([index])))
        early = sum("/compose" in line for line in proxy.seen)
        store.delete(upload.finish())
        assert store.read_bytes("file") == bytes(sorted(order))
        assert list(store.backend.listing("")) == ["file"]
    assert early == (len(order) // most if len(order) > most else 0)


def test_gcs_names_the_key_and_the_payer_in_every_query_that_needs_them(gcs):
    target = with_options(gcs, kms_key_name="the-key", user_project="payer")
    with proxied(target) as proxy, store_at(proxy.target, part_size_bytes=256 * KIB) as store:
        write(store, os.urandom(MIB))
        store.read_bytes("dir/file")
    posts = [line for line in proxy.seen if line.startswith("POST")]
    assert len(posts) == 5 and all("kmsKeyName=the-key" in line for line in posts)
    assert all("userProject=payer" in line for line in proxy.seen)


@pytest.mark.parametrize("name", ["s3", "gcs"])
def test_a_part_moves_in_steps_so_that_a_slow_link_is_no_timeout_or_hang(request, name):
    size = 12 * MIB
    with store_at(request.getfixturevalue(name)) as store:
        write(store, bytes(size))
        sent = store.meter.ticks
        store.read_bytes("dir/file", size)
        assert min(sent, store.meter.ticks - sent) >= 8


def test_a_header_past_the_last_gcs_part_costs_no_request(gcs):
    data = os.urandom(2 * MIB + 4 * KIB)
    with proxied(gcs) as proxy, store_at(proxy.target, part_size_bytes=MIB) as store:
        write(store, data)
        assert store.read_bytes("dir/file") == data
    assert sum("/upload/" in line for line in proxy.seen) == 2


def test_no_s3_part_is_larger_than_the_one_before_it(s3):
    sizes = []
    with (
        proxied(s3, lambda r: sizes.append(len(r.body) * ("partNumber" in r.path))) as proxy,
        store_at(proxy.target, part_size_bytes=5 * MIB) as store,
    ):
        write(store, os.urandom(10 * MIB + 4 * KIB))
    assert sorted(filter(None, sizes)) == [4 * KIB, 5 * MIB, 5 * MIB]


def test_s3_options_reach_the_store_and_uploads_page_without_an_id_marker(s3):
    pages, headers = ["<IsTruncated>true</IsTruncated><NextKeyMarker>k</NextKeyMarker>"], {}

    def rule(request):
        headers.update({name.lower(): value for name, value in request.headers.items()})
        page = pages.pop() if pages and request.method == "GET" else ""
        return Answer(200, f"<Result>{page}</Result>".encode() * (request.method == "GET"))

    target = with_options(s3, sse_kms_key_id="the-key", requester_pays="yes")
    with proxied(target, rule) as proxy, store_at(proxy.target) as store:
        write(store, b"data")
        assert store.backend.abort_uploads("dir") == 0
    assert any("key-marker=k" in line for line in proxy.seen)
    assert headers["x-amz-request-payer"] == "requester"
    assert headers["x-amz-server-side-encryption"] == "aws:kms"
