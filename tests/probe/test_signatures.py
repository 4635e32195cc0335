"""What the recorder remembers of a job's states, to tell whether two saves hold the same one."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ckptbench.probe import tensors


@pytest.fixture(autouse=True)
def forgetting():
    yield
    tensors.forget()


def weak_references():
    gc.collect()
    return sum(type(each) is StorageWeakRef for each in gc.get_objects())


def test_nothing_of_a_freed_copy_outlives_the_next_save():
    before = weak_references()
    signatures = {tensors.signature_of({"weight": torch.ones(8)}) for _ in range(40)}
    assert len(signatures) == 40
    assert weak_references() - before == 1


def test_a_state_is_recognised_after_saves_of_copies_until_it_changes():
    state = {"weight": torch.ones(8)}
    first = tensors.signature_of(state)
    for _ in range(40):
        assert tensors.signature_of({"weight": state["weight"].clone()}) != first
    assert tensors.signature_of(state) == first
    state["weight"].add_(1)
    assert tensors.signature_of(state) != first
