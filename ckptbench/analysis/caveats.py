"""What keeps figures from being those of a real job. Every report says it at the top."""

from collections.abc import Sequence

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.units import listed


def caveats(runs: Sequence[CaseRun]) -> list[str]:
    """Each goes on from the word "Measured"."""
    found: dict[str, int] = {}
    for run in runs:
        for text in _of(run):
            found[text] = found.get(text, 0) + 1
    return [text + " in some cases" * (count < len(runs)) for text, count in found.items()]


def caveat_line(texts: Sequence[str]) -> str:
    return f"Measured {listed(texts, separator='; ')}."


def _of(run: CaseRun) -> list[str]:
    config = run.case.config
    texts = {
        "against a sandbox, which is no real store": run.sandbox,
        f"at {100 * (config.scale or 1):.3g}% of the model's size": config.scale not in (None, 1),
        f"on a subset of a job of {config.world_size or 0:,} ranks": config.is_subset,
        "on CPUs, so stalls are not a GPU's": config.device == "cpu" and not config.stream,
        "with streamed data, so with no background save": config.stream and run.case.saves,
        "across a lasting drop in the rate": run.case.summary.drop,
        "with no load, so nothing is verified": not config.has_loads,
    }
    return [text for text, applies in texts.items() if applies]
