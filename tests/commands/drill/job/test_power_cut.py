"""The power cut that needs no root, beside a real one of an ext4 image."""

import fcntl
import os
import struct
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from tests.support import needs
from tests.support.command import wait_until
from tests.support.jobs import JOBS, drilled

_SHUT_DOWN, _WITHOUT_FLUSHING = 0x8004587D, struct.pack("I", 2)


@pytest.fixture
def image(tmp_path):
    needs.root()
    path = tmp_path / "disk.img"
    subprocess.run([needs.program("mkfs.ext4"), "-q", path, "256M"], check=True)
    return path


@contextmanager
def mounted(image):
    folder = image.with_suffix("")
    folder.mkdir(exist_ok=True)
    if subprocess.run(["mount", "-o", "loop", image, folder]).returncode:
        pytest.skip("needs a loop device")
    try:
        yield folder
    finally:
        subprocess.run(["umount", folder], check=True)


def survives_a_real_cut(image, *options):
    with mounted(image) as folder:
        words = (JOBS / "habits_job.py", folder, *options, "--hang-at", "9")
        job = subprocess.Popen([sys.executable, *words])
        try:
            wait_until(lambda: [path.name for path in folder.glob("step-*")] == ["step-8.pt"])
            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.ioctl(descriptor, _SHUT_DOWN, _WITHOUT_FLUSHING)
            os.close(descriptor)
        finally:
            job.kill()
            job.wait()
    with mounted(image) as folder:
        try:
            return torch.load(folder / "step-8.pt")["step"] == 8
        except (OSError, EOFError, RuntimeError):
            return False


@pytest.mark.parametrize(("habit", "is_safe"), [("safe", True), ("never-syncs", False)])
def test_its_verdict_is_that_of_a_real_cut(cli, image, habit, is_safe):
    with mounted(image) as folder:
        how = {"options": ("--fault", "power-cut"), "target": folder, "code": 0 if is_safe else 4}
        done, [fault] = drilled(cli, "habits", "--habit", habit, **how)
    assert "one possible outcome" in done.stdout
    assert survives_a_real_cut(image, "--habit", habit) == (not fault["is_loss"]) == is_safe
    assert is_safe or "is empty, because its data was still in the page cache" in fault["why"]


@pytest.mark.thorough
def test_a_name_whose_folder_was_never_synced_is_lost_as_in_a_real_cut(cli, image):
    options = ("--when", "every", "--fault", "power-cut")
    with mounted(image) as folder:
        _, faults = drilled(
            cli, "habits", "--no-folder-sync", options=options, target=folder, code=4
        )
    [lost] = [fault for fault in faults if fault["is_loss"]]
    assert (lost["crash_point"], lost["resumed_from_step"]) == ("forgotten-end", 4)
    assert not survives_a_real_cut(image, "--no-folder-sync")
    with mounted(image) as folder:
        assert torch.load(folder / "step-4.pt")["step"] == 4


def test_it_is_skipped_where_it_cannot_be_known(cli):
    with needs.tmpfs(cli.folder / "memory", "64m") as folder:
        done, _ = drilled(cli, "habits", options=("--fault", "power-cut"), target=folder, code=2)
    assert "no fault could be tried: tmpfs is in memory" in done.errors[0]
