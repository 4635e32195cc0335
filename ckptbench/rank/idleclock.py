"""How idle a host's cores are during a save or a load, where the store's server shares them."""

import time
from urllib.parse import urlsplit

import psutil

from ckptbench.transfer.store import OpenStore

# The kernel counts in steps of 10 ms.
_SHORTEST_S = 0.1


class IdleClock:
    def __init__(self, store: OpenStore) -> None:
        name = urlsplit(store.backend.target.endpoint_url or "").hostname or ""
        is_here = name in ("localhost", "::1") or name.startswith("127.")
        self._start = (time.monotonic(), _idle_s()) if is_here else None
        self.cores: float | None = None
        """The mean number that had nothing to do."""

    def stop(self) -> None:
        if self._start and (seconds := time.monotonic() - self._start[0]) > _SHORTEST_S:
            self.cores = max(_idle_s() - self._start[1], 0) / seconds


def _idle_s() -> float:
    times = psutil.cpu_times()
    return float(times.idle + times.iowait)
