"""Real checkpoints of every stack pass. Damage that breaks a resume is found, or owned up to."""

import os
import random
import shutil
from contextlib import contextmanager

import pytest

import ckptbench
from tests.support.needs import thorough
from tests.support.stackjobs import JOBS

pytestmark = pytest.mark.xdist_group("stack-jobs")
WITHOUT_A_LIST = ("accelerate", "ray_train")
"""Their checkpoints hold whatever the job has added, and do not say what that was."""


def changes_of(data, rng):
    yield "deleted", None
    if data:
        yield "emptied", b""
        yield "truncated", data[: rng.randrange(len(data))]
        for _ in range(4):
            place = rng.randrange(len(data))
            flipped = data[place] ^ 1 << rng.randrange(8)
            yield "flipped", data[:place] + bytes([flipped]) + data[place + 1 :]


@contextmanager
def changed(path, data):
    whole, times = path.read_bytes(), (path.stat().st_mtime,) * 2
    path.unlink()
    if data is not None:
        path.write_bytes(data)
        os.utime(path, times)
    yield
    path.write_bytes(whole)
    os.utime(path, times)


QUICK = ("trainer", "lightning", "dcp", "torchsnapshot", "sharded_model", "safetensors")
QUICK += ("torch_save", "torch_save_without_crcs")


def is_owned_up_to(checked, file, change, name):
    if change == "deleted":
        return checked.may_lack_files and name in WITHOUT_A_LIST
    return change == "flipped" and file in checked.unprotected_files


@pytest.mark.parametrize("name", [name if name in QUICK else thorough(name) for name in JOBS])
def test_whatever_breaks_a_resume_is_reported(stack_job, tmp_path, age, name):
    assert stack_job(name, tmp_path), stack_job.log.read_text()[-3000:]
    age(tmp_path)
    newest = max(tmp_path.glob(JOBS[name].newest))
    [case] = ckptbench.verify(tmp_path).cases
    assert case.exit_code == 0, case.error
    assert case.verification.newest.place == str(newest)
    assert len(case.verification.checkpoints) == (1 if name == "sharded_model" else 2)
    resumed = stack_job(name, tmp_path, newest)
    assert resumed, stack_job.log.read_text()[-3000:]

    # By itself, a checkpoint has no neighbour to show what it lacks.
    rng, found = random.Random(name), 0
    files = sorted(p for p in newest.rglob("*") if p.is_file()) if newest.is_dir() else [newest]
    for path in files:
        file = str(path.relative_to(newest if newest.is_dir() else newest.parent))
        for change, data in changes_of(path.read_bytes(), rng):
            with changed(path, data):
                try:
                    [case] = ckptbench.verify(newest).cases
                except ckptbench.RunError as error:
                    assert "does not exist" in str(error)
                    continue
                found += case.exit_code == 4
                if case.exit_code or is_owned_up_to(case.verification.newest, file, change, name):
                    continue
                assert stack_job(name, tmp_path, newest) == resumed, f"{file} was {change}"
    assert found >= len(files)


@pytest.mark.parametrize("name", ["deepspeed_zero_2", "megatron", thorough("ray_train")])
def test_a_pointer_that_is_gone_empty_or_stale_is_damage(stack_job, tmp_path, age, name):
    assert stack_job(name, tmp_path)
    age(tmp_path)
    newest = max(tmp_path.glob(JOBS[name].newest))
    [pointer] = [*newest.parent.glob("latest*"), *newest.parent.glob("*snapshot.json")]

    def flaws():
        [case] = ckptbench.verify(tmp_path).cases
        assert case.exit_code == 4
        return [f"{each.file} {each.what}" for each in case.verification.pointer_flaws]

    for data, words in ((None, "is missing"), (b"", "is empty" if "ray" not in name else "cannot")):
        with changed(pointer, data):
            assert f"{pointer.name} {words}" in flaws()[0]
    shutil.rmtree(newest)
    assert "which is missing" in flaws()[0]
    assert ckptbench.verify(tmp_path, latest=True).exit_code == 0


def test_a_neighbour_shows_the_file_that_accelerate_does_not_list(stack_job, tmp_path, age):
    assert stack_job("accelerate", tmp_path)
    age(tmp_path)
    for file in ("random_states_1.pkl", "scheduler.bin"):
        with changed(tmp_path / "checkpoints/checkpoint_1" / file, None):
            result = ckptbench.verify(tmp_path)
            assert f"{file} is missing, which checkpoints/checkpoint_0 has" in result.error
