"""The barriers and gathers that ranks coordinate with, on the TCPStore at which they meet.

N ranks open about N connections to it. A gloo group would open N², and its barrier is slower.
"""

import os
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from ckptbench.rank.engines.torchgroup import among_peers, meet

T = TypeVar("T")

_FLAG_SHIFT = 40
"""One counter holds the arrivals in its low bits, and the flags that were set above them."""
_MOST_REQUEST_BYTES = 4 * 2**20  # The libuv server takes 8 MiB.
_PIECE = struct.Struct("!II")
"""The rank and the length of each piece of a gather."""
_TIMED_BARRIERS = 5


class RankGroup:
    """Every collective ends in one meeting, which the last rank to arrive closes with a key."""

    def __init__(self, store: Any, rank: int, size: int, name: str = "main") -> None:
        self.store = store
        """torch.distributed can start on it too."""
        self.rank, self.size, self._name = rank, size, name
        self._meetings = self._flags = self._twins = 0
        self._data_keys: dict[int, str] = {}

    @classmethod
    def join(cls, listen_fd: int | None = None) -> "RankGroup":
        """Meet the ranks that torch's usual variables name. Rank 0 listens on `listen_fd`."""
        return cls(meet(listen_fd), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    def twin(self) -> "RankGroup":
        """Make a group for another thread. A connection serves one call at a time."""
        self._twins += 1
        return RankGroup(meet(), self.rank, self.size, f"{self._name}-{self._twins}")

    def leave(self) -> None:
        """End with a barrier. Rank 0 holds the store, so it stays until all have passed that."""
        self.barrier()
        with among_peers():
            if self.rank == 0 and self.size > 1:
                self.store.get("all have left")
            elif self.rank and self.store.add("left", 1) == self.size - 1:
                with suppress(RuntimeError):
                    self.store.set("all have left", "")

    def barrier(self) -> None:
        self.any(False)

    def barrier_s(self) -> float:
        """Time a barrier at which no rank is late."""
        times_s = []
        for _ in range(_TIMED_BARRIERS):
            start_s = time.monotonic()
            self.barrier()
            self.barrier()
            times_s.append((time.monotonic() - start_s) / 2)
        return min(times_s)

    def clock(self) -> float:
        """Read the time when all ranks are here. None goes on before all have read theirs."""
        self.barrier()
        now_s = time.monotonic()
        self.barrier()
        return now_s

    def any(self, flag: bool) -> bool:
        """Tell every rank whether any of them has set the flag."""
        if self.size == 1:
            return flag
        self._meetings += 1
        closed = f"{self._name}/{self._meetings}"
        with among_peers():
            count = self.store.add(self._name, 1 + (flag << _FLAG_SHIFT))
            flags, arrivals = divmod(count, 1 << _FLAG_SHIFT)
            if arrivals % self.size == 0:
                self.store.set(closed, str(flags))
            else:
                if arrivals % self.size == 1:  # The first to arrive has time to spare.
                    self._forget(self._meetings - 2)
                flags = int(self.store.get(closed))
        self._data_keys.pop(self._meetings - 2, None)
        is_set, self._flags = flags > self._flags, flags
        return bool(is_set)

    def gather(self, value: T, kind: Any) -> list[T]:
        """Bring every rank's value, of that type, to rank 0. The others get an empty list."""
        if self.size == 1:
            return [value]
        key = self._data_key()
        with among_peers():
            for piece in _pieces(value):
                self.store.append(key, _PIECE.pack(self.rank, len(piece)) + piece)
            self.barrier()
            if self.rank:
                return []
            data, position = self.store.get(key), 0
        values = [bytearray() for _ in range(self.size)]
        while position < len(data):
            rank, length = _PIECE.unpack_from(data, position)
            position += _PIECE.size + length
            values[rank] += data[position - length : position]
        return [msgspec.msgpack.decode(each, type=kind) for each in values]

    def scatter(self, values: list[T], kind: Any) -> T:
        """Give each rank its own item of rank 0's list."""
        key = f"{self._name}/{self._meetings}/for"
        with among_peers():
            for rank, value in enumerate(values[1:], 1):
                self._put(f"{key}/{rank}", value)
            self.barrier()
            if self.rank == 0:
                return values[0]
            own: T = msgspec.msgpack.decode(self.store.get(f"{key}/{self.rank}"), type=kind)
            self.store.delete_key(f"{key}/{self.rank}")
        return own

    def from_first(self, value: T, kind: Any) -> T:
        """Give every rank the value of rank 0."""
        if self.size == 1:
            return value
        key = self._data_key()
        with among_peers():
            if self.rank == 0:
                self._put(key, value)
            self.barrier()
            firsts: T = msgspec.msgpack.decode(self.store.get(key), type=kind)
        return firsts

    def _put(self, key: str, value: object) -> None:
        for piece in _pieces(value):
            self.store.append(key, piece)

    def _data_key(self) -> str:
        """Name the key for the data of the next meeting."""
        number = self._meetings + 1
        self._data_keys[number] = f"{self._name}/{number}/data"
        return self._data_keys[number]

    def _forget(self, meeting: int) -> None:
        """Delete the keys of a meeting that every rank has left, as the next one has closed."""
        if meeting > 0:
            self.store.delete_key(f"{self._name}/{meeting}")
        if meeting in self._data_keys:
            self.store.delete_key(self._data_keys[meeting])


def _pieces(value: object) -> Iterator[bytes]:
    data = msgspec.msgpack.encode(value)
    for start in range(0, len(data), _MOST_REQUEST_BYTES):
        yield data[start : start + _MOST_REQUEST_BYTES]
