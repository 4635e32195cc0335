import pytest

from ckptbench.probe.pagecache import mount_of


@pytest.fixture
def on_disk(tmp_path):
    """What is unsynced can be seen only on a real file system."""
    if mount_of(str(tmp_path)).filesystem not in ("ext4", "xfs", "btrfs"):
        pytest.skip("needs ext4, XFS or Btrfs")
