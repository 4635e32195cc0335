import os

import pytest

from ckptbench.probe.pagecache import Mount, dirty_bytes, mount_of, unplaced_bytes, unsynced_bytes

SIZE = 8 * 2**20


@pytest.mark.parametrize("count", [dirty_bytes, unplaced_bytes])
def test_both_ways_of_asking_see_what_a_sync_writes_and_neither_syncs(tmp_path, count):
    with open(tmp_path / "file", "wb", buffering=0) as file:
        if mount_of(str(tmp_path)).filesystem not in ("ext4", "xfs") or count(file.fileno()) != 0:
            pytest.skip("this kernel or file system does not tell")
        for _ in range(20):  # The kernel may write the file out by itself meanwhile.
            file.truncate(0)
            os.pwrite(file.fileno(), bytes(SIZE), 0)
            if (counts := [count(file.fileno()), count(file.fileno())]) == [SIZE, SIZE]:
                break
        assert counts == [SIZE, SIZE]
        os.fsync(file.fileno())
        assert count(file.fileno()) == 0


@pytest.mark.parametrize(
    ("filesystem", "expected"), [("nfs4", 0), ("tmpfs", SIZE), ("fuse.s3fs", None), ("gpfs", None)]
)
def test_a_file_is_not_opened_where_the_page_cache_tells_nothing(filesystem, expected):
    assert unsynced_bytes("/no/such/file", SIZE, Mount("/", filesystem)) == expected
