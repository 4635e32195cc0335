"""Follow a running case from the ranks' heartbeats, which they send in any case."""

import time
from collections import Counter, deque

from ckptbench.launch.wire import Heartbeat
from ckptbench.runner.observer import Observer, Progress

_TELL_EVERY_S, _RATE_OVER_S = 0.5, 3.0
_MOVING = ("saving", "loading")
# A rank this far behind all ranks' share of bytes done is worth naming.
_LAG = 0.05


class Pulse:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._beats: dict[int, Heartbeat] = {}
        self._recent: deque[tuple[float, int]] = deque()
        """When the ranks had done how many bytes of this phase."""
        self._phase, self._told_s = "", 0.0

    def hear(self, beat: Heartbeat) -> None:
        self._beats[beat.rank] = beat
        if (now_s := time.monotonic()) - self._told_s >= _TELL_EVERY_S:
            self._told_s = now_s
            self._observer.progressed(self._progress(now_s))

    def _progress(self, now_s: float) -> Progress:
        beats = self._beats.values()
        doing = Counter(part for beat in beats for part in beat.doing.split(", ") if part)
        moving = [part for part in doing if part.startswith(_MOVING)]
        waiting = "training" if any(beat.resting for beat in beats) else self._phase
        phase = moving[0] if moving else max(doing, key=doing.__getitem__, default=waiting)
        if phase != self._phase:
            self._phase = phase
            self._recent.clear()
        due = [beat for beat in beats if beat.due_bytes]
        if not (moving and due):
            return Progress(phase)
        done_bytes = sum(min(beat.done_bytes, beat.due_bytes) for beat in due)
        due_bytes = sum(beat.due_bytes for beat in due)
        last = min(due, key=lambda beat: beat.done_bytes / beat.due_bytes)
        lags = last.done_bytes / last.due_bytes < done_bytes / due_bytes - _LAG
        rate = self._rate(now_s, done_bytes)
        requests = Counter(beat.request.partition(" ")[0] for beat in beats if beat.request)
        request = max(requests, key=requests.__getitem__, default="")
        return Progress(phase, done_bytes, due_bytes, rate, last.rank if lags else None, request)

    def _rate(self, now_s: float, done_bytes: int) -> float | None:
        self._recent.append((now_s, done_bytes))
        while len(self._recent) > 2 and now_s - self._recent[1][0] >= _RATE_OVER_S:
            self._recent.popleft()
        since_s, before_bytes = self._recent[0]
        return max(done_bytes - before_bytes, 0) / (now_s - since_s) if now_s > since_s else None
