import pytest

from ckptbench.probe.pagecache import mount_of


@pytest.fixture
def on_ext4(tmp_path):
    if mount_of(str(tmp_path)).filesystem != "ext4":
        pytest.skip("the known outcomes of a power cut are those of ext4")
