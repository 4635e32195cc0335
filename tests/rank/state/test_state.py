import threading

import pytest

from ckptbench.rank.state.cuda import CudaDevice
from ckptbench.rank.state.pattern import Pattern
from ckptbench.rank.state.state import State
from ckptbench.rank.state.tensors import tensors_of
from ckptbench.workloads.image import lay_out
from ckptbench.workloads.shards import FilePlan, Shard
from tests.support import standin
from tests.support.gpu import GPU

SHARDS = (
    Shard.whole("flags", "bool", (33,)),
    Shard.whole("scalar", "float64", ()),
    Shard("rows", "bfloat16", (3000, 700), (901, 0), (1200, 700)),
    Shard("columns", "float32", (500, 3000), (7, 1001), (300, 1500)),
)
LAYOUT = lay_out([FilePlan("theirs", 1, SHARDS[:1]), FilePlan("ours", 0, SHARDS[1:])], rank=0)


@pytest.fixture(params=["host", "stand-in", pytest.param("cuda", marks=GPU)])
def device(request):
    if request.param == "stand-in":
        with standin.installed(local_rank=1):
            yield CudaDevice(1)
    else:
        yield CudaDevice(0) if request.param == "cuda" else None
        threading.setprofile(None)


def filled(device, kind="random", step=1):
    state = State(LAYOUT, Pattern(5, kind), device=device, buffers=2)
    state.fill(step)
    return state


@pytest.mark.parametrize("kind", ["random", "weights", "zeros"])
def test_steps_lead_to_the_bytes_that_verification_regenerates(device, kind):
    state = filled(device, kind)
    state.advance()
    state.advance()
    assert state.wrong_tensors(3) == []
    assert len(state.wrong_tensors(2)) == 2


def test_one_wrong_byte_is_found_and_survives_a_step(device):
    state = filled(device)
    start = next(start for shard, start in LAYOUT.placed_shards() if shard.name == "columns")
    state.arena.span(start + 1_700_001, 1).bitwise_xor_(1)
    state.arena.settle()
    state.advance()
    [(file, shard, index)] = state.wrong_tensors(2)
    assert (file.plan.name, shard.name, index) == ("ours", "columns", 1_700_001)


def test_a_spoiled_state_fails_verification(device):
    state = filled(device, "zeros")
    state.spoil()
    assert len(state.wrong_tensors(1)) == 2


def test_a_snapshot_holds_the_written_files_as_they_were(device):
    state = filled(device)
    snapshot = state.new_snapshot(LAYOUT.snapshot_bytes)
    state.arena.copy_to(snapshot)
    state.advance()
    size = LAYOUT.written[0].size_bytes
    assert snapshot.size_bytes < LAYOUT.size_bytes
    assert snapshot.view[:size] == filled(None).arena.view[:size]


def test_a_mark_spoils_every_tensor_and_the_next_step_takes_it_back(device):
    state = filled(device)
    state.mark()
    state.arena.settle()
    assert [(s.name, at) for _, s, at in state.wrong_tensors(1)] == [
        ("scalar", 7),
        ("flags", 32),
    ]
    state.advance()
    assert state.wrong_tensors(2) == []


def test_each_tensor_of_a_framework_is_a_whole_allocation_as_cuda_ipc_needs(device):
    state = State(LAYOUT, Pattern(5, "random"), device=device, separate=True)
    storages = [t.untyped_storage() for t in tensors_of(LAYOUT.files, state.arena).values()]
    assert sorted(each.nbytes() for each in storages) == sorted(s.size_bytes for s in SHARDS)
    assert all(each.resizable() for each in storages)  # A slice of another storage is not.


def test_the_buffers_of_an_arena_that_is_replaced_are_unpinned():
    with standin.installed(local_rank=0):
        state = State(LAYOUT, Pattern(5, "random"), device=CudaDevice(0), buffers=2, separate=True)
        for _ in range(3):
            state.rearrange(LAYOUT)
        assert len(standin.driver.pinned) == 2
