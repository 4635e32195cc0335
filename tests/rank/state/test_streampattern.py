import hashlib
import lzma

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ckptbench.rank.state.streampattern import BLOCK_BYTES, StreamPattern

SIZE = 3 * BLOCK_BYTES + 1001


def made(name="a", step=1, seed=7, offset=0, size=SIZE):
    data = np.zeros(size, np.uint8)
    StreamPattern(seed, step).fill(name, offset, data)
    return data


def test_its_bytes_never_change():
    assert hashlib.sha256(made()).hexdigest()[:16] == "ee4b339a19981fd5"


@given(st.integers(0, SIZE), st.integers(0, SIZE))
def test_any_range_is_that_range_of_the_file_and_a_wrong_bit_is_placed(start, size):
    whole = made(size=2 * SIZE)
    part = made(offset=start, size=size)
    assert (part == whole[start : start + size]).all()
    assert StreamPattern(7, 1).difference("a", start, part) is None
    if size:
        part[size * 7 // 8] ^= 1
        assert StreamPattern(7, 1).difference("a", start, part) == size * 7 // 8


def test_no_block_repeats_across_files_steps_or_seeds_and_a_long_window_gains_nothing():
    keys = ({}, {"name": "b"}, {"step": 2}, {"seed": 8})
    data = np.concatenate([made(size=4 * BLOCK_BYTES, **key) for key in keys])
    assert len(np.unique(data.view("<u8"))) == len(data) // 8
    assert len(lzma.compress(data, preset=3)) > len(data)
