"""Whether a file is whole. The truth is whether its own library wrote all of it."""

import argparse
import collections
import io
import os
import random

import numpy as np
import pytest
import safetensors.torch
import torch

from ckptbench.workloads.integrity import NOT_CHECKED, WHOLE, check_file


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def torch_file(state=None, **options):
    layer = torch.nn.Linear(40, 30)
    state = state or {
        "model": layer.state_dict(),
        "module": layer,
        "views": [layer.weight[1:], torch.ones(7, dtype=torch.bfloat16), torch.ones(3) > 0],
        "others": [argparse.Namespace(a=1), collections.deque([1]), np.arange(5), Payload()],
    }
    torch.save(state, file := io.BytesIO(), **options)
    return file.getvalue()


def npz_file():
    np.savez(file := io.BytesIO(), a=np.arange(500))
    return file.getvalue()


LEGACY = {"_use_new_zipfile_serialization": False}
FILES = {
    "optimizer.pt": torch_file,
    "random_states_0.pkl": torch_file,
    "pytorch_model.bin": lambda: torch_file(**LEGACY),
    "last.ckpt": lambda: torch_file(**LEGACY, pickle_protocol=4),
    "model.safetensors": lambda: safetensors.torch.save({"w": torch.ones(500)}),
    "weights.npz": npz_file,
    "trainer_state.json": lambda: b'{"global_step": 500, "log_history": [{"loss": NaN}]}',
}


def check(name, data):
    return check_file(name, len(data), lambda offset, size: data[offset : offset + size])


@pytest.mark.parametrize("name", FILES)
def test_a_whole_file_passes_and_every_cut_is_found(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = FILES[name]()
    assert check(name, data) == WHOLE
    sizes = [*range(30), *range(30, len(data), 7), len(data) - 1]
    assert [size for size in sizes if not check(name, data[:size]).damage] == []
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", FILES)
def test_random_damage_never_raises(name):
    whole, rng = FILES[name](), random.Random(0)
    for _ in range(300):
        data = bytearray(whole)
        for _ in range(3):
            data[rng.randrange(len(data))] = rng.randrange(256)
        check(name, bytes(data))


def test_the_directory_of_an_archive_inside_a_cut_one_does_not_count():
    inner = torch_file({"a": torch.ones(3)})
    data = torch_file({"nested": torch.tensor(list(inner), dtype=torch.uint8)})
    assert check("model.pt", data[: data.index(inner) + len(inner)]).damage


def test_hdf5_is_held_to_the_size_in_its_superblock():
    """MATLAB wrote this file, which has a header of its own in its first 512 bytes."""
    scipy = pytest.importorskip("scipy.io.matlab")
    path = os.path.join(os.path.dirname(scipy.__file__), "tests/data/testhdf5_7.4_GLNX86.mat")
    with open(path, "rb") as file:
        data = file.read()
    moved = data[512:] + bytes(512)
    assert check("tf_model.h5", moved) == WHOLE and check("tf_model.h5", moved[:-1]).damage


def test_what_holds_no_data_is_damage_and_an_unknown_format_is_never_called_whole():
    assert "LFS" in check("model.bin", b"version https://git-lfs.github.com/spec/v1\n").damage
    assert "never written" in check("model.pt", bytes(5000)).damage
    assert check("model.gguf", b"GGUF" + bytes(99)) == check("_SUCCESS", b"") == NOT_CHECKED
