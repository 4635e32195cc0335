"""The clock of a cold load, which all ranks start and stop together."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from ckptbench import host
from ckptbench.analysis.figures.latency import READ_OPS
from ckptbench.analysis.schema import RankLoad
from ckptbench.backends.meter import Meter, Tally
from ckptbench.rank.engines.group import RankGroup


class LoadClock:
    """Make it after the eviction. A load in several batches is timed once for each."""

    def __init__(self, group: RankGroup, meter: Meter) -> None:
        self._group, self._meter = group, meter
        meter.take()
        self._fetched_before = host.device_read_bytes() or 0
        self.started_at = datetime.now(UTC)
        self.start_s = self.load_s = self._done_s = self._cpu_s = 0.0

    @contextmanager
    def timing(self) -> Iterator[None]:
        start_s, start_cpu_s = self._group.clock(), time.process_time()
        if not self.start_s:
            self.start_s, self.started_at = start_s, datetime.now(UTC)
        yield
        self._done_s = self.load_s + time.monotonic() - start_s
        self._cpu_s += time.process_time() - start_cpu_s
        self.load_s += self._group.clock() - start_s

    def own_part(
        self, start_s: float, payload_bytes: int, cached_bytes: int
    ) -> tuple[RankLoad, Tally]:
        tally, fetched = self._meter.take(), host.device_read_bytes()
        own = RankLoad(
            rank=self._group.rank,
            start_s=start_s,
            done_s=self._done_s,
            payload_bytes=payload_bytes,
            cpu_s=self._cpu_s,
            requests=tally.count,
            retries=tally.retries,
            throttled_s=tally.throttled_s,
            read_bytes=sum(entry.size_bytes for entry in tally.requests if entry.op in READ_OPS),
            device_read_bytes=None if fetched is None else fetched - self._fetched_before,
            cached_bytes=cached_bytes,
        )
        return own, tally
