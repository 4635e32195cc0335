"""The barriers and gathers that ranks coordinate with.

They run over a tree of sockets, so that N ranks open about N connections. gloo would open N².
"""

import os
import pickle
import secrets
import socket
import struct
import time
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from ckptbench.errors import RankError, as_lost_peer, host_failure
from ckptbench.launch import network
from ckptbench.rank.engines.torchgroup import meet
from ckptbench.rank.engines.translation import translating
from ckptbench.specs.method import CHILDREN_OF_A_RANK

T = TypeVar("T")

_LENGTH = struct.Struct("!Q")
_GREETING = struct.Struct("!32sII")
"""The parent's token, the number of the tree, and the child's rank."""
_GREETING_S = 10


class _Door:
    """Where a rank's children connect, for each of its trees."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        first = CHILDREN_OF_A_RANK * rank + 1
        self._children = range(first, min(first + CHILDREN_OF_A_RANK, size))
        self._token, self._trees = secrets.token_hex(16), 0
        self._arrived: dict[tuple[int, int], socket.socket] = {}
        if self._children:
            family, address = _own_address()
            self._listener = socket.create_server((address, 0), family=family)
            port = self._listener.getsockname()[1]
            store.set(f"tree/{rank}", f"{address} {port} {self._token}")

    def new_tree(self) -> tuple[socket.socket | None, dict[int, socket.socket]]:
        """Connect to the parent, and wait for the children."""
        self._trees += 1
        parent = None
        if self.rank:
            address, port, token = self.store.get(f"tree/{_parent_of(self.rank)}").split()
            parent = _reach(_parent_of(self.rank), address.decode(), int(port))
            network.keep_alive(parent)
            parent.sendall(_GREETING.pack(token, self._trees, self.rank))
        while any((self._trees, child) not in self._arrived for child in self._children):
            self._admit()
        return parent, {child: self._arrived.pop((self._trees, child)) for child in self._children}

    def _admit(self) -> None:
        connection, _ = self._listener.accept()
        connection.settimeout(_GREETING_S)
        try:
            token, tree, rank = _GREETING.unpack(_read(connection, _GREETING.size))
        except OSError:
            token, tree, rank = b"", 0, 0
        if not secrets.compare_digest(token, self._token.encode()):  # A port scanner, perhaps.
            connection.close()
            return
        connection.settimeout(None)  # The leader finds hangs, and can name the rank.
        network.keep_alive(connection)
        self._arrived[tree, rank] = connection


class RankGroup:
    def __init__(self, door: _Door) -> None:
        self._door, self.rank, self.size = door, door.rank, door.size
        self.store = door.store
        """The meeting place, at which torch.distributed can start too."""
        with _among_peers():
            self._parent, self._children = door.new_tree()

    @classmethod
    def join(cls, listen_fd: int | None = None) -> "RankGroup":
        """Meet the ranks that torch's usual variables name. Rank 0 listens on `listen_fd`."""
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        with _among_peers():
            return cls(_Door(meet(listen_fd), rank, size))

    def twin(self) -> "RankGroup":
        """Make another group of the same ranks, for another thread's collectives."""
        return RankGroup(self._door)

    def barrier(self) -> None:
        self.any(False)

    def clock(self) -> float:
        """Read the time when all ranks are here. None goes on before all have read theirs."""
        self.barrier()
        now_s = time.monotonic()
        self.barrier()
        return now_s

    def any(self, flag: bool) -> bool:
        """Tell every rank whether any of them has set the flag."""
        with _among_peers():
            flags = [_receive(child) for child in self._children.values()]
            own = b"1" if flag or any(flags) else b""
            if self._parent:
                _send(self._parent, own)
            return bool(self._hand_down(own))

    def gather(self, value: T) -> list[T]:
        """Bring every rank's value to rank 0. The others get an empty list."""
        values = {self.rank: pickle.dumps(value)}
        with _among_peers():
            for child in self._children.values():
                values |= pickle.loads(_receive(child))
            if self._parent:
                _send(self._parent, pickle.dumps(values))
                return []
        return [pickle.loads(values[rank]) for rank in range(self.size)]

    def scatter(self, values: list[T]) -> T:
        """Give each rank its own item of rank 0's list."""
        with _among_peers():
            items = dict(enumerate(values))
            if self._parent:
                items = pickle.loads(_receive(self._parent))
            for child, connection in self._children.items():
                below = {rank: item for rank, item in items.items() if _is_below(rank, child)}
                _send(connection, pickle.dumps(below))
        return items[self.rank]

    def from_first(self, value: T) -> T:
        """Give every rank the value of rank 0."""
        with _among_peers():
            return cast(T, pickle.loads(self._hand_down(b"" if self.rank else pickle.dumps(value))))

    def _hand_down(self, firsts: bytes) -> bytes:
        data = _receive(self._parent) if self._parent else firsts
        for child in self._children.values():
            _send(child, data)
        return data


def _own_address() -> tuple[socket.AddressFamily, str]:
    """Take the address on the way to rank 0, unless another interface is named."""
    family, address = network.own_address_towards(os.environ["MASTER_ADDR"])
    named = os.environ.get("GLOO_SOCKET_IFNAME", "lo").split(",")[0]
    if named in ("lo", network.interface_of(address)):
        return family, address
    return network.address_of(named) or (family, address)


def _reach(rank: int, address: str, port: int) -> socket.socket:
    try:
        return socket.create_connection((address, port))
    except ConnectionRefusedError:  # That rank has ended, and the leader says why.
        raise
    except OSError as error:
        raise host_failure(error) or RankError(
            f"it cannot reach rank {rank} at {address}: {error.strerror}. Name an interface "
            "that joins all hosts in GLOO_SOCKET_IFNAME"
        ) from error


def _parent_of(rank: int) -> int:
    return (rank - 1) // CHILDREN_OF_A_RANK


def _is_below(rank: int, top: int) -> bool:
    while rank > top:
        rank = _parent_of(rank)
    return rank == top


def _send(connection: socket.socket, data: bytes) -> None:
    connection.sendall(_LENGTH.pack(len(data)) + data)


def _receive(connection: socket.socket) -> bytes:
    [size] = _LENGTH.unpack(_read(connection, _LENGTH.size))
    return _read(connection, size)


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError("a rank closed its connection")
        data += more
    return data


def _among_peers() -> AbstractContextManager[None]:
    """Report a failed collective as the loss of a peer, unless this host lacks something."""
    return translating(Exception, _failure)


def _failure(error: Exception) -> RankError | None:
    if not isinstance(error, OSError | RuntimeError):
        return None
    return host_failure(error) or as_lost_peer(error)
