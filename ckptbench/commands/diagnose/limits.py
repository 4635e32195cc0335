"""Name what limits the saves or the loads from `diagnose`'s evidence, or say that it cannot."""

from typing import Literal

from ckptbench.analysis.figures.latency import seconds_of
from ckptbench.analysis.figures.summary import median_or_none
from ckptbench.analysis.schema import Case, Evidence, Finding, Limit, Ratio
from ckptbench.units import MIB

SMALL_REQUEST_BYTES = MIB
# A ratio above this shows a real difference, if its 95% interval lies above the lower bound.
_HIGH, _HIGH_LOWER_BOUND = 1.35, 1.25
# A ratio below this shows no difference, if its interval also lies below `_HIGH`.
_LEVEL = 1.2
# Small requests hold the GIL, so a rank is busy with them at this share of one core.
_BUSY_RANK = 0.5
# Large requests can use all cores, so for them it takes this share of the host's.
_BUSY_HOST = 0.75
# Below this share of a core, a rank's CPU is not suspected.
_WORKING_RANK = 0.35
# The curve explains the checkpoint only if the client's rung has this share of the curve's rate.
_NEAR_THE_CURVE = 0.6
_SYNC_OPS = ("fsync", "fsync-dir", "complete", "compose")
_NOISY = "the rounds differ too much, or fit two explanations"
_FIXED_COST = (
    "the time limit allows only small checkpoints, for which the engine's fixed overhead dominates"
)
_SEVERAL_LAYERS = (
    "your case gets much less than the storage alone, and no single layer explains the loss"
)
RATE_FELL = (
    "the storage's throughput fell meanwhile, and the time ran out before it was measured again"
)


def is_high(ratio: Ratio | None) -> bool:
    """Tell whether a ratio is clearly above 1."""
    return bool(ratio and ratio.value > _HIGH and ratio.low > _HIGH_LOWER_BOUND)


def is_level(ratio: Ratio | None) -> bool:
    """Tell whether a ratio is clearly not much above 1."""
    return bool(ratio and ratio.value < _LEVEL and ratio.high < _HIGH)


def is_inconclusive(ratio: Ratio | None) -> bool:
    """Tell whether a ratio was measured, but is neither high nor level."""
    return bool(ratio) and not (is_high(ratio) or is_level(ratio))


def judge(evidence: Evidence) -> Finding:
    limit, why_unclear = _limit(evidence)
    cap = _whose_cap(evidence) if limit == "total-bandwidth" else None
    return Finding(limit=limit, doubt=why_unclear, cap=cap, evidence=evidence)


def _limit(evidence: Evidence) -> tuple[Limit, str | None]:
    """Name the limit, with the reason if it is unclear."""
    if not (evidence.ladder and evidence.scaling):
        return "unclear", "the time ran out"
    engine, at_full_size = evidence.engine_cost, evidence.engine_cost_at_full_size
    if engine and (at_full_size is None or at_full_size > _HIGH):
        if is_high(engine):
            return "engine", None
        if engine.value > _HIGH:
            return "unclear", _NOISY
    if engine and engine.value < 1 / _HIGH:
        return "unclear", "the engine is faster than the plain files of the other experiments"
    limit, why_unclear = _below_the_engine(evidence, evidence.scaling)
    if limit == "total-bandwidth" and falls_short_of_the_storage(evidence):
        return "unclear", _FIXED_COST if is_high(engine) else _SEVERAL_LAYERS
    return limit, why_unclear


def falls_short_of_the_storage(evidence: Evidence) -> bool:
    """Tell whether the user's own rung is so far below the first that no total cap holds it."""
    return bool(evidence.ladder) and evidence.ladder[0].mb_s > _HIGH * evidence.ladder[-1].mb_s


def _below_the_engine(evidence: Evidence, scaling: Ratio) -> tuple[Limit, str | None]:
    """Name the limit of plain files, with the reason if it is unclear."""
    has_small_requests = evidence.request_bytes < SMALL_REQUEST_BYTES
    if is_high(scaling):
        limit: Limit = "latency" if has_small_requests else "per-connection"
        return limit, None
    if scaling.value > _LEVEL:
        return "unclear", _NOISY
    lighter_gain, is_working = evidence.client_cost, evidence.rank_cpu > _WORKING_RANK
    is_busy = has_small_requests and evidence.rank_cpu > _BUSY_RANK and not is_level(lighter_gain)
    if is_busy or evidence.host_cpu > _BUSY_HOST or (is_working and is_high(lighter_gain)):
        return "client-cpu", None
    # A rank that shares its cores with other programs can be the limit while it looks half idle.
    suggests_cpu = lighter_gain.value > _LEVEL if lighter_gain else has_small_requests
    may_be_cpu = is_working and suggests_cpu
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
    """Tell whose a total cap is. It is each host's if more hosts bring nearly their share."""
    gain = evidence.hosts_gain
    if gain and is_high(gain) and gain.value > 0.75 * evidence.hosts:
        return "host"
    return "store" if is_level(gain) else None


def shares_of_a_save(case: Case) -> dict[str, float]:
    """Work out the shares of a save's time that its snapshot, its syncs and its commit take."""
    saves = case.measured_saves
    shares = {
        "snapshot": median_or_none(
            max(rank.snapshot_s for rank in save.ranks) / save.durable_s for save in saves
        ),
        "syncs": median_or_none(save.sync_s and save.sync_s / save.durable_s for save in saves),
        "commit": median_or_none(
            save.commit_s and save.commit_s / save.durable_s for save in saves
        ),
    }
    if shares["syncs"] is None:
        shares["syncs"] = _share_of_sync_requests(case)
    return {name: min(share or 0.0, 1.0) for name, share in shares.items()}


def _share_of_sync_requests(case: Case) -> float:
    """Divide the time of the syncs by that of all requests, since syncs run beside writes."""
    requests_s = syncs_s = 0.0
    for requests in case.requests:
        if requests.phase == "save":
            seconds = sum(seconds_of(bucket) * count for bucket, count in requests.buckets.items())
            requests_s += seconds
            if requests.op in _SYNC_OPS:
                syncs_s += seconds
    ranks_s = case.config.ranks * sum(save.durable_s for save in case.measured_saves)
    return syncs_s / max(requests_s, ranks_s)
