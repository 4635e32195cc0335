"""Name what limits the saves or the loads from `diagnose`'s evidence, or say that it cannot."""

from typing import Literal

from ckptbench.analysis.figures.latency import seconds_of
from ckptbench.analysis.figures.summary import median_or_none
from ckptbench.analysis.schema import Case, Evidence, Finding, Limit, Ratio
from ckptbench.units import MIB

SMALL_REQUEST_BYTES = MIB
# A ratio is high if it is over the first with its interval over the third, and level if it is
# under the second with its interval under the first.
_HIGH, _LEVEL, _SURELY = 1.35, 1.2, 1.25
# Small requests hold the GIL, so one core is a rank's all. Large ones can use all of the host's.
_BUSY_RANK, _BUSY_HOST, _WORKING_RANK = 0.5, 0.75, 0.35
_NEAR_THE_CURVE = 0.6
_SYNC_OPS = ("fsync", "fsync-dir", "complete", "compose")
_NOISY = "the rounds differ too much, or lie between two answers"
_FIXED_COST = (
    "the engine's fixed time for each checkpoint hides it, with the data that fits the time limit"
)
_SEVERAL_LAYERS = "your case gets much less than the storage alone, and no one layer loses it all"
RATE_FELL = "the storage's rate fell meanwhile, and the time ran out before it was measured again"


def is_high(ratio: Ratio | None) -> bool:
    return bool(ratio and ratio.value > _HIGH and ratio.low > _SURELY)


def is_level(ratio: Ratio | None) -> bool:
    return bool(ratio and ratio.value < _LEVEL and ratio.high < _HIGH)


def is_open(ratio: Ratio | None) -> bool:
    """Tell whether it was measured, and more rounds could yet make it high or level."""
    return bool(ratio) and not (is_high(ratio) or is_level(ratio))


def judge(evidence: Evidence) -> Finding:
    limit, doubt = _limit(evidence)
    cap = _whose_cap(evidence) if limit == "total-bandwidth" else None
    return Finding(limit=limit, doubt=doubt, cap=cap, evidence=evidence)


def _limit(evidence: Evidence) -> tuple[Limit, str | None]:
    if not (evidence.ladder and evidence.scaling):
        return "unclear", "the time ran out"
    engine, at_full_size = evidence.engine_cost, evidence.engine_cost_at_full_size
    if engine and (at_full_size is None or at_full_size > _HIGH):
        if is_high(engine):
            return "engine", None
        if engine.value > _HIGH:
            return "unclear", _NOISY
    if engine and engine.value < 1 / _HIGH:
        return "unclear", "the engine outruns the plain files that the other experiments move"
    limit, doubt = _below_the_engine(evidence, evidence.scaling)
    if limit == "total-bandwidth" and falls_short_of_the_storage(evidence):
        return "unclear", _FIXED_COST if is_high(engine) else _SEVERAL_LAYERS
    return limit, doubt


def falls_short_of_the_storage(evidence: Evidence) -> bool:
    """Tell whether the user's own rung is so far below the first that no total cap holds it."""
    return bool(evidence.ladder) and evidence.ladder[0].mb_s > _HIGH * evidence.ladder[-1].mb_s


def _below_the_engine(evidence: Evidence, scaling: Ratio) -> tuple[Limit, str | None]:
    small = evidence.request_bytes < SMALL_REQUEST_BYTES
    if is_high(scaling):
        return "latency" if small else "per-connection", None
    if scaling.value > _LEVEL:
        return "unclear", _NOISY
    lighter, is_working = evidence.client_cost, evidence.rank_cpu > _WORKING_RANK
    is_busy = small and evidence.rank_cpu > _BUSY_RANK and not is_level(lighter)
    if is_busy or evidence.host_cpu > _BUSY_HOST or (is_working and is_high(lighter)):
        return "client-cpu", None
    # A rank that shares its cores with other programs can be the limit while it looks half idle.
    may_be_cpu = is_working and (lighter.value > _LEVEL if lighter else small)
    plain = next(point for point in evidence.curve if point.connections == evidence.connections)
    fewer_will_do = any(
        4 * point.connections <= plain.connections and _LEVEL * point.mb_s > plain.mb_s
        for point in evidence.curve
    )
    if may_be_cpu or not (is_level(scaling) or fewer_will_do):
        return "unclear", _NOISY
    client = next(rung for rung in evidence.ladder if rung.name == "client")
    if client.mb_s < _NEAR_THE_CURVE * plain.mb_s:
        return "unclear", (
            "a steady stream of such requests is much faster than the checkpoint, whose time "
            "may go to its smallest files or to its commit"
        )
    return "total-bandwidth", None


def _whose_cap(evidence: Evidence) -> Literal["host", "store"] | None:
    """A cap is each host's if more hosts bring nearly their share."""
    gain = evidence.hosts_gain
    if gain and is_high(gain) and gain.value > 0.75 * evidence.hosts:
        return "host"
    return "store" if is_level(gain) else None


def shares_of_a_save(case: Case) -> dict[str, float]:
    """Syncs run beside writes, so theirs is a share of the time of all requests."""
    saves = case.measured_saves
    shares = {
        "snapshot": median_or_none(max(r.snapshot_s for r in s.ranks) / s.save_s for s in saves),
        "syncs": median_or_none(s.sync_s and s.sync_s / s.save_s for s in saves),
        "commit": median_or_none(s.commit_s and s.commit_s / s.save_s for s in saves),
    }
    if shares["syncs"] is None:
        busy = [
            (each.op, sum(seconds_of(bucket) * count for bucket, count in each.buckets.items()))
            for each in case.requests
            if each.phase == "save"
        ]
        whole_s = max(sum(s for _, s in busy), case.config.ranks * sum(s.save_s for s in saves))
        shares["syncs"] = sum(seconds for op, seconds in busy if op in _SYNC_OPS) / whole_s
    return {name: min(share or 0.0, 1.0) for name, share in shares.items()}
