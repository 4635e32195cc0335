"""The collectives that ranks make of a TCPStore."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptbench.errors import PeerLostError
from ckptbench.launch.assignment import hosts_of, seating_of
from ckptbench.rank.engines.group import RankGroup
from ckptbench.rank.engines.torchgroup import meet


@pytest.fixture
def on_ranks(monkeypatch):
    def run(size, work):
        listener = socket.create_server(("127.0.0.1", 0), backlog=size)
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(listener.getsockname()[1]))
        monkeypatch.setenv("WORLD_SIZE", str(size))
        stores = [meet(listener.detach()), *(meet() for _ in range(size - 1))]
        groups = [RankGroup(stores.pop(0), rank, size) for rank in range(size)]
        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(work, groups))

    return run


@pytest.mark.parametrize("size", [1, 2, 3, 45])
def test_each_collective_gives_its_known_answer(size, on_ranks):
    def work(group):
        twin, rank = group.twin(), group.rank
        own = twin.scatter([f"for {n}" for n in range(size)] if rank == 0 else [], str)
        assert (own, group.from_first(rank, int)) == (f"for {rank}", 0)
        assert group.any(rank == size - 1) and not group.any(False) and group.any(True)
        return group.gather(bytes([rank]) * 100_000, bytes)

    results = on_ranks(size, work)
    assert results[0] == [bytes([rank]) * 100_000 for rank in range(size)]
    assert not any(results[1:])


def test_a_value_may_be_larger_than_one_request_of_the_store(on_ranks):
    def work(group):
        own = group.from_first(bytes(9 * 2**20), bytes) + bytes([group.rank])
        return [(len(each), each[-1]) for each in group.gather(own, bytes)]

    assert on_ranks(3, work)[0] == [(9 * 2**20 + 1, rank) for rank in range(3)]


def test_no_rank_leaves_a_barrier_before_all_have_come(on_ranks):
    arrived = []

    def work(group):
        arrived.append(group.rank)
        group.barrier()
        return len(arrived)

    assert on_ranks(30, work) == [30] * 30


def test_a_long_run_leaves_no_keys_behind(on_ranks):
    def work(group):
        for _ in range(100):
            group.scatter(group.gather(group.from_first(1, int), int), int)
        return group.store.num_keys()

    assert max(on_ranks(3, work)) < 10


def test_the_end_of_rank_0_is_a_lost_peer(on_ranks):
    def work(group):
        if group.rank == 0:
            group.store = None
            return
        with pytest.raises(PeerLostError):
            group.barrier()

    on_ranks(2, work)


@given(st.lists(st.integers(0, 4)))
def test_the_seating_gives_each_ranks_host_back(hosts):
    assert list(hosts_of(seating_of(hosts))) == hosts


def test_equal_hosts_travel_as_three_numbers():
    assert seating_of([rank // 8 for rank in range(16_384)]) == ((0, 2048, 8),)
