"""Results with chosen figures."""

import itertools

from ckptbench.analysis.figures.summary import summarize
from ckptbench.analysis.schema import (
    Case,
    Load,
    RankInfo,
    RankLoad,
    RankSave,
    Result,
    Save,
    StorageInfo,
)
from ckptbench.analysis.warnings import warnings_for
from ckptbench.commands.advise.cluster import Cluster
from ckptbench.planning.config import Config
from ckptbench.report.formats.jsonfile import to_json

PAYLOAD_BYTES = 1_000_000_000
_numbers = itertools.count()


def make_case(saves=(1.0,) * 5, loads=(0.5,) * 5, stalls=None, id="case", ranks=2, **settings):
    config = Config(**{"target": "local", "device": "cuda", "ranks": ranks, **settings})
    share = {"payload_bytes": PAYLOAD_BYTES // ranks, "cpu_s": 0.1, "requests": 4, "retries": 0}

    def parts(kind, step, seconds, **own):
        done = [seconds * (rank + 1) / ranks for rank in range(ranks)]
        return [
            kind(rank=r, start_s=step * 10, done_s=s, **share, **own) for r, s in enumerate(done)
        ]

    def save(step, seconds, stall):
        own = {"stall_s": stall, "snapshot_s": 0, "backpressure_s": 0, "stored_bytes": 1}
        each = parts(RankSave, step, seconds, **own)
        return Save(step=step, stall_s=stall, save_s=seconds, ranks=each)

    def load(step, seconds):
        each = parts(
            RankLoad, step + 100, seconds, read_bytes=1, device_read_bytes=1, cached_bytes=0
        )
        return Load(step=step, load_s=seconds, verified=True, ranks=each)

    case = Case(
        id=id,
        config=config,
        payload_bytes=PAYLOAD_BYTES,
        files=4,
        storage=StorageInfo(
            filesystem="ext4",
            mount_point="/",
            io_mode="direct",
            durability="fsync",
            cache="bypassed",
        ),
        saves=[
            save(n, *pair) for n, pair in enumerate(zip(saves, stalls or saves, strict=True), 1)
        ],
        loads=[load(n, seconds) for n, seconds in enumerate(loads, 1)],
    )
    return refreshed(case)


def refreshed(case):
    case.summary = summarize(case)
    case.warnings = warnings_for(case)
    return case


def make_result(*cases, **fields):
    """Each is newer than the one before."""
    number = next(_numbers)
    started_at = f"2026-01-31T12:00:00.{number:06}Z"
    fields = {"run_id": f"run-{number}", "started_at": started_at, **fields}
    return Result(cases=list(cases) or [make_case()], **fields)


def timed(save_s=1.0, load_s=0.5, stall_s=None, **settings):
    """A result of one case, whose iterations all take the same time."""
    return make_result(make_case([save_s] * 3, [load_s] * 3, [stall_s or save_s] * 3, **settings))


def failed(result, error="the disk is full"):
    for outcome in (result, result.cases[-1]):
        outcome.status, outcome.exit_code, outcome.error = "failed", 3, error
    return result


def on_hosts(result, count):
    case = result.cases[0]
    memory = {"idle_host_bytes": 1, "peak_host_bytes": 10**9, "peak_device_bytes": 0}
    case.ranks = [
        RankInfo(rank=rank, host=f"host-{rank % count}", device="cpu", **memory)
        for rank in range(case.config.ranks)
    ]
    refreshed(case)
    return result


def write(path, result):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(to_json(result))
    return path


def like_the_test(gpus, **options):
    """A cluster with 2 GPUs and 1 GB of checkpoint on each host."""
    usual = {"gpus_per_host": 2, "checkpoint_size_bytes": gpus * 10**9 // 2}
    return Cluster(gpus=gpus, **usual | options)
