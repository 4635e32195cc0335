"""Enter in a case when its store failed requests, be they the ranks' or the coordinator's."""

from datetime import UTC, datetime, timedelta

from ckptbench.analysis.schema import Case, Outage
from ckptbench.errors import Notice
from ckptbench.units import format_duration

# A request that fails for a shorter time only counts as retried.
_SHORTEST_S = 2.0


class OutageRecorder:
    def __init__(self, case: Case, notice: Notice) -> None:
        self._outages, self._notice = case.outages, notice
        self._patience = format_duration(case.config.hang_timeout_s)

    def note(self, failing_s: float) -> None:
        """Note that a request has just failed, and has been failing for so long."""
        if failing_s < _SHORTEST_S:
            return
        now = datetime.now(UTC)
        since = now - timedelta(seconds=failing_s)
        last = self._outages[-1] if self._outages else None
        if last and since <= last.started_at + timedelta(seconds=last.duration_s):
            last.duration_s = max((now - last.started_at).total_seconds(), last.duration_s)
        else:
            self._outages.append(Outage(started_at=since, duration_s=failing_s))
            self._notice(f"the store fails its requests; waiting for up to {self._patience}")
