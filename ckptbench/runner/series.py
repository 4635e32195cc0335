"""Record the bytes that a case moves over time, from the heartbeats that ranks send in any case."""

import operator
import time
from collections.abc import Iterable
from datetime import UTC, datetime

from ckptbench.analysis.schema import Case, Save, Slice
from ckptbench.backends.meter import Moved
from ckptbench.launch.assignment import Sample
from ckptbench.launch.wire import Heartbeat

_FIRST_SLICE_S = 0.5
MOST_SLICES = 1024
_SUMS = Moved._fields


class SeriesRecorder:
    """Adds to a case's series, whose slices double in length whenever they get too many."""

    def __init__(self, case: Case) -> None:
        self._series = case.series
        case.started_at = case.started_at or datetime.now(UTC)
        self._origin_s = time.monotonic() - case.elapsed_s
        self._last: dict[int, tuple[float, Moved]] = {}
        self._size_bytes = case.payload_bytes
        self._is_metered = not case.config.engine_spec.owns_io
        self._started_at = case.started_at

    def hear(self, beat: Heartbeat) -> None:
        now_s = time.monotonic() - self._origin_s
        since_s, before = self._last.get(beat.rank, (now_s, Moved()))
        # A request that is tried again takes its bytes back, and they are not counted twice.
        moved = Moved._make(map(max, beat.moved, before))
        self._last[beat.rank] = now_s, moved
        if self._is_metered:
            self.add(since_s, now_s, Moved._make(map(operator.sub, moved, before)))

    def note(self, report: Sample) -> None:
        """Spread an engine's own I/O, which no meter sees, evenly over its save or load."""
        sample = report.save or report.load
        if not self._is_metered and sample and sample.started_at:
            start_s = max((sample.started_at - self._started_at).total_seconds(), 0)
            if isinstance(sample, Save):
                self.add(start_s, start_s + sample.durable_s, Moved(written_bytes=self._size_bytes))
            else:
                self.add(start_s, start_s + sample.load_s, Moved(read_bytes=self._size_bytes))

    def add(self, start_s: float, end_s: float, moved: Moved) -> None:
        """Share what has moved among the slices that this stretch of time touches."""
        width_s = self._reach(end_s)
        given = Moved()
        for piece in self._series[int(start_s / width_s) : int(end_s / width_s) + 1]:
            until_s = piece.start_s + width_s
            share = (until_s - start_s) / (end_s - start_s) if until_s < end_s else 1
            due = Moved._make(type(total)(total * share) for total in moved)
            _add_to(piece, map(operator.sub, due, given))
            given = due

    def _reach(self, end_s: float) -> float:
        """Extend the series until it holds this moment. Returns the length of its slices."""
        series = self._series
        width_s = series[0].duration_s if series else _FIRST_SLICE_S
        while end_s >= MOST_SLICES * width_s:
            width_s *= 2
            for kept, dropped in zip(series[::2], series[1::2], strict=False):
                _add_to(kept, (getattr(dropped, name) for name in _SUMS))
            del series[1::2]
            for piece in series:
                piece.duration_s = width_s
        for index in range(len(series), int(end_s / width_s) + 1):
            series.append(Slice(start_s=index * width_s, duration_s=width_s))
        return width_s


def _add_to(piece: Slice, amounts: Iterable[float]) -> None:
    for name, amount in zip(_SUMS, amounts, strict=True):
        setattr(piece, name, getattr(piece, name) + amount)
