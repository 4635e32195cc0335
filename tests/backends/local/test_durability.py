"""A result says `fsync` only where that is known to hold."""

import shutil

import pytest

from ckptbench import load_results
from ckptbench.backends.local.mounts import MountKind
from ckptbench.host import Mount
from tests.support.command import ONCE, ROOT, TINY
from tests.support.needs import root


@pytest.mark.parametrize(
    ("mount", "durability"),
    [
        (("ext4", "rw,relatime", "/dev/sda1"), "fsync"),
        (("nfs4", "rw,hard", "server:/"), "fsync"),
        (("ext4", "rw,nobarrier", "/dev/sda1"), "unknown"),
        (("ext4", "rw", "/dev/zram0"), "none"),
        (("overlay", "rw,upperdir=/of/the/host,fsync=volatile", "overlay"), "none"),
        (("overlay", "rw,upperdir=/of/the/host,volatile", "overlay"), "none"),
        (("overlay", "rw,upperdir=/of/the/host", "overlay"), "unknown"),
        (("9p", "rw", "none"), "unknown"),
        (("somefs", "rw", "none"), "unknown"),
    ],
    ids=str,
)
def test_each_mount_has_its_durability(mount, durability):
    assert MountKind(Mount("/", *mount)).durability == durability


@pytest.mark.parametrize(("below", "option"), [("", ",volatile"), ("tmpfs", "")])
def test_a_real_overlay_that_cannot_sync_is_not_called_durable(cli, below, option):
    root()
    script = "mkdir layers merged; " + ("mount -t tmpfs none layers; " if below else "")
    script += "cd layers; mkdir low up work; mount -t overlay overlay ../merged "
    script += f'-o lowerdir=$PWD/low,upperdir=$PWD/up,workdir=$PWD/work{option}; cd ..; exec "$@"'
    under = ("unshare", "--mount", "sh", "-ec", script, "sh")
    done = cli("run", "--target", "merged", *TINY, *ONCE, "--strategy", "sync", under=under)
    assert "warning (not-durable)" in done.stderr and "each save is written" in done.stdout


def test_a_result_of_release_1_is_corrected_as_it_is_read(tmp_path):
    [source] = ROOT.glob("tests/released/1.1/history/*.json")
    assert load_results(source)[0].cases[0].storage.durability == "fsync"
    old = shutil.copy(source, tmp_path / "old.json")
    text = old.read_text().replace('"ext4"', '"overlay"').replace('"rw,', '"rw,volatile,')
    old.write_text(text)
    [case] = load_results(old)[0].cases
    assert case.storage.durability == "none" and "not-durable" in {w.code for w in case.warnings}
