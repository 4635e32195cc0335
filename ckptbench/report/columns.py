"""The order of the CSV columns of release 1.0. Newer columns come last, so that none moves."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

V = TypeVar("V")

_SETTINGS = """
    payload_bytes files backend target endpoint_url sandbox direct fsync node_local workload
    size_per_rank_bytes data seed optimizer layout tp pp ep replicas dtype scale world_size
    ranks device engine strategy staging_dir iterations interval_s compute step_time_s keep_last
    keep_data part_size_bytes concurrency dcp_threads dcp_plan_cache dcp_stager hang_timeout_s
    calibrate trace inject steps save_every crash_at crash_rank fault when max_restarts
    warmup_saves filesystem io_mode warnings
"""
_SAMPLES = """
    run_id started_at case status kind step warmup stall_s save_s load_s mb_s verified
    first_rank_s last_rank_s commit_s stage_s upload_s step_s busy_step_s lost_s download_s
    retention_s cpu_s requests retries stored_bytes read_bytes
"""
_CASES = """
    run_id started_at case status stall_s save_s load_s save_mb_s load_mb_s lost_s stage_s
    upload_s download_s step_s busy_step_s commit_s save_cpu_s load_cpu_s goodput detect_s
    restart_s recovery_s steps_lost peak_host_bytes peak_device_bytes write_p50_s write_p95_s
    write_p99_s read_p50_s read_p95_s read_p99_s fsync_p50_s fsync_p95_s fsync_p99_s saves loads
    retries error
"""
_RANKS = """
    run_id started_at case status kind step warmup verified host rank start_s done_s cpu_s
    requests retries stall_s snapshot_s backpressure_s stored_bytes step_s busy_step_s
    slowdown_s download_s read_bytes
    device_read_bytes cached_bytes rank_payload_bytes
"""
SAMPLE_COLUMNS, CASE_COLUMNS, RANK_COLUMNS = (
    tuple((own + _SETTINGS).split()) for own in (_SAMPLES, _CASES, _RANKS)
)


def in_order(rows: Iterable[dict[str, V]], released: Sequence[str]) -> list[dict[str, V | None]]:
    """Give all rows the same columns: the released ones and the labels, and then the others."""
    rows, names = list(rows), dict[str, None]()
    for row in rows:
        names |= dict.fromkeys(name for name in released if name in row)
        names |= dict.fromkeys(name for name in row if name.startswith("label_"))
    names |= dict.fromkeys(name for row in rows for name in row)
    return [{name: row.get(name) for name in names} for row in rows]
