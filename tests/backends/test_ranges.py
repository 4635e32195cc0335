"""A store that answers a ranged GET with other bytes than were asked for."""

import os
import re
from contextlib import contextmanager
from unittest import mock

import pytest
from msgspec import structs

from ckptbench.errors import MissingError, StorageError
from ckptbench.units import MIB
from tests.support.proxy import proxied
from tests.support.servers import store_at

DATA = os.urandom(MIB)


def from_the_start(request):
    """Answer with as many bytes as were asked for, but the object's first, and say so."""
    if request.method != "GET" or "range" not in map(str.lower, request.headers):
        return None
    answer = request.forward()
    if answer.status == 206:
        answer.body = DATA[: len(answer.body)]
        answer.headers["Content-Range"] = f"bytes 0-{len(answer.body) - 1}/{len(DATA)}"
    return answer


@contextmanager
def faulty_backend(target, client):
    with store_at(target) as store:
        store.backend.put("file", memoryview(DATA))
    with mock.patch.dict(os.environ), proxied(target, from_the_start) as proxy:
        place, settings = proxy.target, {"client": client, "hang_timeout_s": 5}
        if client is None:
            keys = {"key": "access_key_id", "secret": "secret_access_key"}
            options = {name: target.options[option] for name, option in keys.items()}
            place = structs.replace(place, backend="fsspec", options=options)
        with store_at(place, backend=place.backend, **settings) as store:
            yield store.backend


def assert_the_store_is_blamed(error):
    assert not isinstance(error, MissingError), "the file is whole"
    assert re.search("Content-Range 'bytes 0-|returned out of order", str(error))


@pytest.mark.parametrize(
    ("place", "client"),
    [
        *(("s3", name) for name in ("lean", "boto3", "obstore", "s3torchconnector", None)),
        *(("gcs", name) for name in ("lean", "google", "obstore")),
    ],
)
def test_a_206_for_another_range_is_refused(request, place, client):
    into = memoryview(bytearray(1000))
    with faulty_backend(request.getfixturevalue(place), client) as backend:
        backend.get("file", 0, into)
        assert into == DATA[:1000]
        with pytest.raises(StorageError) as caught:
            backend.get("file", 5000, into)
    assert_the_store_is_blamed(caught.value)


@pytest.mark.parametrize("place", ["s3", "gcs"])
def test_a_frameworks_stream_refuses_it_too(request, place):
    with faulty_backend(request.getfixturevalue(place), "fsspec") as backend:
        with backend.own_stream("file", "rb") as file:
            assert file.read() == DATA
        with pytest.raises(StorageError) as caught, backend.own_stream("file", "rb") as file:
            file.seek(5000)
            file.read(1000)
    assert_the_store_is_blamed(caught.value)
