import os
import subprocess

import pytest

from ckptbench.probe.pagecache import Mount, dirty_bytes, mount_of, unplaced_bytes, unsynced_bytes
from tests.support import needs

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


def test_on_an_overlay_data_that_is_written_over_older_data_is_unsynced(tmp_path):
    needs.root()
    lower, upper, work, top = folders = [tmp_path / name for name in "luwt"]
    for folder in folders:
        folder.mkdir()
    options = f"lowerdir={lower},upperdir={upper},workdir={work}"
    mount = ["mount", "-t", "overlay", "-o", options, "overlay", top]
    if (
        mount_of(str(tmp_path)).filesystem not in ("ext4", "xfs")
        or subprocess.run(mount).returncode
    ):
        pytest.skip("needs an overlay on ext4 or XFS")
    try:
        with open(top / "file", "wb", buffering=0) as file:
            counts = []
            for _ in range(5):  # Another test's sync may write the file out meanwhile.
                os.pwrite(file.fileno(), bytes(SIZE), 0)
                counts.append(unsynced_bytes(file.name, SIZE, Mount(str(top), "overlay")))
                os.fsync(file.fileno())
                assert unsynced_bytes(file.name, SIZE, Mount(str(top), "overlay")) == 0
            assert SIZE in counts[1:]
    finally:
        subprocess.run(["umount", top], check=True)
