"""An error is classified by its type and status, whatever the user has named things."""

import errno
import os
import resource
from unittest import mock

import pytest

from ckptbench.errors import MissingError, host_failure, lost_peer
from tests.support.proxy import Answer, first, proxied
from tests.support.servers import store_at

NAMES = "orange-ml/Token not found status: 416 CERTIFICATE_VERIFY_FAILED"
CLIENTS = ["boto3-s3", "obstore-s3", "s3torchconnector-s3", "google-gcs", "obstore-gcs"]


@pytest.fixture(autouse=True)
def own_variables():
    """The connector's backend takes other keys out of them."""
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize("way", CLIENTS)
@pytest.mark.parametrize("status", [503, 500, None])
def test_a_passing_failure_is_retried_whatever_the_names(request, way, status):
    client, kind = way.split("-")
    target = request.getfixturevalue(kind).child(NAMES)
    with store_at(target) as store:
        store.backend.put("file", memoryview(b"data"))
    answer = Answer(status, f"<Error><Key>{NAMES}</Key></Error>".encode())
    with (
        proxied(target, first(1, lambda seen: seen.method == "GET", answer)) as proxy,
        store_at(proxy.target, backend=kind, client=client) as store,
    ):
        assert store.read_bytes("file", 4) == b"data" and len(proxy.seen) == 2


@pytest.mark.parametrize("way", CLIENTS)
@pytest.mark.parametrize("size_bytes", [5, 2**20])
def test_a_short_or_absent_file_is_missing(request, way, size_bytes):
    client, kind = way.split("-")
    settings = {"backend": kind, "client": client, "hang_timeout_s": 3}
    with store_at(request.getfixturevalue(kind), **settings) as store:
        store.backend.put("file", memoryview(b"data"))
        for key in ("file", "absent"):
            with pytest.raises(MissingError):
                store.read_bytes(key, size_bytes)


def test_a_lack_of_open_files_is_not_blamed_on_shared_memory():
    import torch

    tensor, limits = torch.ones(4), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(RuntimeError, match="shared memory") as caught:
            tensor.share_memory_()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert str(host_failure(caught.value)).startswith("the host allows no more open files")


def test_a_path_is_not_taken_for_a_cause():
    assert host_failure(OSError(errno.EIO, "Input/output error", "/mnt/shared memory")) is None
    assert host_failure(RuntimeError("cannot open /mnt/Too many open files/a.pt")) is None
    assert lost_peer(RuntimeError("File /mnt/igloo/a.pt cannot be opened.")) is None
