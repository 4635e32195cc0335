"""Every figure that a gate, a budget, a comparison or a report can name, each declared once."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from msgspec import structs

from ckptbench.analysis.figures.latency import READ_OPS, WRITE_OPS, merge, percentile
from ckptbench.analysis.schema import Case, Requests, Spread
from ckptbench.errors import unknown_name
from ckptbench.options.values import Kind
from ckptbench.units import MB, MIB

Unit = Literal["s", "mb_s", "bytes", "share", "count"]

# What the scheduler alone adds: to a save or a load, to a rank's copy or step, and to a request.
_PHASE_FLOOR_S, _STEP_FLOOR_S, _REQUEST_FLOOR_S = 0.005, 0.001, 0.00002
# Dead ranks are looked for this often, and the kernel counts a child's CPU time in such ticks.
_POLL_FLOOR_S, _CPU_FLOOR_S = 0.05, 0.01
_TINY = 1e-9


@dataclass(frozen=True)
class Metric:
    """Statistics work on a *cost*, of which more is worse. For a rate it is the mean time."""

    name: str
    unit: Unit
    raw_samples: Callable[[Case], list[float]]
    phase: Literal["save", "load", ""] = ""
    """Set if each save or each load holds it, in a field of its name. The CSV then has it too."""
    measures: Literal["save", "load", ""] = ""
    """Set if it tells of the saves alone, or of the loads alone."""
    per_byte: bool = False
    """Whether the cost grows with the payload."""
    floor: float = _PHASE_FLOOR_S
    """A difference in cost up to this comes from the scheduler or the allocator."""
    gated: bool = False
    """Whether the gate checks it by default."""
    is_wait: bool = False
    """It is training time that a save takes, and so under `sync` the whole save."""
    label: str = ""
    """With one it has a row in a case's table, indented if the label starts with spaces."""
    praise: str = ""
    """What is said of the best case. With this it is compared, and charted, by default."""
    colour: str = ""
    is_extreme: bool = False
    """It tells of the worst samples, so a budget holds for each run, and not for their median."""
    is_margin: bool = False
    """It is what is left of a preemption's notice. Its cost is what was used of that."""
    exported: tuple[str, str] | None = None
    """Its name and its help text for Prometheus."""

    def samples(self, case: Case) -> list[float]:
        return [max(sample, _TINY) for sample in self.raw_samples(case)]

    def spread(self, case: Case) -> Spread | None:
        return Spread.of(self.raw_samples(case))

    def cost(self, case: Case) -> float | None:
        if not (samples := self.samples(case)):
            return None
        if case.job and self.is_wait:
            # A job's checkpoints may differ, so each counts. The first also pays for imports.
            return statistics.fmean(samples[1:] if len(samples) > 2 else samples)
        return statistics.fmean(samples) if self.unit == "mb_s" else statistics.median(samples)

    def lasting_cost(self, case: Case) -> float | None:
        """After a drop, count the saves from then on, or the fast ones would hide them."""
        cost, drop = self.cost(case), case.summary.drop
        if cost is None or not drop or self.is_extreme:
            return cost
        if self.name == "save_mb_s":
            return METRICS["steady_save_mb_s"].cost(case)
        later = [load for load in case.loads if load.step >= drop.from_step]
        return max(
            cost, self.cost(structs.replace(case, saves=case.steady_saves, loads=later)) or 0
        )

    def cost_by_round(self, case: Case) -> dict[int, float]:
        """Give each round's cost. It is empty unless each save or each load holds this metric."""
        if not (self.phase or self.name in ("save_mb_s", "load_mb_s")):
            return {}
        rounds: dict[int, Case] = {}
        for field in ("saves", "loads"):
            for each in getattr(case, field):
                if each.round not in rounds:
                    rounds[each.round] = structs.replace(case, saves=[], loads=[])
                getattr(rounds[each.round], field).append(each)
        return {number: cost for number, part in rounds.items() if (cost := self.cost(part))}

    def floor_in(self, case: Case) -> float:
        """A stall that lasts the whole save, as under `sync`, is as noisy as the save."""
        if case.job and self.name == "lost_s":  # It is a difference of two steps' times.
            return max(_PHASE_FLOOR_S, 2 * case.job.step_noise_s)
        if case.job:
            return max(self.floor, _PHASE_FLOOR_S)
        saves = case.summary.save_s
        is_whole_save = self.is_wait and saves and (self.cost(case) or 0) >= saves.median
        return max(self.floor, _PHASE_FLOOR_S) if is_whole_save else self.floor

    def value(self, cost: float, case: Case) -> float:
        """Convert a cost into the metric's own unit."""
        if self.is_margin:
            return (case.config.grace_s or 0) - cost
        if self.unit == "mb_s":
            return case.payload_bytes / cost / MB
        if cost <= _TINY:
            return 0.0
        return 1 / cost if self.unit == "share" else cost

    @property
    def more_is_better(self) -> bool:
        return self.is_margin or self.unit in ("mb_s", "share")

    @property
    def noun(self) -> str:
        return self.label.strip() or self.name


def _known(samples: str, field: str, case: Case) -> list[float]:
    values = (getattr(sample, field) for sample in getattr(case, samples))
    return [value for value in values if value is not None]


_of_saves = partial(_known, "measured_saves")
_of_loads = partial(_known, "verified_loads")
_of_faults = partial(_known, "faults")


def _save_time(name: str, **facts: Any) -> Metric:
    return Metric(name, "s", partial(_of_saves, name), "save", "save", **facts)


def _load_time(name: str, **facts: Any) -> Metric:
    return Metric(name, "s", partial(_of_loads, name), "load", "load", **facts)


def _restarts(case: Case) -> list[float]:
    if case.job:
        return [start.restart.total_s for start in case.job.starts if start.restart]
    return _of_faults("restart_s", case)


def _wall_over_useful(case: Case) -> list[float]:
    return [1 / case.drill.goodput] if case.drill and case.drill.goodput else []


def _most_of_a_notice(case: Case) -> list[float]:
    margins = _of_faults("margin_s", case)
    return [(case.config.grace_s or 0) - min(margins)] if margins else []


def _longest_outage(case: Case) -> list[float]:
    if case.options is None or case.job:  # Release 1.1 did not look, and a recording cannot.
        return []
    return [max((outage.duration_s for outage in case.outages), default=0.0)]


def _cpu(samples: str, case: Case) -> list[float]:
    return [sum(r.cpu_s for r in each.ranks) for each in getattr(case, samples) if each.ranks]


def _peak(name: str, help_text: str) -> Metric:
    def samples(case: Case) -> list[float]:
        peak = getattr(case.summary, name)
        return [peak] if peak else []

    return Metric(name, "bytes", samples, floor=16 * MIB, exported=(name, help_text))


def _latency(ops: tuple[str, ...], share: float, case: Case) -> list[float]:
    """Take a percentile over the requests of all sizes."""
    alike = (
        Requests(op="", size_class="", buckets=r.buckets) for r in case.requests if r.op in ops
    )
    return [percentile(total.buckets, share) for total in merge(alike) if total.buckets]


def _tail(samples: Callable[[Case], list[float]], share: float, case: Case) -> list[float]:
    """Find the shortest time that at least this share of the samples stayed within."""
    times = sorted(samples(case))
    return times[math.ceil(share * len(times) - 1e-9) - 1 :][:1]


def _steady_save_s(case: Case) -> list[float]:
    drop = case.summary.drop
    if drop and case.saves:
        return [case.payload_bytes / drop.after_mb_s / MB]
    return _of_saves("save_s", case)


_TAILS: dict[str, tuple[Callable[[Case], list[float]], dict[str, Any]]] = {
    "save": (partial(_of_saves, "save_s"), {"measures": "save"}),
    "load": (partial(_of_loads, "load_s"), {"measures": "load"}),
    "stall": (
        partial(_of_saves, "stall_s"),
        {"measures": "save", "is_wait": True, "floor": _STEP_FLOOR_S},
    ),
}
_REQUESTS = {"write": WRITE_OPS, "read": READ_OPS, "fsync": ("fsync",)}

# Tables show them in this order.
_DECLARED = (
    _save_time(
        "stall_s",
        is_wait=True,
        floor=_STEP_FLOOR_S,
        per_byte=True,
        gated=True,
        label="stall",
        praise="stalls least",
        colour="#d55e00",
        exported=("stall_seconds", "Median time that training waited for a save."),
    ),
    _save_time(
        "save_s",
        per_byte=True,
        gated=True,
        label="save",
        praise="saves fastest",
        colour="#0072b2",
        exported=("save_seconds", "Median time until a checkpoint was durable."),
    ),
    _save_time("stage_s", per_byte=True, label="  stage"),
    _save_time("upload_s", per_byte=True, label="  upload"),
    _save_time("sync_s", per_byte=True, label="  our sync"),
    _save_time("commit_s", floor=_STEP_FLOOR_S),
    _load_time(
        "load_s",
        per_byte=True,
        gated=True,
        label="load",
        praise="loads fastest",
        colour="#009e73",
        exported=("load_seconds", "Median time of a cold load."),
    ),
    _load_time("download_s", per_byte=True, label="  download"),
    _save_time("step_s", floor=_STEP_FLOOR_S, label="step"),
    _save_time("busy_step_s", floor=_STEP_FLOOR_S, label="  while saving"),
    _save_time(
        "lost_s",
        is_wait=True,
        floor=_STEP_FLOOR_S,
        per_byte=True,
        label="training lost",
        praise="costs training least",
        colour="#cc79a7",
        exported=("lost_seconds", "Median training time lost to a checkpoint."),
    ),
    Metric(
        "save_mb_s",
        "mb_s",
        partial(_of_saves, "save_s"),
        measures="save",
        per_byte=True,
        exported=("save_bytes_per_second", "Payload saved over the time taken."),
    ),
    Metric(
        "load_mb_s",
        "mb_s",
        partial(_of_loads, "load_s"),
        measures="load",
        per_byte=True,
        exported=("load_bytes_per_second", "Payload loaded over the time taken."),
    ),
    Metric(
        "save_cpu_s",
        "s",
        partial(_cpu, "measured_saves"),
        measures="save",
        per_byte=True,
        floor=_CPU_FLOOR_S,
    ),
    Metric(
        "load_cpu_s",
        "s",
        partial(_cpu, "verified_loads"),
        measures="load",
        per_byte=True,
        floor=_CPU_FLOOR_S,
    ),
    Metric(
        "recovery_s",
        "s",
        partial(_of_faults, "recovery_s"),
        floor=_POLL_FLOOR_S,
        gated=True,
        exported=("recovery_seconds", "Median time from a fault until training went on."),
    ),
    Metric(
        "goodput",
        "share",
        _wall_over_useful,
        floor=0.005,
        gated=True,
        exported=("goodput_ratio", "A drill's useful step time over its wall time."),
    ),
    Metric("detect_s", "s", partial(_of_faults, "detect_s"), floor=_POLL_FLOOR_S),
    Metric(
        "restart_s",
        "s",
        _restarts,
        floor=_POLL_FLOOR_S,
        exported=("restart_seconds", "A recorded job's whole restart, or a drill's start-up."),
    ),
    Metric("steps_lost", "count", partial(_of_faults, "steps_lost"), floor=0.5),
    _peak("peak_host_bytes", "Peak host memory of a rank."),
    _peak("peak_device_bytes", "Peak device memory of a rank."),
    *(
        Metric(
            f"{name}_p{rank}_s",
            "s",
            partial(_latency, ops, rank / 100),
            measures="load" if name == "read" else "save",
            floor=_REQUEST_FLOOR_S,
        )
        for name, ops in _REQUESTS.items()
        for rank in (50, 95, 99)
    ),
    Metric("steady_save_mb_s", "mb_s", _steady_save_s, measures="save", per_byte=True),
    *(
        Metric(
            f"{name}_{tail}_s",
            "s",
            partial(_tail, samples, share),
            per_byte=True,
            is_extreme=True,
            **facts,
        )
        for name, (samples, facts) in _TAILS.items()
        for tail, share in (("max", 1), ("p95", 0.95))
    ),
    Metric(
        "margin_s", "s", _most_of_a_notice, floor=_POLL_FLOOR_S, is_extreme=True, is_margin=True
    ),
    Metric("outage_s", "s", _longest_outage, is_extreme=True),
)
METRICS = {metric.name: metric for metric in _DECLARED}
GATED = tuple(metric for metric in _DECLARED if metric.gated)
COMPARED = tuple(metric for metric in _DECLARED if metric.gated or metric.praise)
HEADLINES = tuple(metric for metric in _DECLARED if metric.praise)
"""The times by which cases are set side by side."""


def metric_name(typed: str) -> str:
    """Read a metric's name in any letter case, with or without its unit."""
    name = typed.strip().lower().replace("-", "_").replace("/", "_")
    for spelling in (name, f"{name}_s", f"{name}_bytes"):
        if spelling in METRICS:
            return spelling
    raise unknown_name("metric", typed, METRICS)


METRIC = Kind("NAME", metric_name)
