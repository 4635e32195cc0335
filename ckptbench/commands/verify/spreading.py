"""Share the files among the ranks of a launcher. Each rank reads its own, and reports on them."""

import heapq
from collections.abc import Sequence

import msgspec

from ckptbench.integrity.orders import FileOrder, FileReport, ScanOrder
from ckptbench.launch.fleet import Fleet
from ckptbench.launch.wire import Heartbeat
from ckptbench.planning.secrets import rewritten
from ckptbench.transfer.store import OpenStore

_ENTRY = "ckptbench.rank.scanning:main"


class SpreadScan:
    def __init__(self, fleet: Fleet, store: OpenStore, *, is_quick: bool) -> None:
        self._fleet, self._store, self._is_quick = fleet, store, is_quick
        self._before_bytes = 0
        self._read_by_rank: dict[int, int] = {}

    @property
    def read_bytes(self) -> int:
        return self._before_bytes + sum(self._read_by_rank.copy().values())

    def __call__(self, orders: Sequence[FileOrder]) -> list[FileReport]:
        backend, reports = self._store.backend, list[FileReport]()
        order = ScanOrder(
            location=rewritten(backend.target, self._fleet.secrets.conceal),
            settings=backend.config,
            is_quick=self._is_quick,
            files_by_rank=_dealt(orders, self._fleet.size),
        )

        def receive(body: bytes) -> None:
            rank, read_bytes, own = msgspec.json.decode(
                body, type=tuple[int, int, list[FileReport]]
            )
            self._read_by_rank[rank] = read_bytes
            reports.extend(own)

        self._fleet.run(
            _ENTRY,
            msgspec.json.encode(order),
            ranks=self._fleet.size,
            preload=[_ENTRY.partition(":")[0]],
            hang_timeout_s=backend.config.hang_timeout_s,
            on_report=receive,
            on_beat=self._hear,
        )
        self._before_bytes, self._read_by_rank = self.read_bytes, {}
        return reports

    def _hear(self, beat: Heartbeat) -> None:
        self._store.meter.tick()
        known_bytes = self._read_by_rank.get(beat.rank, 0)
        self._read_by_rank[beat.rank] = max(beat.moved.size_bytes, known_bytes)


def _dealt(orders: Sequence[FileOrder], ranks: int) -> list[list[FileOrder]]:
    """Give each file, the largest first, to the rank with the least to read."""
    shares: list[list[FileOrder]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for order in sorted(orders, key=lambda order: -order.size_bytes):
        size_bytes, rank = loads[0]
        shares[rank].append(order)
        heapq.heapreplace(loads, (size_bytes + order.size_bytes + 1, rank))
    return shares
