"""Results as flat rows, for CSV files and data frames."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta

from msgspec import structs

from ckptbench.analysis.caseruns import case_runs
from ckptbench.analysis.figures.metrics import METRICS
from ckptbench.analysis.figures.summary import rate_mb_s
from ckptbench.analysis.resultfile import stamp
from ckptbench.analysis.schema import Case, CheckedCheckpoint, Load, Result, Save

Cell = str | float | bool | None
Row = dict[str, Cell]

_OF_ALL_RANKS = ("kind", "step", "warmup", "verified")
_SETTINGS_OF_A_JOB = ("backend", "target", "workload", "ranks", "device", "engine", "strategy")


def sample_rows(results: Sequence[Result]) -> list[Row]:
    """Make a row for each save and each load, warm-ups included and marked."""
    return _with_all_columns(_sample_rows(results))


def case_rows(results: Sequence[Result]) -> list[Row]:
    """Make a row for each case, with every metric. A case that failed has no figures."""
    return _with_all_columns(_case_rows(results))


def rank_rows(results: Sequence[Result]) -> list[Row]:
    """Make a row for each rank's part in each save and load."""
    return _with_all_columns(_rank_rows(results))


def series_rows(results: Sequence[Result]) -> Iterator[Row]:
    """Make a row for each slice of time."""
    for result, case in case_runs(results):
        for piece in case.series:
            offset = timedelta(seconds=piece.start_s)
            yield _identity(result, case) | {
                "slice_started_at": stamp(case.started_at + offset) if case.started_at else None,
                "start_s": piece.start_s,
                "duration_s": piece.duration_s,
                "written_bytes": piece.written_bytes,
                "read_bytes": piece.read_bytes,
                "write_mb_s": rate_mb_s(piece.written_bytes, piece.duration_s),
                "read_mb_s": rate_mb_s(piece.read_bytes, piece.duration_s),
                "write_latency_s": piece.write_s / piece.writes if piece.writes else None,
                "read_latency_s": piece.read_s / piece.reads if piece.reads else None,
            }


def _with_all_columns(rows: Iterable[Row]) -> list[Row]:
    """Give each row the columns of every other, in the order in which they first appear."""
    rows = list(rows)
    names = dict.fromkeys(name for row in rows for name in row)
    return [{name: row.get(name) for name in names} for row in rows]


def _sample_rows(results: Sequence[Result]) -> Iterator[Row]:
    for result in results:
        for case in result.cases:
            for sample in _samples(case):
                yield _identity(result, case) | _sample(case, sample) | _settings(result, case)
            for checked in case.verification.checkpoints if case.verification else ():
                yield _identity(result, case) | _checkpoint(checked)


def _checkpoint(checked: CheckedCheckpoint) -> Row:
    plain = ("name", "place", "state", "depth", "stack", "step", "size_bytes", "files", "is_export")
    return {name: getattr(checked, name) for name in plain} | {
        "written_at": stamp(checked.written_at) if checked.written_at else None,
        "flaws": "; ".join(f"{each.file} {each.what}" for each in checked.flaws),
    }


def _case_rows(results: Sequence[Result]) -> Iterator[Row]:
    for run in case_runs(results):
        result, case = run
        costs = {name: None if run.fault else m.cost(case) for name, m in METRICS.items()}
        figures = {n: cost and METRICS[n].value(cost, case) for n, cost in costs.items()}
        figures["read_mb_s"] = None if run.fault else case.summary.read_mb_s
        counts = {"saves": len(case.measured_saves), "loads": len(case.verified_loads)}
        ending: Row = {"retries": case.summary.retries, "error": run.fault}
        yield _identity(result, case) | figures | counts | ending | _settings(result, case)


def _rank_rows(results: Sequence[Result]) -> Iterator[Row]:
    for result, case in case_runs(results):
        hosts = {info.rank: info.host for info in case.ranks}
        identity, settings = _identity(result, case), _settings(result, case)
        for sample in _samples(case):
            shared = {k: v for k, v in _sample(case, sample).items() if k in _OF_ALL_RANKS}
            for part in sample.ranks:
                own = structs.asdict(part)
                del own["trace"]
                own["rank_payload_bytes"] = own.pop("payload_bytes")
                yield identity | shared | {"host": hosts.get(part.rank)} | own | settings


def _samples(case: Case) -> list[Save | Load]:
    return [*case.saves, *case.loads]


def _identity(result: Result, case: Case) -> Row:
    return {
        "run_id": result.run_id,
        "started_at": result.started_at,
        "case": case.id,
        "status": case.status,
    }


def _sample(case: Case, sample: Save | Load) -> Row:
    save = sample if isinstance(sample, Save) else None
    load = sample if isinstance(sample, Load) else None
    seconds = sample.save_s if isinstance(sample, Save) else sample.load_s
    done = [rank.done_s for rank in sample.ranks if rank.payload_bytes]
    counts = not load or load.verified or load.agree or case.job
    summed = ("cpu_s",) if case.job else ("cpu_s", "requests", "retries")
    return {
        "kind": "save" if save else "load",
        "step": sample.step,
        "warmup": bool(save and save.warmup),
        **{name: getattr(sample, name, None) for name, metric in METRICS.items() if metric.phase},
        "mb_s": rate_mb_s(case.payload_bytes, seconds) if seconds and counts else None,
        "verified": load.verified if load else None,
        "first_rank_s": min(done, default=None),
        "last_rank_s": max(done, default=None),
        "retention_s": save.retention_s if save else None,
        **{
            name: sum(getattr(rank, name) for rank in sample.ranks) if sample.ranks else None
            for name in summed
        },
        "sample_started_at": stamp(sample.started_at) if sample.started_at else None,
        "stored_bytes": save.stored_bytes if save else None,
        "unsynced_bytes": save.unsynced_bytes if save else None,
        "read_bytes": load.read_bytes if load else None,
        "delivered_bytes": load.delivered_bytes if load else None,
        "agree": load.agree if load else None,
    }


def _settings(result: Result, case: Case) -> Row:
    config = case.config.flat()
    config["warmup_saves"] = config.pop("warmup")  # A sample's own `warmup` says if it is one.
    if not case.is_a_benchmark:
        config = {name: config[name] for name in _SETTINGS_OF_A_JOB}
    return (
        {"payload_bytes": case.payload_bytes, "files": case.files}
        | config
        | {"filesystem": case.storage.filesystem, "io_mode": case.storage.io_mode}
        | {"warnings": " ".join(warning.code for warning in case.warnings)}
        | {f"label_{key}": value for key, value in result.labels.items()}
    )
