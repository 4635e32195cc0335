"""The figures that a gate, a budget or a comparison can name."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ckptbench.analysis.latency import READ_OPS, WRITE_OPS, merge, percentile
from ckptbench.analysis.schema import Case, Requests
from ckptbench.errors import unknown_name
from ckptbench.planning.option import Kind
from ckptbench.units import MB, MIB

Unit = Literal["s", "mb_s", "bytes", "share", "count"]

FLOOR_S = 0.005
FLOOR_BYTES = 16 * MIB
_TINY = 1e-9


@dataclass(frozen=True)
class Metric:
    """Statistics work on a *cost*, of which more is worse. For a rate it is the mean time."""

    name: str
    unit: Unit
    raw_samples: Callable[[Case], list[float]]
    per_byte: bool = False
    """Whether the cost grows with the payload."""

    def samples(self, case: Case) -> list[float]:
        return [max(sample, _TINY) for sample in self.raw_samples(case)]

    def cost(self, case: Case) -> float | None:
        if not (samples := self.samples(case)):
            return None
        return statistics.fmean(samples) if self.unit == "mb_s" else statistics.median(samples)

    def value(self, cost: float, case: Case) -> float:
        """A cost in the metric's own unit."""
        if self.unit == "mb_s":
            return case.payload_bytes / cost / MB
        return 1 / cost if self.unit == "share" else cost

    @property
    def more_is_better(self) -> bool:
        return self.unit in ("mb_s", "share")

    @property
    def floor(self) -> float:
        """A difference in cost up to this comes from the scheduler or the allocator."""
        return FLOOR_BYTES if self.unit == "bytes" else FLOOR_S


def _known(samples: str, field: str, case: Case) -> list[float]:
    values = (getattr(sample, field) for sample in getattr(case, samples))
    return [value for value in values if value is not None]


_of_saves = partial(_known, "measured_saves")
_of_loads = partial(_known, "verified_loads")
_of_faults = partial(_known, "faults")


def _wall_over_useful(case: Case) -> list[float]:
    return [1 / case.drill.goodput] if case.drill and case.drill.goodput else []


def _cpu(samples: str, case: Case) -> list[float]:
    return [sum(r.cpu_s for r in each.ranks) for each in getattr(case, samples) if each.ranks]


def _peak(field: str, case: Case) -> list[float]:
    peak = getattr(case.summary, field)
    return [peak] if peak else []


def _latency(ops: tuple[str, ...], share: float, case: Case) -> list[float]:
    """Over requests of all sizes."""
    alike = (
        Requests(op="", size_class="", buckets=r.buckets) for r in case.requests if r.op in ops
    )
    return [percentile(total.buckets, share) for total in merge(alike) if total.buckets]


_REQUESTS = {"write": WRITE_OPS, "read": READ_OPS, "fsync": ("fsync",)}

METRICS = {
    metric.name: metric
    for metric in (
        Metric("stall_s", "s", partial(_of_saves, "stall_s"), per_byte=True),
        Metric("save_s", "s", partial(_of_saves, "save_s"), per_byte=True),
        Metric("load_s", "s", partial(_of_loads, "load_s"), per_byte=True),
        Metric("save_mb_s", "mb_s", partial(_of_saves, "save_s"), per_byte=True),
        Metric("load_mb_s", "mb_s", partial(_of_loads, "load_s"), per_byte=True),
        *(
            Metric(n, "s", partial(_of_saves, n), per_byte=True)
            for n in ("lost_s", "stage_s", "upload_s")
        ),
        Metric("download_s", "s", partial(_of_loads, "download_s"), per_byte=True),
        Metric("step_s", "s", partial(_of_saves, "step_s")),
        Metric("busy_step_s", "s", partial(_of_saves, "busy_step_s")),
        Metric("commit_s", "s", partial(_of_saves, "commit_s")),
        Metric("save_cpu_s", "s", partial(_cpu, "measured_saves"), per_byte=True),
        Metric("load_cpu_s", "s", partial(_cpu, "verified_loads"), per_byte=True),
        Metric("goodput", "share", _wall_over_useful),
        *(Metric(n, "s", partial(_of_faults, n)) for n in ("detect_s", "restart_s", "recovery_s")),
        Metric("steps_lost", "count", partial(_of_faults, "steps_lost")),
        Metric("peak_host_bytes", "bytes", partial(_peak, "peak_host_bytes")),
        Metric("peak_device_bytes", "bytes", partial(_peak, "peak_device_bytes")),
        *(
            Metric(f"{name}_p{rank}_s", "s", partial(_latency, ops, rank / 100))
            for name, ops in _REQUESTS.items()
            for rank in (50, 95, 99)
        ),
    )
}
DEFAULT_METRICS = ("stall_s", "save_s", "load_s")
DRILL_METRICS = ("recovery_s", "goodput")


def metric_name(typed: str) -> str:
    """In any letter case, with or without the unit."""
    name = typed.strip().lower().replace("-", "_").replace("/", "_")
    for spelling in (name, f"{name}_s", f"{name}_bytes"):
        if spelling in METRICS:
            return spelling
    raise unknown_name("metric", typed, METRICS)


METRIC = Kind("NAME", metric_name)
