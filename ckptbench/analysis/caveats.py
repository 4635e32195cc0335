"""What keeps figures from being those of a real job. Every report says it at the top."""

from collections.abc import Sequence

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.units import listed
from ckptbench.workloads.mlperf import is_mlperf_preset

UNOFFICIAL = "as no official MLPerf submission, so the figures do not compare with MLPerf's"


def caveats(runs: Sequence[CaseRun], *, after_drops: bool = False) -> list[str]:
    """Each goes on from the word "Measured". With `after_drops`, the runs are `lasting` ones."""
    found: dict[str, int] = {}
    for run in runs:
        for text in _of(run, after_drops):
            found[text] = found.get(text, 0) + 1
    return [text if n == len(runs) else f"{text} in some cases" for text, n in found.items()]


def caveat_line(texts: Sequence[str]) -> str:
    return f"Measured {listed(texts, separator='; ')}."


def _of(run: CaseRun, after_drops: bool) -> list[str]:
    config = run.case.config
    drop = "across a lasting drop in the rate"
    if after_drops and all(save.round == 1 for save in run.case.saves):
        drop += " (the later rate is the one that is compared)"
    has_stalls = not (config.stream or run.case.is_of_users_files)
    texts = {
        "against a sandbox, which is no real store": run.sandbox,
        f"at {100 * (config.scale or 1):.3g}% of the model's size": config.scale not in (None, 1),
        f"on a subset of a job of {config.world_size or 0:,} ranks": config.is_subset,
        UNOFFICIAL: is_mlperf_preset(config.workload),
        "on CPUs, so stalls are not a GPU's": has_stalls and config.device == "cpu",
        "with streamed data, so with no background save": config.stream and run.case.saves,
        "through fsspec, one request at a time for each file, so those saves are no ceiling and "
        "are not ranked against parallel ones": config.is_held_back and run.case.saves,
        drop: run.case.summary.drop,
        "with no load, so nothing is verified": not (config.has_loads or run.case.loads),
        "with loads of only some checkpoints": not config.has_loads and run.case.loads,
    }
    return [text for text, applies in texts.items() if applies]
