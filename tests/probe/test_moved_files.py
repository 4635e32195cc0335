"""A file that another rank moves away, between its sync and the next look at it."""

import os
import time

import pytest

from ckptbench.probe.files import Files


@pytest.mark.parametrize(("is_synced", "unsynced_bytes"), [(True, 0), (False, None)])
def test_a_moved_file_is_durable_only_if_it_was_synced(tmp_path, is_synced, unsynced_bytes):
    (tmp_path / "partial").mkdir()
    path, files, start = tmp_path / "partial/rank-1.pt", Files(), time.monotonic()
    path.write_bytes(bytes(2**20))
    call = {"number": 1, "start": start, "end": start, "step": 1, "place": str(path)}
    files.watch(call | {"files": {str(path): 2**20}}, lists_folder=False)
    [first] = files.looks(after_call=True)
    if not first["unsynced_bytes"] or first["mount"].is_memory:
        pytest.skip("needs a disk whose dirty pages the kernel counts")
    status = path.stat()
    if is_synced:
        files.note_changes([], [[time.monotonic(), status.st_dev, status.st_ino, status.st_size]])
    os.rename(path.parent, tmp_path / "step-1")
    [last] = files.looks(after_call=True)
    assert (last["unsynced_bytes"], last["is_durable"]) == (unsynced_bytes, is_synced)
