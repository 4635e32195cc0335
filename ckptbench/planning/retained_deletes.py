"""How much stays, and is billed, where a bucket keeps what we delete."""

from collections.abc import Sequence

from ckptbench.planning.cases import CasePlan
from ckptbench.planning.needs import traffic_of
from ckptbench.units import GIB, format_duration, format_size

MOST_UNASKED_BYTES = 1024 * GIB
"""To leave more takes `--allow-leftovers`."""


class StayingData:
    """What some cases would delete on one target."""

    def __init__(self, plans: Sequence[CasePlan], rounds: int) -> None:
        traffic = [each for plan in plans if (each := traffic_of(plan.config, plan.work, rounds))]
        self.search_bytes = sum(each.search_bytes for each in traffic)
        self.size_bytes = sum(each.deleted_bytes for each in traffic) + self.search_bytes
        self.duration_s = rounds * sum(plan.config.duration_s or 0 for plan in plans)

    def __bool__(self) -> bool:
        return bool(self.size_bytes or self.duration_s)

    def __str__(self) -> str:
        if self.duration_s:
            span = format_duration(self.duration_s)
            gigabyte_a_second = format_size(1e9 * self.duration_s)
            return f"all that is written in {span} ({gigabyte_a_second} at 1 GB/s)"
        size = format_size(self.size_bytes)
        return f"up to {size}" if self.search_bytes else size

    @property
    def needs_consent(self) -> bool:
        return bool(self.duration_s) or self.size_bytes > MOST_UNASKED_BYTES
