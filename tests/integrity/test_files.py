"""Whether one file is whole. The truth is what its own library makes of it."""

import argparse
import collections
import io
import os
import pickle
import random
import struct
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from ckptbench.integrity.orders import FileOrder
from ckptbench.integrity.reader import Reader
from ckptbench.integrity.scan import scan
from ckptbench.specs.storesettings import TransferSettings
from ckptbench.transfer.store import open_store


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


def npz_file(save=np.savez):
    save(file := io.BytesIO(), a=np.arange(500))
    return file.getvalue()


def without_crcs(state):
    torch.serialization.set_crc32_options(False)
    try:
        return torch_file(state)
    finally:
        torch.serialization.set_crc32_options(True)


LEGACY = {"_use_new_zipfile_serialization": False}
FILES = {
    "optimizer.pt": torch_file,
    "random_states_0.pkl": torch_file,
    "state.pkl": lambda: pickle.dumps({"a": np.arange(50), "b": Payload(), (1, 2): {3}}),
    "pytorch_model.bin": lambda: torch_file(**LEGACY),
    "last.ckpt": lambda: torch_file(**LEGACY, pickle_protocol=4),
    "model.safetensors": lambda: safetensors.torch.save({"w": torch.ones(500)}),
    "weights.npz": npz_file,
    "packed.npz": lambda: npz_file(np.savez_compressed),
    "trainer_state.json": lambda: b'{"global_step": 500, "log_history": [{"loss": NaN}]}',
}
WRITERS = {
    "model.pt": torch_file,
    "no-crc.pt": without_crcs,
    "old.pt": lambda state: torch_file(state, **LEGACY),
    "model.safetensors": safetensors.torch.save,
}


@pytest.fixture
def check(local, monkeypatch):
    monkeypatch.chdir(local.place)
    with open_store(local, TransferSettings(concurrency=2)) as store:

        def check(name, data, *, is_quick=False, chunk_bytes=2**22):
            with open(name, "wb") as file:
                file.write(data)
            reader = Reader(store)
            reader.chunk_bytes = chunk_bytes
            order = FileOrder(name=name, size_bytes=len(data))
            return scan(reader, [order], is_quick=is_quick)[0]

        yield check
    assert not os.path.exists("ran")


@pytest.mark.parametrize("is_quick", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_a_whole_file_passes_and_every_cut_is_found(check, name, is_quick):
    data = FILES[name]()
    report = check(name, data, is_quick=is_quick)
    assert (report.kind, report.unknown_bytes) == (None, None)
    sizes = [*range(30), *range(30, len(data), 29), len(data) - 1]
    assert [n for n in sizes if not check(name, data[:n], is_quick=is_quick).kind] == []


@pytest.mark.parametrize("name", FILES)
def test_random_damage_never_raises(check, name):
    whole, rng, found = FILES[name](), random.Random(0), 0
    for _ in range(400):
        data = bytearray(whole)
        for _ in range(rng.choice((1, 3, 20))):
            start = rng.choice((rng.randrange(len(data)), -rng.randrange(min(len(data), 700))))
            data[start] = rng.choice((0, 255, rng.randrange(256)))
        found += bool(check(name, bytes(data)).kind)
    assert found


def test_every_flipped_bit_that_torch_notices_is_found(check):
    state = {"w": torch.arange(6.0)}
    whole, missed = torch_file(state), []
    for place in range(len(whole)):
        for bit in (0, 4, 7):
            data = bytearray(whole)
            data[place] ^= 1 << bit
            if not check("model.pt", data).kind:
                try:
                    assert torch.equal(torch.load("model.pt")["w"], state["w"])
                except Exception as error:
                    missed.append((place - len(whole), bit, str(error)[:80]))
    assert missed == []


def test_a_crc_is_joined_from_chunks(check):
    whole = torch_file({"w": torch.randn(50_000), "b": torch.randn(30_000)})
    assert not check("model.pt", whole, chunk_bytes=8192).kind
    for place in (2000, 199_000, 300_000):
        data = bytearray(whole)
        data[place - place % 4] ^= 1
        assert check("model.pt", data, chunk_bytes=8192).kind == "checksum"


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e5m2"])
def test_nan_is_named_and_infinity_is_no_damage(check, name, dtype):
    if name == "old.pt" and "float8" in dtype:
        pytest.skip("torch cannot load that either")
    for value, kind in ((float("nan"), "nan"), (-float("nan"), "nan"), (-float("inf"), None)):
        for place in (0, 40_001, -1):
            weight = torch.randn(300, 200)
            weight.view(-1)[place] = value
            state = {
                "a": torch.ones(3, dtype=torch.int8),
                "weight": weight.to(getattr(torch, dtype)),
            }
            report = check(name, WRITERS[name](state), chunk_bytes=2**15)
            assert (report.kind, report.damage) == (kind, "has NaN in weight" if kind else "")


def test_nan_outside_the_weights_is_no_damage(check):
    buffer, nan = torch.full((1000,), torch.nan), torch.full((3,), torch.nan)
    buffer[10:20] = 1
    state = {"w": buffer[10:20], "best": torch.tensor(torch.nan), "losses": nan, "callbacks": [nan]}
    assert not check("model.pt", torch_file(state | {"bits": nan.clone().view(torch.int32)})).kind
    state = {"optimizer": {"state": {0: {"exp_avg": nan}}}, "score.weight": torch.ones(2)}
    assert check("model.pt", torch_file(state)).damage == "has NaN in optimizer.state.0.exp_avg"


def with_natural_zeros(rng):
    torch.manual_seed(rng.randrange(1000))
    rows, width = rng.randrange(200, 400), rng.choice((64, 300, 1024, 2048))
    unused, dead, padded = (torch.randn(rows, width) for _ in range(3))
    unused[torch.rand(rows) < 0.9] = 0
    dead[torch.rand(rows) < 0.6] = 0
    dead[:, torch.rand(width) < 0.05] = 0
    padded[rows // 2 :], padded[:, -40:] = 0, 0
    return {
        "bias": torch.zeros(rng.randrange(5000)),
        "causal": torch.ones(1, 1200, 1200).tril(),
        "dead": dead,
        "flat": unused.flatten().clone(),
        "identity": torch.eye(1100),
        "lora_A": torch.randn(8, width),
        "lora_B": torch.zeros(width, 8),
        "mask": torch.full((1200, 1200), -torch.inf).triu(1),
        "padded": padded,
        "triangle": torch.randn(1200, 1200).triu(),
        "unused": unused.bfloat16(),
    }


@pytest.mark.parametrize("name", ["no-crc.pt", "model.safetensors"])
def test_zeros_that_training_leaves_are_no_damage(check, name):
    rng = random.Random(0)
    for _ in range(8):
        assert check(name, WRITERS[name](with_natural_zeros(rng))).damage == ""


@pytest.mark.parametrize("name", WRITERS)
def test_lost_blocks_are_found(check, name):
    torch.manual_seed(0)
    state = {"a": torch.randn(300, 500), "b": torch.randn(40_000), "c": torch.randn(64, 32, 3, 3)}
    whole, rng = WRITERS[name](state | {"d": torch.randn(99, 768).bfloat16()}), random.Random(0)
    for _ in range(60):
        start = 4096 * rng.randrange(len(whole) // 4096)
        end = min(start + 4096 * rng.choice((1, 2, 30, 1000)), len(whole))
        data = whole[:start] + bytes(end - start) + whole[end:]
        report = check(name, data, chunk_bytes=2**16)
        assert report.kind, (start, end)


def test_the_directory_of_an_archive_inside_a_cut_one_does_not_count(check):
    inner = torch_file({"a": torch.ones(3)})
    data = torch_file({"nested": torch.tensor(list(inner), dtype=torch.uint8)})
    assert check("model.pt", data[: data.index(inner) + len(inner)], is_quick=True).kind


def zipped(content, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method, compresslevel=1) as archive:
        archive.writestr("a/data.pkl", content)
    return file.getvalue()


def test_hostile_files_end_the_check_and_not_the_process(check):
    """An ordinary unpickler hangs, crashes or takes gigabytes for each of these."""
    doubling = b"\x80\x02}K\x00" + b"2\x86" * 200 + b"K\x00s."
    nested = b"\x80\x02}K\x00" + b"\x85" * 200_000 + b"K\x00s."
    huge = struct.pack("<Q", 2**40)
    pickles = (
        doubling,
        nested,
        b"\x80\x02Nr\xff\xff\xff\x7f.",
        b"\x80\x05\x96" + huge,
        b"\x80\x04\x8e" + huge,
    )
    for data in pickles:
        assert not check("model.pt", zipped(data)).kind
        check("state.pkl", data)
    for header in (
        b"[" * 10**6,
        b'{"w":{"dtype":"F32","shape":[%b9],"data_offsets":[0,4]}}' % (b"9," * 10**6),
    ):
        assert check("model.safetensors", struct.pack("<Q", len(header)) + header + bytes(4)).kind
    assert check("model.safetensors", huge + b"{}").kind
    bomb = zipped(bytes(300 * 2**20), zipfile.ZIP_DEFLATED)
    assert check("model.pt", bomb).damage == "is refused: it unpacks to 300 MiB"


def test_hdf5_is_held_to_the_size_in_its_superblock(check):
    """MATLAB wrote this file, which has a header of its own in its first 512 bytes."""
    scipy = pytest.importorskip("scipy.io.matlab")
    path = os.path.join(os.path.dirname(scipy.__file__), "tests/data/testhdf5_7.4_GLNX86.mat")
    with open(path, "rb") as file:
        moved = file.read()[512:] + bytes(512)
    assert not check("tf_model.h5", moved).kind and check("tf_model.h5", moved[:-1]).kind


def test_what_holds_no_data_is_damage_and_an_unknown_format_is_never_called_whole(check):
    assert "LFS" in check("model.bin", b"version https://git-lfs.github.com/spec/v1\n").damage
    assert "never written" in check("model.pt", bytes(5000)).damage
    assert check("model.gguf", b"GGUF" + bytes(99)).unknown_bytes == 103
    assert check("_SUCCESS", b"").unknown_bytes == 0
    for text in ('\ufeff{"a": 1}\r\n', '{"a": 1}\n{"a": 2}\n'):
        assert not check("log.json", text.encode()).kind
