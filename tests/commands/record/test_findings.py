"""Each finding appears for a plain job that has the fault, and for none that lacks it."""

import re
import sys

import pytest

from tests.support.jobs import (
    MODEL_BYTES,
    TWO_RANKS,
    codes,
    loop,
    message,
    recorded,
    recorded_loop,
)
from tests.support.needs import tmpfs

pytestmark = pytest.mark.usefixtures("on_disk")

SAFE = """
def save(step):
    with open("out/next", "wb") as file:
        torch.save(model.state_dict(), file)
        file.flush()
        os.fsync(file.fileno())
    os.replace("out/next", "out/model.pt")
    sync("out")
"""
RENAMES_UNSYNCED = """
def save(step):
    torch.save(model.state_dict(), "out/next")
    os.replace("out/next", "out/model.pt")
"""
IN_PLACE = """
def save(step):
    torch.save(model.state_dict(), "out/model.pt")
    sync("out/model.pt")
"""
DELETES_FIRST = """
import shutil
def save(step):
    shutil.rmtree(f"out/{step - 4 * KEPT}", ignore_errors=True)
    os.mkdir(f"out/{step}")
    torch.save(model.state_dict(), f"out/{step}/model.pt")
    sync(f"out/{step}/model.pt")
"""
TWICE = """
from safetensors.torch import save_file
def save(step):
    for name in ("best", "last"):
        save_file(model.state_dict(), f"out/{name}-{step}")
        sync(f"out/{name}-{step}")
        CHANGE
"""
COPIES = """
import shutil
def save(step):
    torch.save(model.state_dict(), "out/last.pt")
    shutil.copy("out/last.pt", f"out/{step}.pt")
    sync("out/last.pt")
    sync(f"out/{step}.pt")
"""
JOBS = {
    "keeps a copy of what it overwrites": (COPIES, {"written-twice"}),
    "safe": (SAFE, set()),
    "renames unsynced": (RENAMES_UNSYNCED, {"engine-unsynced", "deleted-too-early"}),
    "in place": (IN_PLACE, {"deleted-too-early"}),
    "deletes first": (DELETES_FIRST.replace("KEPT", "1"), {"deleted-too-early"}),
    "deletes first but keeps two": (DELETES_FIRST.replace("KEPT", "2"), set()),
    "twice": (TWICE.replace("CHANGE", ""), {"written-twice"}),
    "an average of the weights": (TWICE.replace("CHANGE", "model.weight.data.mul_(0.9)"), set()),
}


@pytest.mark.parametrize(("body", "expected"), JOBS.values(), ids=JOBS)
def test_a_job_has_exactly_its_faults(cli, body, expected):
    done, case = recorded_loop(cli, body)
    assert codes(case) == expected, done.stderr
    assert len(case["saves"]) == 3
    if "engine-unsynced" not in expected:
        assert all(save["save_s"] and not save["unsynced_bytes"] for save in case["saves"])


def test_data_is_durable_when_someone_else_has_synced_it(cli):
    body = """
    import subprocess
    def save(step):
        torch.save(model.state_dict(), "out/model.pt")
    def at_end():
        time.sleep(1)
        subprocess.run(["sync", "out/model.pt"])
        time.sleep(0.3)
    """
    for _ in range(4):  # Another test may sync the whole file system during that second.
        _, case = recorded_loop(cli, body, steps=5)
        [save] = case["saves"]
        if (save["save_s"] or 0) > 0.9:
            break
        (cli.folder / "out/model.pt").unlink()
    assert save["save_s"] > 0.9 and save["unsynced_bytes"] == save["stored_bytes"] > MODEL_BYTES
    assert "4.01 MiB was still only in memory" in message(case, "engine-unsynced")


@pytest.mark.parametrize("upload", ["fs.put('out/model.pt', url)", "pass"])
def test_a_file_that_is_sent_on_and_deleted_is_no_lost_checkpoint(cli, s3, upload):
    keys = {"key": s3.options["access_key_id"], "secret": s3.options["secret_access_key"]}
    body = f"""
    import fsspec
    fs = fsspec.filesystem("s3", endpoint_url="{s3.endpoint_url}", **{keys})
    def save(step):
        url = f"{s3.place}/{{step}}.pt"
        torch.save(model.state_dict(), "out/model.pt")
        {upload}
        os.remove("out/model.pt")
    """
    _, case = recorded_loop(cli, body)
    is_seen = upload != "pass"
    assert (codes(case), case["files"]) == (set() if is_seen else {"upload-unseen"}, 1)
    assert (case["location"] == s3.place) == bool(case["saves"][0]["save_s"]) == is_seen


def test_ranks_that_write_one_file_write_it_twice(cli):
    body = """
    torch.distributed.init_process_group("gloo")
    def save(step):
        torch.save(model.state_dict(), f"out/{step}.pt")
    """
    _, case = recorded(cli, *TWO_RANKS, loop(cli, body))
    assert "save on rank 0 alone" in message(case, "written-twice")
    assert "one-writer" not in codes(case) and case["files"] == 1


@pytest.mark.thorough
def test_a_job_that_leaves_the_advised_time_between_saves_no_longer_waits(cli):
    body = """
    import torch.distributed.checkpoint as dcp
    class Slow(dcp.FileSystemWriter):
        def write_data(self, *arguments):
            time.sleep(0.3)
            return super().write_data(*arguments)
    saving = []
    def at_end():
        while saving:
            saving.pop().result()
    def save(step):
        time.sleep(PAUSE)
        at_end()
        saving.append(dcp.async_save(model.state_dict(), storage_writer=Slow(f"out/{step}")))
    """
    _, case = recorded_loop(cli, body.replace("PAUSE", "0"))
    advised = re.search(r"leave over ([\d.]+) (m?s)", message(case, "waits-for-previous"))
    advised_s = float(advised[1]) / (1000 if advised[2] == "ms" else 1)
    _, case = recorded_loop(cli, body.replace("PAUSE", str(advised_s + 2)), steps=9)
    assert "waits-for-previous" not in codes(case)


def test_memory_is_never_durable(cli):
    name = loop(cli, SAFE)
    with tmpfs(cli.folder / "out", "64m"):
        _, case = recorded(cli, sys.executable, name)
    assert "not-durable" in codes(case) and {save["save_s"] for save in case["saves"]} == {None}


def test_files_of_unknown_writers_are_not_put_down_to_rank_0(cli):
    body = """
        torch.distributed.init_process_group("gloo")
        import accelerate
        accelerator = accelerate.Accelerator(cpu=True)

        def write_own_file(models, weights, folder):
            with open(f"{folder}/shard-{rank}", "wb") as file:
                file.write(bytes(2**22))
            torch.distributed.barrier()

        accelerator.register_save_state_pre_hook(write_own_file)

        def save(step):
            accelerator.save_state(f"out/step-{step}")
    """
    done, case = recorded(cli, *TWO_RANKS, loop(cli, body))
    assert case["saves"][-1]["stored_bytes"] == pytest.approx(2 * 2**22, rel=0.01)
    assert "one-writer" not in codes(case) and "Rank 0 writes" not in done.stderr
