"""Our own collectives, on a tree of several levels."""

import queue
import socket
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptbench.errors import PeerLostError
from ckptbench.launch.job import hosts_of, seating_of
from ckptbench.rank.engines import group as trees


class Store:
    def __init__(self):
        self._values, self._lock = defaultdict(queue.SimpleQueue), threading.Lock()

    def set(self, key, value):
        self._queue(key).put(value.encode())

    def get(self, key):
        self._queue(key).put(value := self._queue(key).get())
        return value

    def _queue(self, key):
        with self._lock:
            return self._values[key]


def on_ranks(size, work, monkeypatch, store=None):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setattr(trees, "CHILDREN_OF_A_RANK", 3)
    store = store or Store()
    with ThreadPoolExecutor(size) as pool:
        doors = [trees._Door(store, rank, size) for rank in range(size)]
        return list(pool.map(lambda door: work(trees.RankGroup(door)), doors))


@pytest.mark.parametrize("size", [1, 2, 4, 5, 45])
def test_each_collective_gives_its_known_answer(size, monkeypatch):
    def work(group):
        twin, rank = group.twin(), group.rank
        own = twin.scatter([f"for {n}" for n in range(size)] if rank == 0 else [])
        assert (own, group.from_first(rank)) == (f"for {rank}", 0)
        assert group.any(rank == size - 1) and not group.any(False)
        return group.gather(bytes([rank]) * 100_000), len(group._children) + bool(group._parent)

    results = on_ranks(size, work, monkeypatch)
    assert results[0][0] == [bytes([rank]) * 100_000 for rank in range(size)]
    assert not any(gathered for gathered, _ in results[1:])
    assert sum(sockets for _, sockets in results) == 2 * (size - 1)


def test_no_rank_leaves_a_barrier_before_all_have_come(monkeypatch):
    arrived = []

    def work(group):
        arrived.append(group.rank)
        group.barrier()
        return len(arrived)

    assert on_ranks(30, work, monkeypatch) == [30] * 30


def test_a_lost_rank_is_a_lost_peer_and_a_stranger_is_turned_away(monkeypatch):
    store = Store()
    strangers = []

    def publish(key, value):
        address, port, _ = value.split()
        strangers.append(socket.create_connection((address, int(port))))
        strangers[-1].sendall(bytes(40))
        Store.set(store, key, value)

    def work(group):
        if group.rank:
            group._parent.close()
            return
        with pytest.raises(PeerLostError):
            group.barrier()

    store.set = publish
    on_ranks(2, work, monkeypatch, store)
    assert strangers[0].recv(1) == b""


def test_a_rank_listens_on_the_interface_that_is_named(monkeypatch):
    fabric = [SimpleNamespace(family=socket.AF_INET, address="127.0.0.9")]
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"ib0": fabric})
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0,ib1")
    store = Store()
    on_ranks(2, lambda group: group.barrier(), monkeypatch, store)
    assert store.get("tree/0").startswith(b"127.0.0.9 ")


@given(st.lists(st.integers(0, 4)))
def test_the_seating_gives_each_ranks_host_back(hosts):
    assert list(hosts_of(seating_of(hosts))) == hosts


def test_equal_hosts_travel_as_three_numbers():
    assert seating_of([rank // 8 for rank in range(16_384)]) == ((0, 2048, 8),)
