import errno
import fcntl
import mmap
import os
import time
from contextlib import nullcontext

import psutil
import pytest
from msgspec import structs

from ckptbench import host
from ckptbench.backends.local import batchreader, posix
from ckptbench.errors import MissingError, RejectedError
from ckptbench.transfer.extents import Extent, PlainMemory
from ckptbench.units import MIB
from ckptbench.workloads.image import lay_out
from ckptbench.workloads.shards import FilePlan, Shard
from tests.support.needs import tmpfs
from tests.support.servers import store_at


def round_trip(store, size):
    source, copy = mmap.mmap(-1, size), mmap.mmap(-1, size)
    source.write(os.urandom(size))
    store.write([Extent("file", PlainMemory(memoryview(source)), 0, size)])
    store.read([Extent("file", PlainMemory(memoryview(copy)), 0, size)])
    assert copy[:] == source[:]


def cached(target):
    with open(f"{target.place}/file", "rb") as file:
        return posix.cached_bytes(file.fileno())


@pytest.fixture
def disk(local):
    with store_at(local) as store:
        if store.backend.describe().cache == "uncontrolled":
            pytest.skip("needs a temporary folder on a disk")
    return local


@pytest.mark.parametrize("size", [MIB, 5 * MIB])
def test_direct_io_leaves_the_page_cache_alone(disk, size):
    with store_at(disk, part_size_bytes=2 * MIB) as store:
        round_trip(store, size)
        assert store.backend.describe().io_mode == "direct"
    assert cached(disk) == 0


def test_eviction_empties_the_cache_even_of_unsynced_pages(disk):
    with store_at(disk, direct=False, fsync=False) as store:
        round_trip(store, MIB)
        assert cached(disk) == MIB
        assert store.evict(["file"]) == cached(disk) == 0
        info = store.backend.describe()
        assert (info.io_mode, info.cache, info.durability) == ("buffered", "evicted", "none")
        assert not any("fsync" in entry.op for entry in store.meter.take().requests)


def test_a_file_system_that_refuses_direct_io_gets_buffered_io(local, monkeypatch):
    def refuse(path, flags, *mode, real=os.open):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags, *mode)

    monkeypatch.setattr(os, "open", refuse)
    with store_at(local, part_size_bytes=MIB) as store:
        round_trip(store, 3 * MIB + 5)
        assert store.backend.describe().io_mode == "buffered"


def test_memory_is_not_called_durable_or_cold(local, tmp_path):
    with tmpfs(tmp_path / "a mount", "8m") as folder:
        store = store_at(structs.replace(local, place=str(folder)))
        round_trip(store, MIB)
        info = store.backend.describe()
        assert store.evict(["file"]) == MIB
    assert (info.filesystem, info.durability, info.cache) == ("tmpfs", "none", "uncontrolled")
    assert info.mount_point == str(folder) and "size=8192k" in info.mount_options


def test_a_target_that_vanished_is_not_made_again(local):
    os.rmdir(local.place)
    with store_at(local) as store, pytest.raises(MissingError):
        store.backend.put("step/file", memoryview(b"x"))
    assert not os.path.exists(local.place)


def test_small_files_are_all_synced_and_closed_even_if_one_fails(local, monkeypatch):
    synced, memory = [], PlainMemory(memoryview(b"data"))
    files = [Extent(str(number), memory, 0, 4) for number in range(100)]
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
    with store_at(local, concurrency=2) as store:
        store.write(files)
        assert sorted(synced) == sorted(map(store.backend.path, ["", *(f.key for f in files)]))
        with pytest.raises(RejectedError, match="Not a directory"):
            store.write([*files[:9], Extent("0/below", memory, 0, 4), *files[9:]])
    assert not [file for file in psutil.Process().open_files() if local.place in file.path]


@pytest.mark.parametrize(("call", "op"), [("pwrite", "write"), ("fsync", "fsync")])
def test_a_batch_names_the_call_and_the_file_that_failed(local, monkeypatch, call, op):
    real, memory = getattr(os, call), PlainMemory(memoryview(b"data"))

    def failing(fd, *arguments):
        if os.readlink(f"/proc/self/fd/{fd}").endswith("/7"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(fd, *arguments)

    monkeypatch.setattr(os, call, failing)
    with store_at(local, concurrency=1) as store:
        with pytest.raises(RejectedError, match=f"cannot {op} .*/7: No space"):
            store.write([Extent(str(number), memory, 0, 4) for number in range(20)])
        assert not store.meter.in_flight
    assert not [file for file in psutil.Process().open_files() if local.place in file.path]


def test_a_batch_times_each_call_and_outlasts_lent_memory_and_short_writes(local, monkeypatch):
    buffer, pwrite, fsync = memoryview(bytearray(4)), os.pwrite, os.fsync

    class Lent:
        def reading(self, start, size):
            buffer[:] = b"%04d" % start
            return nullcontext(buffer)

    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: pwrite(fd, data[:3], offset))
    monkeypatch.setattr(os, "fsync", lambda fd: (time.sleep(0.02), fsync(fd)))
    with store_at(local, concurrency=1) as store:
        store.meter.trace = True
        store.write([Extent(str(number), Lent(), number, 4) for number in range(9)])
        assert [store.read_bytes(str(n)) for n in range(9)] == [b"%04d" % n for n in range(9)]
        spans = [
            s for s in store.meter.take().spans if s.op in ("create", "write", "fsync", "close")
        ]
        assert store.meter.moved().written_bytes == 36
    in_order = [span.op for span in sorted(spans, key=lambda span: span.start_s)]
    assert in_order == ["create", "write"] * 9 + ["fsync", "close"] * 9
    assert all(span.duration_s >= 0.02 for span in spans if span.op == "fsync")


def read_pieces(store, pieces):
    back = [bytearray(size) for _, _, size in pieces]
    store.read(
        [
            Extent(key, PlainMemory(memoryview(into)), 0, size, offset)
            for (key, offset, size), into in zip(pieces, back, strict=True)
        ]
    )
    return back


def test_many_small_reads_come_from_the_device_and_are_each_counted(disk):
    files = {str(n): os.urandom(1 + 331 * n) for n in range(199)}
    pieces = [(key, len(data) // 3, len(data) - len(data) // 3) for key, data in files.items()]
    with store_at(disk) as store:
        store.write([Extent(k, PlainMemory(memoryview(v)), 0, len(v)) for k, v in files.items()])
        store.meter.take()
        before_bytes = host.device_read_bytes()
        assert read_pieces(store, pieces) == [files[key][offset:] for key, offset, _ in pieces]
        size_bytes, tally = sum(size for *_, size in pieces), store.meter.take()
        assert host.device_read_bytes() - before_bytes >= size_bytes
        assert (tally.count, sum(entry.size_bytes for entry in tally.requests)) == (199, size_bytes)
        assert store.meter.moved().read_bytes == size_bytes
        for bad in [("absent", 0, 1), ("7", 0, 9000), ("7", 8192, 1)]:
            with pytest.raises(MissingError, match=f"/{bad[0]}: "):
                read_pieces(store, [*pieces[:70], bad, *pieces[70:]])
    assert not [file for file in psutil.Process().open_files() if disk.place in file.path]


def test_small_reads_work_where_the_kernel_gives_no_queue(disk, monkeypatch):
    monkeypatch.setattr(batchreader, "_syscall", lambda *_: -1)
    with store_at(disk) as store:
        round_trip(store, 5000)
        assert not store.batches.can_read


@pytest.mark.parametrize("call", ["pwrite", "preadv"])
def test_direct_io_that_the_call_itself_refuses_falls_back(disk, monkeypatch, call):
    real = getattr(os, call)

    def strict(fd, *arguments):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(fd, *arguments)

    monkeypatch.setattr(os, call, strict)
    with store_at(disk, part_size_bytes=MIB) as store:
        round_trip(store, 5 * MIB + 5)
        info = store.backend.describe()
    assert (info.io_mode, info.cache) == ("buffered", "evicted") and "refused" in info.adaptations[
        0
    ]


def test_direct_io_keeps_to_pages_of_64_kib_and_stores_the_same_bytes(disk, monkeypatch):
    plans = [FilePlan(str(n), 0, (Shard.whole("t", "uint8", (n,)),)) for n in (5, 3_000_001)]
    usual, direct = lay_out(plans, 0).files[1], []

    def watched(real):
        def call(fd, data, offset):
            if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
                direct.extend((offset, len(data[0] if isinstance(data, list) else data)))
            return real(fd, data, offset)

        return call

    monkeypatch.setattr(mmap, "PAGESIZE", 65536)
    for name in ("pwrite", "preadv"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    image = lay_out(plans, 0).files[1]
    assert (image.offset, image.header, image.size_bytes) == (65536, usual.header, usual.size_bytes)
    with store_at(disk, part_size_bytes=MIB) as store:
        round_trip(store, image.size_bytes)
    assert direct and not [number for number in direct if number % 65536]
