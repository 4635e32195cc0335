"""Time and count requests, and show the rank's watcher that it is making progress."""

import operator
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ckptbench.analysis.figures import endpoints
from ckptbench.analysis.figures.latency import READ_OPS, WRITE_OPS, bucket_of, merge, size_class
from ckptbench.analysis.schema import EndpointUse, Requests, Span

MAX_SPANS = 20_000
_HELPER_THREADS = 2000
_MOST_NOTES = 50_000


Note = tuple[str, int, float, float, int]
"""A request's operation, size, start, end and thread."""


class Tally(Struct, kw_only=True):
    """What a meter saw in one save or load."""

    requests: list[Requests] = []
    endpoints: list[EndpointUse] = []
    spans: list[Span] = []
    """With `start_s` on the host's monotonic clock."""
    throttled_s: float = 0.0

    @property
    def count(self) -> int:
        return sum(requests.count for requests in self.requests)

    @property
    def retries(self) -> int:
        return sum(requests.retries for requests in self.requests)


class Moved(NamedTuple):
    """The payload that a meter has seen go by, since it was made."""

    written_bytes: int = 0
    read_bytes: int = 0
    writes: int = 0
    reads: int = 0
    write_s: float = 0.0
    read_s: float = 0.0
    """The sum of those requests' latencies."""

    @property
    def size_bytes(self) -> int:
        return self.written_bytes + self.read_bytes


class OutageClock:
    """Carries the age of a failing request to the next heartbeat."""

    def __init__(self) -> None:
        self._since_s: float | None = None

    def note(self, since_s: float) -> None:
        """Note a failure of a request that has been failing since then."""
        self._since_s = min(since_s, self._since_s or since_s)

    def take_s(self) -> float:
        """Give the age of the oldest request that has failed since the last call, or else 0."""
        since_s, self._since_s = self._since_s, None
        return 0.0 if since_s is None else time.monotonic() - since_s


class Meter:
    """Shared by a rank's threads."""

    def __init__(self) -> None:
        self.ticks = 0
        self.in_flight: dict[int, tuple[str, str]] = {}
        self.before_transfer: Callable[[str, bool, int], None] | None = None
        """Called with the key, whether it is a write, and its size, before payload moves."""
        self.after_request: Callable[[str, str], None] | None = None
        self.on_throttle: Callable[[], None] | None = None
        self.outage = OutageClock()
        self.trace = False
        self.via: dict[int, str] = {}
        """The address that each thread's request goes to, where a store has several."""
        self._endpoints: dict[tuple[str, str], EndpointUse] = {}
        self.elsewhere = Moved()
        """What a writer process has moved for this one."""
        self._done: dict[str, list[Any]] = {op: [0, 0, 0.0] for op in (*WRITE_OPS, *READ_OPS)}
        """The bytes, the number and the seconds of the finished requests with payload."""
        self._under_way: dict[int, int] = {}
        self.helpers: list[int] = []
        """The processes that write for this one."""
        self._lock = threading.Lock()
        self._notes: deque[Note] = deque()
        self._requests: dict[tuple[str, str], Requests] = {}
        self._spans: list[Span] = []
        self._threads: dict[int, int] = {}
        self._throttled_s = self._throttled_until_s = 0.0

    def tick(self) -> None:
        # A lost update does no harm: watchers only ask whether the number changed.
        self.ticks += 1

    def advance(self, size_bytes: int, thread: int | None = None) -> None:
        """Note that this thread's request has moved some more of its bytes."""
        thread = thread or threading.get_ident()
        self._under_way[thread] = self._under_way.get(thread, 0) + size_bytes
        self.ticks += 1

    def moved(self) -> Moved:
        """Add up the finished requests, and as much of the others as has moved."""
        done = {op: sums[:] for op, sums in self._done.items()}
        requests = self.in_flight.copy()
        for thread, size_bytes in self._under_way.copy().items():
            op, _ = requests.get(thread, ("", ""))
            if op in done:
                done[op][0] += size_bytes
        # `Moved` has the bytes, the requests and the seconds, each of writes and then of reads.
        own = [
            sum(done[op][figure] for op in ops)
            for figure in range(3)
            for ops in (WRITE_OPS, READ_OPS)
        ]
        return Moved(*map(operator.add, own, self.elsewhere))

    def record(self, op: str, size_bytes: int, start_s: float, thread: int) -> None:
        """Note a request down. The histograms are made later, off the clock."""
        self._notes.append((op, size_bytes, start_s, end_s := time.monotonic(), thread))
        self.ticks += 1
        if size_bytes and (sums := self._done.get(op)):
            self._under_way.pop(thread, None)
            sums[0] += size_bytes
            sums[1] += 1
            sums[2] += end_s - start_s
            if self.via and (endpoint := self.via.pop(thread, None)):
                self._count_endpoint(endpoint, size_bytes, end_s - start_s)
        if len(self._notes) > _MOST_NOTES:
            with self._lock:
                self._count(1)

    def record_all(
        self, op: str, starts_s: Sequence[float], ends_s: Sequence[float], sizes: Sequence[int] = ()
    ) -> None:
        """Note down requests that this thread has timed by itself, one for each end."""
        thread = repeat(threading.get_ident())
        self._notes.extend(zip(repeat(op), sizes or repeat(0), starts_s, ends_s, thread))
        self.ticks += 1
        if sizes:
            size_bytes, seconds = sum(sizes), sum(map(operator.sub, ends_s, starts_s))
            sums = self._done[op]
            sums[0] += size_bytes
            sums[1] += len(sizes)
            sums[2] += seconds
        if len(self._notes) > _MOST_NOTES:
            with self._lock:
                self._count(len(ends_s))

    def record_retry(self, op: str, size_bytes: int) -> None:
        with self._lock:
            self._entry(op, size_bytes).retries += 1
        self._under_way.pop(threading.get_ident(), None)
        self.tick()

    def record_throttle(self, start_s: float, end_s: float) -> None:
        """Note a wait for a busy store. Waits that overlap count once."""
        with self._lock:
            self._throttled_s += max(end_s - max(start_s, self._throttled_until_s), 0)
            self._throttled_until_s = max(self._throttled_until_s, end_s)
        if self.on_throttle:
            self.on_throttle()

    def add(self, tally: Tally) -> None:
        """Count what another process saw."""
        with self._lock:
            self._throttled_s += tally.throttled_s
            merged = merge([*self._requests.values(), *tally.requests])
            self._requests = {(each.op, each.size_class): each for each in merged}
            uses = endpoints.merge([*self._endpoints.values(), *tally.endpoints])
            self._endpoints = {(use.endpoint, use.size_class): use for use in uses}
            self._spans += [
                replace(span, thread=span.thread + _HELPER_THREADS) for span in tally.spans
            ]

    def take(self) -> Tally:
        """Return all that was seen since the last call, and start afresh."""
        with self._lock:
            self._count(len(self._notes))
            tally = Tally(
                requests=list(self._requests.values()),
                endpoints=list(self._endpoints.values()),
                spans=self._spans,
                throttled_s=self._throttled_s,
            )
            self._requests, self._spans, self._throttled_s = {}, [], 0.0
            self._endpoints = {}
        return tally

    def _count(self, most: int) -> None:
        for _ in range(min(most, len(self._notes))):
            op, size_bytes, start_s, end_s, thread = self._notes.popleft()
            requests, bucket = self._entry(op, size_bytes), bucket_of(end_s - start_s)
            requests.count += 1
            requests.size_bytes += size_bytes
            requests.buckets[bucket] = requests.buckets.get(bucket, 0) + 1
            if self.trace and len(self._spans) < MAX_SPANS:
                lane = self._threads.setdefault(thread, len(self._threads))
                self._spans.append(Span(op, start_s, end_s - start_s, size_bytes, lane))

    def _count_endpoint(self, endpoint: str, size_bytes: int, seconds: float) -> None:
        key = endpoint, size_class(size_bytes)
        with self._lock:
            use = self._endpoints.setdefault(key, EndpointUse(endpoint=endpoint, size_class=key[1]))
            use.count += 1
            use.size_bytes += size_bytes
            use.busy_s += seconds

    def _entry(self, op: str, size_bytes: int) -> Requests:
        key = op, size_class(size_bytes)
        if key not in self._requests:
            self._requests[key] = Requests(op=op, size_class=key[1])
        return self._requests[key]


class SideMeter(Meter):
    """For I/O that is progress, but no request to the target."""

    def __init__(self, main: Meter) -> None:
        super().__init__()
        self._main, self.in_flight = main, main.in_flight

    def tick(self) -> None:
        self._main.tick()

    def record(self, op: str, size_bytes: int, start_s: float, thread: int) -> None:
        self._main.tick()
