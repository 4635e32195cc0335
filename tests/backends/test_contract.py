"""What every backend must do. A new one passes this by joining the `way` fixture."""

import os
from unittest import mock

import pytest

from ckptbench.errors import MissingError
from ckptbench.transfer.extents import Extent, PlainMemory
from ckptbench.transfer.reading import open_reader
from ckptbench.transfer.writing import open_writer
from ckptbench.units import MIB
from tests.support.servers import store_at, through_fsspec

PART = 5 * MIB


CLIENTS = ["fsspec-local", "fsspec-s3", "obstore-s3", "obstore-gcs", "s3torchconnector-s3"]
CLIENTS += ["lean-s3", "lean-garage", "lean-gcs", "lean-azure"]


@pytest.fixture(params=["local", "mounted", "s3", "garage", "gcs", "azure", *CLIENTS])
def way(request):
    """A client, or none for the default, and a place."""
    client, _, place = request.param.rpartition("-")
    return client or None, request.getfixturevalue(place)


@pytest.fixture
def store(way):
    client, target = way
    target = through_fsspec(target) if client == "fsspec" else target
    settings = {"backend": target.backend, "client": client, "concurrency": 4}
    with mock.patch.dict(os.environ), store_at(target, part_size_bytes=PART, **settings) as opened:
        opened.backend.make_folder("")
        yield opened


def write(store, files):
    store.write([Extent(k, PlainMemory(memoryview(v)), 0, len(v)) for k, v in files.items()])


def read(store, key, size, offset=0):
    data = bytearray(size)
    store.read([Extent(key, PlainMemory(memoryview(data)), 0, size, offset)])
    return data


@pytest.mark.parametrize("size", [0, 1, 4097, 100_000, PART, PART + 1, 2 * PART + MIB + 3])
def test_a_file_comes_back_whole_and_leaves_nothing_else(store, size):
    data = os.urandom(size)
    write(store, {"a/b/file": data})
    assert read(store, "a/b/file", size) == data
    assert store.backend.listing("") == {"a/b/file": size}
    assert store.backend.size("a/b/file") == size


def test_a_range_starts_and_ends_anywhere(store):
    data = os.urandom(PART + 2 * MIB)
    write(store, {"file": data})
    for offset, size in [(1, 10), (4095, 4098), (7, PART + MIB), (len(data) - 1, 1)]:
        assert read(store, "file", size, offset) == data[offset : offset + size]


def test_a_shorter_file_replaces_a_longer_one(store):
    write(store, {"file": b"long" * 50_000})
    write(store, {"file": b"short"})
    assert store.read_bytes("file") == b"short"


def test_missing_and_short_files_are_named(store):
    write(store, {"short": b"12345"})
    for key, size, offset in [("absent", 1, 0), ("short", 6, 0), ("short", 2, 9)]:
        with pytest.raises(MissingError, match=key):
            read(store, key, size, offset)
    with pytest.raises(MissingError):
        store.backend.size("absent")


def test_a_folder_is_no_mere_prefix(store):
    write(store, {"run/x/1": b"a", "run/y/z/2": b"bc", "run/3": b"d", "run-2/4": b"e"})
    assert store.backend.listing("run") == {"run/x/1": 1, "run/y/z/2": 2, "run/3": 1}
    assert store.backend.folders("run") == ["x", "y"]
    assert store.backend.listing("nothing") == {}
    assert store.backend.folders("nothing") == []


def test_delete_takes_only_its_keys_and_forgives_absent_ones(store):
    write(store, {"a": b"1", "ab": b"2", "b c é": b"3"})
    store.delete(["a", "b c é", "absent"])
    assert store.backend.listing("") == {"ab": 1}


def test_publish_and_retract(store):
    store.backend.publish("step/manifest.json", memoryview(b"{}"))
    assert store.backend.listing("") == {"step/manifest.json": 2}
    store.backend.retract("step/manifest.json")
    assert store.backend.listing("") == {}


def test_a_failed_write_leaves_no_part_behind(store):
    class Breaks(PlainMemory):
        def reading(self, start, size):
            if start >= 2 * PART:
                raise OSError("on purpose")
            return super().reading(start, size)

    with pytest.raises(OSError, match="on purpose"):
        store.write([Extent("file", Breaks(memoryview(bytes(3 * PART))), 0, 3 * PART)])
    assert store.backend.listing("") == {}


def test_the_meter_counts_each_payload_byte_once(store):
    size = 2 * PART + MIB
    write(store, {"file": bytes(size)})
    assert sum(entry.size_bytes for entry in store.meter.take().requests) == size
    read(store, "file", size)
    [*reads] = store.meter.take().requests
    assert (sum(r.count for r in reads), sum(r.size_bytes for r in reads)) == (3, size)


@pytest.mark.parametrize("size", [0, 5, PART, 6 * PART + 77])
def test_a_stream_writes_in_pieces_and_reads_in_any_order(store, size):
    data = os.urandom(size)
    with open_writer(store, "a/file") as stream:
        for piece in (data[:3], data[3 : PART + 9], data[PART + 9 :]):
            stream.write(piece)
        stream.close()
        assert stream.tell() == size
    assert store.backend.listing("") == {"a/file": size}
    store.meter.take()
    with open_reader(store, "a/file") as stream:
        stream.seek(-min(size, 22), os.SEEK_END)
        assert stream.read(100) == data[-22:]
        stream.seek(0)
        assert stream.read(2) + stream.read() == data
    assert sum(entry.size_bytes for entry in store.meter.take().requests) <= size + MIB


def test_a_stream_that_is_given_up_is_not_completed(store):
    with pytest.raises(OSError, match="on purpose"), open_writer(store, "file") as stream:
        stream.write(bytes(2 * PART + 1))
        raise OSError("on purpose")
    assert store.backend.listing("") == {}
