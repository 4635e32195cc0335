"""Decide, from outside the collectives, whether ranks hang and which are to blame."""

from dataclasses import dataclass

from ckptbench.launch.wire import Heartbeat
from ckptbench.units import format_duration, listed

START_ALLOWANCE_S = 120
"""The time that importing torch or a framework may take, from a slow shared disk too."""


@dataclass
class _Seen:
    name: str
    beat: Heartbeat
    heard_s: float = 0.0
    moved_s: float = 0.0


class Watch:
    """Finds hangs from the ranks' heartbeats.

    Its clock advances only as the caller reports, so that a suspended coordinator accuses nobody.
    """

    def __init__(self, names: list[str], timeout_s: float) -> None:
        """`names` say, for each rank, its number and where it runs."""
        self._timeout_s = timeout_s
        self._now_s = self._any_moved_s = 0.0
        self._seen = {
            rank: _Seen(name, Heartbeat(rank, -1, "", "", False)) for rank, name in enumerate(names)
        }

    def hear(self, beat: Heartbeat) -> None:
        seen = self._seen[beat.rank]
        if beat.ticks != seen.beat.ticks or not beat.doing:
            seen.moved_s = self._now_s
        if beat.ticks != seen.beat.ticks or beat.resting:
            self._any_moved_s = self._now_s
        seen.beat, seen.heard_s = beat, self._now_s

    def forget(self, rank: int) -> None:
        del self._seen[rank]

    def hang(self, elapsed_s: float) -> str | None:
        """Let time pass. Returns the message for a hang, if there is one now."""
        self._now_s += elapsed_s
        limit_s = self._now_s - self._timeout_s
        if self._now_s < START_ALLOWANCE_S:
            for seen in self._seen.values():
                if seen.beat.ticks < 0:  # Its agent may still be importing.
                    seen.heard_s = seen.moved_s = self._any_moved_s = self._now_s
        # One that works but has no request open may be waiting, in its engine, for a slow peer.
        still = (seen for seen in self._seen.values() if seen.moved_s < limit_s)
        stuck = [seen for seen in still if seen.beat.request or seen.heard_s < limit_s]
        if not stuck and self._any_moved_s >= limit_s:
            return None
        span = f"{format_duration(self._timeout_s)} (--hang-timeout)"
        # Peers of a frozen rank may stop moving a moment before its own time is up.
        silent = [
            seen for seen in self._seen.values() if seen.heard_s < limit_s + self._timeout_s / 2
        ]
        if silent:
            return f"{_named(silent)} hung: no sign of life for {span}"
        stuck = stuck or [seen for seen in self._seen.values() if seen.beat.doing]
        stuck = [seen for seen in stuck if seen.beat.request] or stuck
        if not stuck:
            return f"the ranks hung: all have waited for each other for {span}"
        beat = stuck[0].beat
        waiting = f", waiting for storage to {beat.request}" if beat.request else ""
        return f"{_named(stuck)} hung: no progress for {span} while {beat.doing}{waiting}"


def _named(ranks: list[_Seen]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {listed([seen.name for seen in ranks])}"
