import hashlib
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptbench.rank.state.pattern import Pattern
from ckptbench.workloads.dtypes import DTYPES
from ckptbench.workloads.shards import Shard

KINDS = ("random", "weights", "zeros")
BIG = Shard.whole("w", "bfloat16", (1024, 512))


def generate(shard, kind="random", seed=7, step=1):
    return b"".join(data.tobytes() for _, data in Pattern(seed, kind).chunks(shard, step))


def test_the_bytes_never_change_because_kept_checkpoints_depend_on_them():
    shards = [Shard.whole("a.b", dtype, (70_000,)) for dtype in sorted(DTYPES)]
    digests = {
        kind: hashlib.sha256(b"".join(generate(s, kind, step=3) for s in shards)).hexdigest()[:16]
        for kind in KINDS
    }
    assert digests == {
        "random": "e50bb08509ed50b6",
        "weights": "2c25ffdee8c08b61",
        "zeros": "5bf500af9578a985",
    }


@pytest.mark.parametrize("kind", KINDS)
def test_no_block_repeats_across_tensors_steps_or_seeds(kind):
    other = Shard.whole("v", "bfloat16", BIG.shape)
    variants = [(BIG, 7, 1), (other, 7, 1), (BIG, 8, 1), (BIG, 7, 2), (BIG, 7, 3)]
    data = b"".join(generate(shard, kind, seed, step) for shard, seed, step in variants)
    blocks = [data[start : start + 4096] for start in range(0, len(data), 4096)]
    assert len(set(blocks)) == len(blocks)


@pytest.mark.parametrize(
    ("kind", "least", "most"), [("random", 1, 1.01), ("weights", 0.7, 0.85), ("zeros", 0, 0.02)]
)
def test_the_kind_sets_how_well_the_bytes_compress(kind, least, most):
    assert least <= len(zlib.compress(generate(BIG, kind))) / BIG.size_bytes <= most


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_weights_are_small_finite_numbers(dtype):
    data = bytearray(generate(Shard.whole("w", dtype, (50_000,)), "weights", step=9))
    values = torch.frombuffer(data, dtype=getattr(torch, dtype)).float()
    assert 0.01 < values.std() < 0.05


@given(st.sampled_from(KINDS), st.sampled_from(["bfloat16", "float32", "bool"]), st.data())
def test_any_shard_is_a_slice_of_its_whole_tensor(kind, dtype, data):
    shape = data.draw(st.tuples(st.integers(1, 400), st.integers(1, 300), st.integers(1, 3)))
    rows, columns = (range(n)[data.draw(st.slices(n))] for n in shape[:2])
    r, c = (slice(min(s, default=0), max(s, default=-1) + 1) for s in (rows, columns))
    size = (r.stop - r.start, c.stop - c.start, shape[2])
    whole = np.frombuffer(generate(Shard.whole("w", dtype, shape), kind), np.uint8)
    expected = whole.reshape(*shape[:2], -1)[r, c].tobytes()
    assert generate(Shard("w", dtype, shape, (r.start, c.start, 0), size), kind) == expected
