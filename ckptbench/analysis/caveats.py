"""What keeps figures from being those of a real job. Every report says it at the top."""

from collections.abc import Sequence

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.units import listed
from ckptbench.workloads.mlperf import is_mlperf_preset

UNOFFICIAL = (
    "outside MLPerf's rules, so this is no official MLPerf submission and its figures are not "
    "comparable"
)
_SANDBOX = "against a sandbox (a temporary server on this machine), not real storage"
_ON_CPUS = "on CPUs, so the stall of a background save will differ on GPUs"


def caveats(runs: Sequence[CaseRun], *, after_drops: bool = False) -> list[str]:
    """Each goes on from the word "Measured". With `after_drops`, the runs are `lasting` ones."""
    found: dict[str, int] = {}
    has_snapshots = any(_saves_in_background(run) for run in runs)
    for run in runs:
        for text in _of(run, after_drops, has_snapshots):
            found[text] = found.get(text, 0) + 1
    return [text if n == len(runs) else f"{text} in some cases" for text, n in found.items()]


def caveat_line(texts: Sequence[str]) -> str:
    return f"Measured {listed(texts, separator='; ')}."


def _saves_in_background(run: CaseRun) -> bool:
    return bool(run.case.saves) and not run.case.config.strategy_spec.blocks


def _of(run: CaseRun, after_drops: bool, has_snapshots: bool) -> list[str]:
    config = run.case.config
    drop = "across a lasting drop in throughput"
    if after_drops and all(save.round == 1 for save in run.case.saves):
        drop += " (the later throughput is compared)"
    texts = {
        _SANDBOX: run.sandbox,
        f"at {100 * (config.scale or 1):.3g}% of the model's size": config.scale not in (None, 1),
        f"on a subset of a job of {config.world_size or 0:,} ranks": config.is_subset,
        UNOFFICIAL: is_mlperf_preset(config.workload),
        _ON_CPUS: has_snapshots and config.device == "cpu",
        "with streamed data, which allows no background saves": config.stream and run.case.saves,
        "through fsspec, which writes each file serially, so those saves are no ceiling and are "
        "not ranked against parallel ones": config.is_held_back and run.case.saves,
        drop: run.case.summary.drop,
        "with no load, so nothing is verified": not (config.has_loads or run.case.loads),
        "with loads of only some checkpoints": not config.has_loads and run.case.loads,
    }
    return [text for text, applies in texts.items() if applies]
