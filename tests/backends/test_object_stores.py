import json
import os
from dataclasses import replace

import pytest

from ckptbench.backends.store import Extent, PlainMemory
from ckptbench.errors import RejectedError
from ckptbench.units import GIB, KIB, MIB
from tests.support.proxy import Answer, first, proxied, s3_error
from tests.support.servers import open_uploads, store_at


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


def test_gcs_composes_at_most_32_parts_at_once(gcs):
    def strict(request):
        if "/compose" in request.path and len(json.loads(request.body)["sourceObjects"]) > 32:
            return Answer(400)
        return None

    data = os.urandom(70 * 256 * KIB)
    with proxied(gcs, strict) as proxy, store_at(proxy.target, part_size_bytes=256 * KIB) as store:
        write(store, data)
        assert store.read_bytes("dir/file") == data
        assert list(store.backend.listing("")) == ["dir/file"]
    assert sum("/compose" in line for line in proxy.seen) == 4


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
